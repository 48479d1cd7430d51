"""The model's linear layers, with a different adapter for each run of rows.

Layers that read the same input (q, k and v; gate and up) become one product, and so do their
adapters. Adapters are never merged into the base weights: 16 bits would round an update away.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from deployments.backends.pytorch import private_api
from rollgraph.protocol.tensors import Array
from weights.adapter import Adapter, LoraLayer, SavedRows
from weights.names import is_in_tower, text_name

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
HEAD_ROWS = 4096  # of a 16-bit head, converted to float32 at a time

Lora = dict[str, Any]
"""An adapter by module: `Rows`, or A as [in, rank] and B as [rank, out] with its scale."""
Make = Callable[[dict[str, Any], "AdapterRuns", bool], "Projection"]


@dataclass
class AdapterRuns:
    """Which rows of the current step take which adapter. The head sees only some of the rows."""

    body: list[tuple[slice, Lora]] = field(default_factory=list)
    head: list[tuple[slice, Lora]] = field(default_factory=list)


@dataclass(frozen=True)
class Rows:
    """`SavedRows`, on the device."""

    token_ids: Tensor | None
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, saved: SavedRows, like: Tensor) -> "Rows":
        ids = None if saved.token_ids is None else torch.tensor(saved.token_ids, device=like.device)
        bias = None if saved.bias is None else on_device(saved.bias, like)
        return cls(ids, on_device(saved.weight, like), bias)

    def look_up(self, tokens: Tensor, scale: Tensor, embedded: Tensor) -> Tensor:
        """The embeddings of `tokens`, given the base model's."""
        if self.token_ids is None:
            return self.weight[tokens] * scale
        found, places = (tokens[:, None] == self.token_ids).max(1)
        return torch.where(found[:, None], self.weight[places] * scale, embedded)

    def replace_logits(self, hidden: Tensor, logits: Tensor) -> None:
        own = functional.linear(hidden.to(self.weight.dtype), self.weight, self.bias)
        logits[:, slice(None) if self.token_ids is None else self.token_ids] = own


