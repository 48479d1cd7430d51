"""Layers that add the adapter in use to a model's own, quantized or not."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from deployments.backends.mlx.layers import Wrapper, replace_layers
from deployments.backends.mlx.sites import Site, Sites, outputs_of
from weights.adapter import ExpertsLora, Layer, SavedRows


class LowRank(NamedTuple):
    """Adds `x @ down @ up`. Either may have a first axis for experts, or for heads."""

    down: mx.array
    up: mx.array


class Rows(NamedTuple):
    """As `SavedRows`."""

    token_ids: mx.array | None
    weight: mx.array
    bias: mx.array | None


Lora = dict[Site, LowRank | Rows]


@dataclass
class Switch:
    """Holds the adapter in use, and notes the sites that the model has asked it for."""

    lora: Lora = field(default_factory=dict)
    called: set[Site] = field(default_factory=set)

    def at(self, site: Site) -> Any:
        self.called.add(site)
        return self.lora.get(site)


def convert(layer: Layer, site: Site, text: Any, dtype: mx.Dtype) -> LowRank | Rows:
    """A copy of the part of `layer` that belongs at `site`. `text` is the model's config."""
    # On the CPU, MLX multiplies by experts' matrices only in float32.
    if site.part == "head" or (isinstance(layer, ExpertsLora) and mx.default_device() == mx.cpu):
        dtype = mx.float32
    if isinstance(layer, SavedRows):
        return Rows(
            None if layer.token_ids is None else mx.array(layer.token_ids),
            mx.array(layer.weight).astype(dtype),
            None if layer.bias is None else mx.array(layer.bias).astype(dtype),
        )
    a = mx.array(layer.a).astype(dtype)
    b = (mx.array(outputs_of(site.part, layer.b, text)) * layer.scale).astype(dtype)
    if site.part == "keys":  # mlx-lm multiplies the queries by this matrix, from the other side.
        return LowRank(b, a)
    return LowRank(a.swapaxes(-1, -2), b.swapaxes(-1, -2))


def make_adaptable(model: Any, sites: Sites, switch: Switch) -> None:
    """Put a layer around each site's module. It also makes the head compute in float32."""
    modules = dict(model.named_modules())
    every = [site for found in sites.values() for site in found]
    wrapped: dict[str, _Adapted] = {}
    for site in every:
        module = modules.get(site.path)
        if isinstance(module, Embedding | QuantizedEmbedding):
            tied = Site(site.path, "head") in every
            kind: type[_Adapted] | None = _TiedEmbedding if tied else _Embedding
            site = Site(site.path, "embedding")
        else:
            kind = _kind(module, site)
        if kind:
            wrapped[site.path] = kind(module, site, switch)
    replace_layers(model, wrapped)


class _Adapted(Wrapper):
    def __init__(self, inner: Any, site: Site, switch: Switch) -> None:
        super().__init__(inner)
        self.site = site
        self.switch = switch


class _Linear(_Adapted):
    def __call__(self, x: mx.array) -> Any:
        y = self.inner(x)
        if lora := self.switch.at(self.site):
            return y + (x @ lora.down) @ lora.up
        return y


class _Head(_Adapted):
    """In float32: bfloat16 would round a logit of 20 by up to 0.06."""

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        return _adapted_logits(self.inner(x), x, self.switch.at(self.site), self.inner.get("bias"))


class _Embedding(_Adapted):
    def __call__(self, token_ids: mx.array) -> Any:
        y = self.inner(token_ids)
        change = self.switch.at(self.site)
        if isinstance(change, LowRank):
            return y + change.down[token_ids] @ change.up
        if change is None:
            return y
        if change.token_ids is None:
            return change.weight[token_ids]
        matches = token_ids[..., None] == change.token_ids
        return mx.where(matches.any(-1, keepdims=True), change.weight[matches.argmax(-1)], y)


class _TiedEmbedding(_Embedding):
    """It is the head too. An adapter changes the two uses apart."""

    def __init__(self, inner: Any, site: Site, switch: Switch) -> None:
        super().__init__(inner, site, switch)
        if isinstance(inner, Embedding):  # Or MLX would convert the weights at every step.
            self.exact = inner.weight.astype(mx.float32)

    def as_linear(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        logits = x @ self.exact.T if "exact" in self else self.inner.as_linear(x)
        return _adapted_logits(logits, x, self.switch.at(Site(self.site.path, "head")), None)


class _Experts(_Adapted):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
        y = self.inner(x, indices, sorted_indices=sorted_indices)
        if lora := self.switch.at(self.site):
            for matrices in lora:
                x = mx.gather_mm(x, matrices, rhs_indices=indices, sorted_indices=sorted_indices)
            return y + x.astype(y.dtype)
        return y


class _PerHead(_Adapted):
    """A half of latent attention's `kv_b_proj`."""

    def __call__(self, x: mx.array, transpose: bool = True) -> Any:
        y = self.inner(x, transpose=transpose)
        if not (lora := self.switch.at(self.site)):
            return y
        if transpose:
            return y + (x @ lora.down) @ lora.up
        return y + (x @ lora.up.swapaxes(-1, -2)) @ lora.down.swapaxes(-1, -2)


class _Router(_Adapted):
    """It picks experts by a small matrix of its own, so it is lent the sum for one call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight = self.inner.weight
        if lora := self.switch.at(self.site):
            self.inner.weight = weight + (lora.down.astype(weight.dtype) @ lora.up).T
        try:
            return self.inner(*args, **kwargs)
        finally:
            self.inner.weight = weight


def _kind(module: Any, site: Site) -> type[_Adapted] | None:
    if isinstance(module, Linear | QuantizedLinear):
        return _Head if site.part == "head" else _Linear
    if isinstance(module, SwitchLinear | QuantizedSwitchLinear):
        return _Experts
    if isinstance(module, MultiLinear | QuantizedMultiLinear):
        return _PerHead
    if module and module.weight.ndim == 2 and mx.issubdtype(module.weight.dtype, mx.floating):
        return _Router
    return None


def _adapted_logits(
    logits: mx.array, x: mx.array, change: LowRank | Rows | None, bias: mx.array | None
) -> mx.array:
    if change is None:
        return logits
    if isinstance(change, LowRank):
        return logits + (x @ change.down) @ change.up
    rows = slice(None) if change.token_ids is None else change.token_ids
    saved = x @ change.weight.T
    if change.bias is not None:
        saved += change.bias
    elif bias is not None:
        saved += bias[rows]
    if change.token_ids is None:
        return saved
    logits[..., rows] = saved
    return logits
