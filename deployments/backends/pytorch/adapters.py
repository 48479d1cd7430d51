"""The loaded adapters, and their effect on the modules that no `Projection` has taken over."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deployments.backends.pytorch.linear import (
    AdapterRuns,
    Lora,
    Projection,
    Rows,
    is_linear,
    on_device,
    widths,
)
from weights.adapter import Adapter, ExpertsLora, Layer, SavedRows, VersionKey, is_grouped
from weights.names import is_in_tower, text_name

RANK_MULTIPLE = 8  # Grouped products need rows of whole 16 bytes.


class Adapters:
    """Owns each adapter's tensors. They last while the model's weights are loaded again."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.runs = AdapterRuns()
        self._loaded: dict[VersionKey, Lora] = {}
        self._towers: dict[VersionKey, object] = {}
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._projections: list[Projection] = []
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the other weights: outputs, then inputs
        self._embeddings: set[str] = set()

    def attach(
        self, model: Any, projections: list[Projection], experts: dict[str, tuple[int, int, int]]
    ) -> None:
        self._projections = projections
        self._shapes = dict(experts)
        taken = {name for projection in projections for name in projection.widths}
        for name, module in model.named_modules():
            if name in taken or (is_in_tower(name) and not is_linear(module)):
                continue
            if is_grouped(module):  # A publish refuses LoRA there, but earlier releases stored it.
                continue
            name = text_name(name)
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(partial(self._adapt_embedding, name))
                self._shapes[name] = module.embedding_dim, module.num_embeddings
                self._embeddings.add(name)
            elif is_linear(module):
                module.register_forward_hook(partial(self._adapt_linear, name))
                self._shapes[name] = widths(module)
            elif (
                isinstance(weight := getattr(module, "weight", None), Tensor) and weight.dim() == 2
            ):
                module.forward = partial(self._adapt_router, name, module, module.forward)
                self._shapes[name] = tuple(weight.shape)

    def load(self, version: VersionKey, adapter: Adapter) -> set[str]:
        """Returns the modules for which it has made tensors."""
        lora: Lora = {}
        applied = set()
        for projection in self._projections:
            if fused := projection.fuse(adapter):
                lora[projection.name], names = fused
                applied.update(names)
        for name in adapter.keys() & self._shapes.keys():
            if prepared := self._prepare(name, adapter[name]):
                lora[name] = prepared
                applied.add(name)
        self._loaded[version] = lora
        self._towers[version] = object() if any(map(is_in_tower, lora)) else None
        return applied

    def unload(self, version: VersionKey) -> None:
        del self._loaded[version], self._towers[version]

    def tower(self, version: VersionKey) -> object:
        """Stands for a version's change to the encoder of images. It is None if there is none."""
        return self._towers.get(version)

    @contextlib.contextmanager
    def applied(self, runs: list[tuple[VersionKey, slice, slice]]) -> Iterator[None]:
        """Each run has a version, its rows in the model's body, and its rows in the head."""
        before = self.runs.body, self.runs.head
        adapted = [(self._loaded[key], body, head) for key, body, head in runs if key.number]
        self.runs.body = [(body, lora) for lora, body, _ in adapted]
        self.runs.head = [(head, lora) for lora, _, head in adapted]
        try:
            yield
        finally:
            self.runs.body, self.runs.head = before

    def applied_to_all(self, version: VersionKey) -> contextlib.AbstractContextManager[None]:
        return self.applied([(version, slice(None), slice(None))])

    def _prepare(self, name: str, layer: Layer) -> Any:
        """None if the layer does not fit the module."""
        if isinstance(layer, SavedRows):
            return Rows.of(layer, self._like) if name in self._embeddings else None
        if (*layer.b.shape[:-1], layer.a.shape[-1]) != self._shapes[name]:
            return None
        a, b = layer.a.mT, layer.b.mT * np.float32(layer.scale)
        if isinstance(layer, ExpertsLora):
            padding = 0, -a.shape[2] % RANK_MULTIPLE
            a, b = np.pad(a, ((0, 0), (0, 0), padding)), np.pad(b, ((0, 0), padding, (0, 0)))
        return on_device(a, self._like), on_device(b, self._like)

    def _own_runs(self, name: str) -> list[tuple[slice, Any]]:
        return [(run, lora[name]) for run, lora in self.runs.body if name in lora]

    def _adapt_linear(self, name: str, _: Any, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        if runs := self._own_runs(name):
            rows, y = inputs[0].reshape(-1, inputs[0].shape[-1]), y.contiguous()
            for run, (a, b) in runs:
                y.view(len(rows), -1)[run] += rows[run].to(a.dtype) @ a @ b
        return y

    def _adapt_embedding(self, name: str, module: Any, inputs: Any, embedded: Tensor) -> None:
        for run, change in self._own_runs(name):
            tokens, rows = inputs[0].flatten()[run], embedded.view(-1, embedded.shape[-1])[run]
            scale = torch.as_tensor(getattr(module, "embed_scale", 1)).to(rows)
            if isinstance(change, Rows):
                rows.copy_(change.look_up(tokens, scale, rows))
            else:
                rows += change[0][tokens] @ change[1] * scale

    def _adapt_router(
        self, name: str, module: Any, stock: Callable[..., Any], hidden: Tensor, *more: Any
    ) -> Any:
        """A router uses its weight in its own way, so the change goes into that, as in peft."""
        outputs = stock(hidden, *more)
        weight = module.weight
        for run, (a, b) in self._own_runs(name):
            module.weight = nn.Parameter(weight + (a @ b).T, requires_grad=False)
            try:
                adapted = stock(hidden, *more)
            finally:
                module.weight = weight
            for whole, own in zip(_tensors(outputs), _tensors(adapted), strict=True):
                whole.view(-1, whole.shape[-1])[run] = own.view(-1, own.shape[-1])[run]
        return outputs


def _tensors(outputs: Any) -> list[Tensor]:
    return [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if torch.is_tensor(x)]