class Projection:
    """One product, for one layer or for several siblings."""

    def __init__(
        self, layers: dict[str, Any], runs: AdapterRuns, is_head: bool, pack: bool = True
    ) -> None:
        self.widths = {name: widths(layer)[0] for name, layer in layers.items()}
        self.width = sum(self.widths.values())
        self.depth = widths(next(iter(layers.values())))[1]
        self.name = next(iter(layers))
        self._runs, self._is_head = runs, is_head
        self._take(layers, pack)

    def _take(self, layers: dict[str, Any], pack: bool) -> None:
        weights = [m.weight.T if isinstance(m, Conv1D) else m.weight for m in layers.values()]
        biases = [m.bias for m in layers.values() if m.bias is not None]
        weight = joined(weights)
        self._transposed = isinstance(layers[self.name], Conv1D)
        self._like = weight.new_empty(0)
        self._packed = pack and private_api.can_pack(weight)
        self._weight = private_api.packed(weight) if self._packed else weight
        self._bias = torch.cat(biases) if biases else None

    def overwrite(self, state: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """Take its layers' tensors from a stock model's state, as the model's `dtype` has them."""
        weights, biases = (
            [_rounded(state[key], dtype) for name in self.widths if (key := name + kind) in state]
            for kind in (".weight", ".bias")
        )
        self._refill([weight.T if self._transposed else weight for weight in weights], biases)

    def _refill(self, weights: list[Tensor], biases: list[Tensor]) -> None:
        if self._packed:
            self._weight = self._like  # first, so that there are never two
            self._weight = private_api.packed(joined(weights).to(self._like))
        else:
            parts = self._weight.split(list(self.widths.values()))
            for part, weight in zip(parts, weights, strict=True):
                part.copy_(weight)
        if self._bias is not None:
            self._bias.copy_(torch.cat(biases))

    def __call__(self, x: Tensor) -> Tensor:
        y = self.product(x.reshape(-1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[-1])

    def product(self, rows: Tensor) -> Tensor:
        y = self._base_product(rows)
        for run, change in self._adapted_runs():
            if isinstance(change, Rows):
                change.replace_logits(rows[run], y[run])
            else:
                y[run].addmm_(rows[run] @ change[0], change[1])
        return y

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

    def fuse(self, adapter: Adapter) -> tuple[Any, list[str]] | None:
        """The adapter's part for this product, and the modules in it.

        Its matrices become one pair: A stacked, and B on a block diagonal.
        """
        names = [text_name(name) for name in self.widths]
        if self._is_head and isinstance(saved := adapter.get(names[0]), SavedRows):
            return Rows.of(saved, self._like), names
        layers = {
            name: layer
            for name, width in zip(names, self.widths.values(), strict=True)
            if isinstance(layer := adapter.get(name), LoraLayer)
            and (len(layer.b), layer.a.shape[1]) == (width, self.depth)
        }
        if not layers:
            return None
        a = np.concatenate([layer.a for layer in layers.values()])
        b = np.zeros((len(a), self.width), np.float32)
        row = column = 0
        for name, width in zip(names, self.widths.values(), strict=True):
            if layer := layers.get(name):
                block = b[row : row + len(layer.a), column : column + width]
                np.multiply(layer.b.T, layer.scale, out=block)
                row += len(layer.a)
            column += width
        return (self._prepare(a.T), self._prepare(b)), list(layers)

    def _base_product(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(rows, self._weight, self._bias)
        return private_api.packed_linear(rows, self._weight, self._bias)

    def _adapted_runs(self) -> list[tuple[slice, Any]]:
        runs = self._runs.head if self._is_head else self._runs.body
        return [(run, lora[self.name]) for run, lora in runs if self.name in lora]

    def _prepare(self, values: Array) -> Any:
        return on_device(values, self._like)


def joined(weights: list[Tensor]) -> Tensor:
    return (weights[0] if len(weights) == 1 else torch.cat(weights)).contiguous()


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A head in float32 still has a 16-bit model's values. Widening changes none, and can wait."""
    return tensor if dtype == torch.float32 else tensor.to(dtype)


def on_device(values: Array, like: Tensor) -> Tensor:
    """A copy, made in pieces too small for torch to share among threads.

    This runs beside the engine. With a second team of threads in the process, OpenMP sleeps at
    every barrier instead of spinning, which halves the engine's speed for good.
    """
    source = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    result = torch.empty_like(source, dtype=like.dtype)
    for part, own in zip(*(t.view(-1).split(30_000) for t in (result, source)), strict=True):
        part.copy_(own)
    return result.to(like.device)


class Float32Head(Projection):
    """The head of a 16-bit model. In bfloat16, a logit of 20 would be rounded by up to 0.06."""

    def product(self, rows: Tensor) -> Tensor:
        return super().product(rows.float())

    def _take(self, layers: dict[str, Any], pack: bool) -> None:
        [layer] = layers.values()
        # CUDA needs no float32 copy, and weights that a trainer shares must keep their type.
        super()._take({self.name: in_float32(layer)} if pack else layers, pack)
        self._like = self._like.float()

    def _base_product(self, rows: Tensor) -> Tensor:
        weight = self._weight
        if weight.dtype == torch.float32:
            return super()._base_product(rows)
        if weight.is_cuda:
            y = torch.mm(rows.to(weight.dtype), weight.T, out_dtype=torch.float32)
        else:
            y = torch.cat([rows @ part.float().T for part in weight.split(HEAD_ROWS)], 1)
        return y if self._bias is None else y + self._bias


def in_float32(layer: nn.Module) -> nn.Module:
    """A copy, because the embeddings may have the same weights."""
    return copy.deepcopy(layer).float()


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


def is_linear(module: nn.Module) -> bool:
    """Some routers are linear layers by class, and give more than a product."""
    return isinstance(module, nn.Linear | Conv1D) and not hasattr(module, "top_k")


def is_plain(layer: nn.Module) -> bool:
    """Whether it is only a product with its weight, as a quantized layer is not."""
    return type(layer).forward in (nn.Linear.forward, Conv1D.forward)


def widths(layer: Any) -> tuple[int, int]:
    """Of a linear layer's output and input."""
    return (
        (layer.nf, layer.nx)
        if isinstance(layer, Conv1D)
        else (layer.out_features, layer.in_features)
    )


def text_linears(model: Any) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if is_linear(m) and not is_in_tower(n)}


def replace_linears(model: Any, runs: AdapterRuns, make: Make = Projection) -> list[Projection]:
    head = model.get_output_embeddings()
    names = list(text_linears(model))
    projections, left = [], set(names)
    for name in names:
        if name not in left:
            continue
        parent, _, leaf = name.rpartition(".")
        family = next(([f"{parent}.{s}" for s in group] for group in SIBLINGS if leaf in group), [])
        if not left.issuperset(family) or len(_has_bias(model, family)) != 1:
            family = [name]
        layers = {member: model.get_submodule(member) for member in family}
        projections.append(make(layers, runs, layers[name] is head))
        siblings = _Siblings(projections[-1])
        for member in family:
            model.set_submodule(member, _Layer(member, siblings))
        left -= set(family)
    return projections


def _has_bias(model: nn.Module, names: list[str]) -> set[bool]:
    return {model.get_submodule(name).bias is not None for name in names}
