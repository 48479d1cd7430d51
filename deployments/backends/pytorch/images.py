"""A step's images: their features take the places of their tokens, at positions of their own."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.backends.pytorch.adapters import Adapters
from deployments.backends.pytorch.step import Step
from deployments.backends.pytorch.transfers import upload_one
from deployments.backends.vision_cache import Pixels, VisionEncoderCache
from rollgraph.protocol.images import rotary_positions
from weights.model.info import ModelInfo


class Images:
    """Owns the features that one model's encoder has made."""

    def __init__(self, info: ModelInfo, model: Any, adapters: Adapters) -> None:
        self._model = model
        self._adapters = adapters
        self._cache = VisionEncoderCache(info, partial(_encode, model))

    @contextlib.contextmanager
    def placed(self, step: Step) -> Iterator[None]:
        """Within the block, the model sees the step's images.

        Its own arguments for images would not do: a chunk may have only a part of an image, and a
        sampled token may look like an image's.
        """
        places, features = self._features(step)
        with contextlib.ExitStack() as hooks:
            if places:
                rows = upload_one(places, np.int64, step.tokens.device)
                first, *deepstack = torch.cat(features).unbind(1)
                embeddings = self._model.get_input_embeddings()
                hooks.enter_context(embeddings.register_forward_hook(partial(_put, rows, first)))
                for block, level in zip(self._model.get_decoder().layers, deepstack, strict=False):
                    hooks.enter_context(block.register_forward_hook(partial(_add, rows, level)))
            yield

    def forget(self) -> None:
        self._cache.forget()

    def _features(self, step: Step) -> tuple[list[int], list[Tensor]]:
        """The step's rows that stand for images, and their features."""
        places, features = list[int](), []
        for chunk, rows in zip(step.chunks, step.rows, strict=True):
            task = chunk.sequence.task
            if task.image_inputs and chunk.start < task.image_inputs[-1].span.end:
                tower = self._adapters.tower(task.version)
                with self._adapters.applied_to_all(task.version):
                    for own, values in self._cache.within(task, chunk.start, chunk.end, tower):
                        places += (rows.start + place for place in own)
                        features.append(values)
        return places, features


def position_ids(step: Step) -> Tensor:
    """[1, tokens], or [3, 1, tokens] if a sequence has images whose tokens lie on a grid."""
    spans = [[image.span for image in chunk.sequence.task.image_inputs] for chunk in step.chunks]
    if not any(span.grid for own in spans for span in own):
        return step.positions[None]
    pairs = zip(spans, step.chunks, strict=True)
    parts = [rotary_positions(own, chunk.start, chunk.end) for own, chunk in pairs]
    return upload_one(np.concatenate(parts, axis=1)[:, None], np.int64, step.positions.device)


def _encode(model: Any, pixels: Pixels) -> Tensor:
    inputs = {name: torch.from_numpy(array).to(model.device) for name, array in pixels.items()}
    if "image_grid_thw" not in inputs:  # One tile at a time bounds the memory.
        outputs = map(model.get_image_features, inputs["pixel_values"].split(1, dim=1))
        return torch.cat([output.pooler_output[0] for output in outputs])[:, None]
    output = model.get_image_features(**inputs)
    levels = output.pooler_output, *output.get("deepstack_features", ())
    return torch.stack([only for [only] in levels], dim=1)


def _put(rows: Tensor, values: Tensor, _module: Any, _inputs: Any, embedded: Tensor) -> None:
    embedded[0, rows] = values.to(embedded.dtype)


def _add(rows: Tensor, values: Tensor, _module: Any, _inputs: Any, hidden: Tensor) -> None:
    hidden[0, rows] += values.to(hidden.dtype)
