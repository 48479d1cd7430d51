"""Shows a prompt's images to one of mlx-lm's text models, which know nothing of them."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from deployments.backends.base import NO_ENCODER, EngineSpec, Task
from deployments.backends.mlx.layers import Wrapper, replace_layers
from deployments.backends.vision_cache import VisionEncoderCache
from rollgraph.protocol.images import rotary_positions
from weights.model.info import ModelInfo


def image_refusal(spec: EngineSpec) -> str | None:
    """Why a replica serves only text, if it does."""
    if not spec.model.vision:
        return NO_ENCODER
    if spec.shards or spec.model.quantized:
        return "the mlx backend takes no images in shards, or quantized. Try backend: torch"
    if spec.model.family == "qwen2_5_vl":
        return "the mlx backend takes no images on a qwen2_5_vl model. Try backend: torch"
    if not find_spec("mlx_vlm"):
        return "images need mlx_vlm on this node: pip install '.[mlx-vision]'"
    return None


def salted(task: Task) -> Task:
    """Only tasks with all the same images may share a prefix: see `_positions`."""
    if not task.image_inputs:
        return task
    images = [(image.start, image.digest) for image in task.image_inputs]
    return replace(task, salt=hashlib.sha256(repr((task.salt, images)).encode()).hexdigest())


@dataclass
class _Chunk:
    """What the layers need for the chunk that is being computed, if it has images."""

    positions: mx.array | None = None  # [3, tokens]
    deepstack: list[tuple[mx.array, mx.array]] = field(default_factory=list)  # rows, and features


class Images:
    """Owns the encoder, which is mlx-vlm's, and the features that it has made."""

    def __init__(
        self, info: ModelInfo, whole: Any, model: Any, folder: Path, dtype: mx.Dtype
    ) -> None:
        """`whole` is transformers' config. It puts layers of its own into `model`."""
        from deployments.backends.mlx.vision import encoder

        self._cache = VisionEncoderCache(info, encoder(whole, folder, dtype))
        self._embed = model.model.embed_tokens
        self._chunk = _Chunk()
        if sections := whole.get_text_config().rope_parameters.get("mrope_section"):
            ropes = {path: m for path, m in model.named_modules() if path.endswith(".rope")}
            wrapped = {path: _GridRope(m, sections, self._chunk) for path, m in ropes.items()}
            replace_layers(model, wrapped)
        layers = model.model.layers
        for index in range(len(getattr(whole.vision_config, "deepstack_visual_indexes", ()))):
            layers[index] = _Deepstack(layers[index], index + 1, self._chunk)

    @contextlib.contextmanager
    def placed(self, task: Task, tokens: list[int], start: int) -> Iterator[mx.array]:
        """Gives the embeddings of `tokens`. The model must be called on them within the block."""
        end = start + len(tokens)
        embedded = self._embed(mx.array(tokens))
        found = self._cache.within(task, start, end)
        seen = [(mx.array(rows), features) for rows, features in found]
        for rows, features in seen:
            embedded[rows] = features[:, 0].astype(embedded.dtype)
        self._chunk.positions, self._chunk.deepstack = _positions(task, start, end), seen
        try:
            yield embedded[None]
        finally:
            self._chunk.positions, self._chunk.deepstack = None, []


def _positions(task: Task, start: int, end: int) -> mx.array:
    """Only the differences of rotary positions matter, so all of these are moved by one amount.

    The text after the last image then has the positions that mlx-lm gives it as it decodes.
    """
    spans = [image.span for image in task.image_inputs]
    after = spans[-1].end
    shift = after - rotary_positions(spans, after, after + 1)[0, 0]
    return mx.array((rotary_positions(spans, start, end) + shift).astype(np.int32))


class _GridRope(Wrapper):
    """Qwen's M-RoPE: the frequencies take turns to follow a token's time, row and column."""

    def __init__(self, inner: Any, sections: list[int], chunk: _Chunk) -> None:
        super().__init__(inner)
        self.chunk = chunk
        axes = [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(inner.dims // 2)]
        self.axes = mx.array(axes * 2)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> Any:
        if self.chunk.positions is None:
            return self.inner(x, offset=offset)
        alone = x.swapaxes(0, 2)  # Each token is a sequence, so that it can have its own offset.
        time, row, column = (self.inner(alone, offset=own) for own in self.chunk.positions)
        axes = mx.pad(self.axes, (0, x.shape[-1] - len(self.axes)))
        return mx.where(axes == 1, row, mx.where(axes == 2, column, time)).swapaxes(0, 2)


class _Deepstack(Wrapper):
    """A decoder layer, to whose output one level of the images' features is added."""

    def __init__(self, inner: Any, level: int, chunk: _Chunk) -> None:
        super().__init__(inner)
        self.level = level
        self.chunk = chunk

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self.inner(*args, **kwargs)
        for rows, features in self.chunk.deepstack:
            hidden = hidden.at[0, rows].add(features[:, self.level].astype(hidden.dtype))
        return hidden
