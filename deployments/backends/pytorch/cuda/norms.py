"""transformers spells an RMS norm as up to nine operations. torch has it as one."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from weights.names import is_in_tower


def fuse(model: Any) -> None:
    """Families differ in what such a norm computes, so each layer is tried against both forms."""
    for name, layer in model.named_modules():
        if not type(layer).__name__.endswith("RMSNorm") or is_in_tower(name):
            continue
        epsilon = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
        if epsilon and isinstance(getattr(layer, "weight", None), Tensor):
            for form in (_scaled, _scaled_from_one):
                if _agrees(layer, epsilon, form):
                    layer.forward = partial(form, layer, epsilon)


def _scaled(layer: Any, epsilon: float, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], layer.weight, epsilon)


def _scaled_from_one(layer: Any, epsilon: float, x: Tensor) -> Tensor:
    """Adding 1 to a weight in 16 bits would round most of it away."""
    normed = functional.rms_norm(x, x.shape[-1:], None, epsilon)
    return torch.addcmul(normed, normed, layer.weight)


def _agrees(layer: Any, epsilon: float, form: Callable[[Any, float, Tensor], Tensor]) -> bool:
    """Tried on a copy, since large weights in 16 bits would hide a difference of 1."""
    twin = copy.deepcopy(layer).float().cpu()
    ramp = torch.linspace(-1, 3, twin.weight.shape[-1])
    twin.weight.data = ramp.flip(0).expand_as(twin.weight)
    x = torch.stack((ramp, ramp / 1000))  # The second row is small enough for epsilon to count.
    try:
        return torch.allclose(form(twin, epsilon, x), twin(x), atol=1e-5)
    except (TypeError, RuntimeError):  # It takes a gate too, or has a weight for each head.
        return False
