"""The model's linear layers, with a different adapter for each run of rows.

Layers that read the same input (q, k and v; gate and up) become one product, and so do their
adapters. Adapters are never merged into the base weights: 16 bits would round an update away.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from rollgraph._tensors import Array
from weights.adapter import Adapter

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

Lora = dict[str, tuple[Tensor, Tensor]]
"""An adapter by projection: A as [in, rank] and B as [rank, out], with its scale."""


@dataclass
class Routing:
    """Which rows of the current step take which adapter. The head sees only some of the rows."""

    body: list[tuple[slice, Lora]] = field(default_factory=list)
    head: list[tuple[slice, Lora]] = field(default_factory=list)


class Projection:
    """One product, for one layer or for several siblings."""

    def __init__(self, layers: dict[str, Any], routing: Routing, is_head: bool, pack: bool) -> None:
        weights = [m.weight.T if isinstance(m, Conv1D) else m.weight for m in layers.values()]
        biases = [m.bias for m in layers.values() if m.bias is not None]
        self.widths = {name: len(w) for name, w in zip(layers, weights, strict=True)}
        self.name = next(iter(layers))
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        weight = weight.contiguous()
        self._transposed = isinstance(layers[self.name], Conv1D)
        self._like = weight.new_empty(0)
        self._packed = pack and _can_pack(weight)
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, 64) if self._packed else weight
        )
        self._bias = torch.cat(biases) if biases else None
        self._routing, self._is_head = routing, is_head

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if self._packed:
            y: Tensor = torch.ops.mkldnn._linear_pointwise.default(
                rows, self._weight, self._bias, "none", [], ""
            )
        else:
            y = functional.linear(rows, self._weight, self._bias)
        for run, lora in self._routing.head if self._is_head else self._routing.body:
            if matrices := lora.get(self.name):
                y[run].addmm_(rows[run] @ matrices[0], matrices[1])
        return y.view(*x.shape[:-1], y.shape[-1])

    @property
    def tensors(self) -> list[Tensor]:
        return [self._weight] if self._bias is None else [self._weight, self._bias]

    def parameters(self) -> dict[str, Tensor]:
        """Its layers' own weights and biases, as views. Only if it is not packed."""
        views = {}
        for kind, tensor in zip(("weight", "bias"), self.tensors, strict=False):
            parts = tensor.split(list(self.widths.values()))
            for name, part in zip(self.widths, parts, strict=True):
                views[f"{name}.{kind}"] = part.t() if self._transposed else part
        return views

    def release(self) -> None:
        """It can still fuse adapters."""
        self._weight = self._like

    def fuse(self, adapter: Adapter) -> tuple[Tensor, Tensor] | None:
        """The adapter's matrices for this product: A stacked, and B on a block diagonal."""
        layers = [adapter[name] for name in self.widths if name in adapter]
        if not layers:
            return None
        a = np.concatenate([layer.a for layer in layers])
        b = np.zeros((len(a), sum(self.widths.values())), np.float32)
        row = column = 0
        for name, width in self.widths.items():
            if layer := adapter.get(name):
                block = b[row : row + len(layer.a), column : column + width]
                np.multiply(layer.b.T, layer.scale, out=block)
                row += len(layer.a)
            column += width
        return _converted(np.ascontiguousarray(a.T), self._like), _converted(b, self._like)


class _Siblings:
    """Computes a product when the model calls the first of its layers, and keeps the parts."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        self._input: Tensor | None = None
        self._parts: dict[str, Tensor] = {}

    def part(self, name: str, x: Tensor) -> Tensor:
        widths = self._projection.widths
        if len(widths) == 1:
            return self._projection(x)
        if x is not self._input or name not in self._parts:
            parts = self._projection(x).split_with_sizes(list(widths.values()), -1)
            self._parts = dict(zip(widths, parts, strict=True))
        part = self._parts.pop(name)
        self._input = x if self._parts else None
        return part


class _Layer(nn.Module):
    def __init__(self, name: str, siblings: _Siblings) -> None:
        super().__init__()
        self._name, self._siblings = name, siblings

    def forward(self, x: Tensor) -> Tensor:
        return self._siblings.part(self._name, x)


def replace_linears(
    model: nn.Module, head: nn.Module, routing: Routing, pack: bool = True
) -> list[Projection]:
    names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)]
    projections, left = [], set(names)
    for name in names:
        if name not in left:
            continue
        parent, _, leaf = name.rpartition(".")
        family = next(([f"{parent}.{s}" for s in group] for group in SIBLINGS if leaf in group), [])
        if not left.issuperset(family) or len(_has_bias(model, family)) != 1:
            family = [name]
        layers = {member: model.get_submodule(member) for member in family}
        projections.append(Projection(layers, routing, layers[name] is head, pack))
        siblings = _Siblings(projections[-1])
        for member in family:
            model.set_submodule(member, _Layer(member, siblings))
        left -= set(family)
    return projections


def _converted(array: Array, like: Tensor) -> Tensor:
    """In pieces too small for torch to share among threads.

    This runs beside the engine. With a second team of threads in the process, OpenMP sleeps at
    every barrier instead of spinning, which halves the engine's speed for good.
    """
    source = torch.from_numpy(array)
    result = torch.empty_like(source, dtype=like.dtype)
    for part, values in zip(*(t.view(-1).split(30_000) for t in (result, source)), strict=True):
        part.copy_(values)
    return result.to(like.device)


def _has_bias(model: nn.Module, names: list[str]) -> set[bool]:
    return {model.get_submodule(name).bias is not None for name in names}


def _can_pack(weight: Tensor) -> bool:
    """oneDNN is faster on weights laid out its way once, instead of at every call."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
