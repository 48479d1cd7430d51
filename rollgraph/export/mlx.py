"""Turns mlx-lm's adapters into PEFT's."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollgraph.errors import InvalidAdapter
from rollgraph.export.values import Export
from rollgraph.protocol.probe import BASE_NAME, Probe, Sample, choose, plain_name, start_of
from rollgraph.protocol.tensors import Array, pack

_RESCALED = ("falcon_h1",)  # mlx-lm multiplies their matrices as it loads them


def from_saved(config: dict[str, Any], tensors: Mapping[str, Array]) -> Export:
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise InvalidAdapter(f"fine_tune_type {kind!r} cannot be served; only 'lora' can")
    scale = float(config["lora_parameters"]["scale"])
    converted, buffer = _as_peft(tensors, {name.rpartition(".")[0]: scale for name in tensors})
    return converted | {BASE_NAME: config.get("model")}, buffer


def from_model(model: Any) -> Export:
    mx = sys.modules["mlx.core"]
    layers = {name: layer for name, layer in model.named_modules() if "lora_a" in layer}
    tensors = dict(sys.modules["mlx.utils"].tree_flatten(model.trainable_parameters()))
    for name, layer in layers.items():  # a frozen LoRA layer still changes the output
        own = {key: value for key, value in layer.items() if isinstance(value, mx.array)}
        tensors |= {f"{name}.{key}": value for key, value in own.items()}
    arrays = {name: np.asarray(tensor.astype(mx.float32)) for name, tensor in tensors.items()}
    config, buffer = _as_peft(arrays, {name: float(x.scale) for name, x in layers.items()})
    return config | _probe(model).as_config(), buffer


def _as_peft(tensors: Mapping[str, Array], scales: Mapping[str, float]) -> Export:
    """mlx-lm adds scale * x @ a @ b; peft adds alpha / r * x @ A.T @ B.T."""
    renamed = {}
    scales = {_text_name(module): scale for module, scale in scales.items()}
    ranks = {}
    for name, tensor in tensors.items():
        module, _, part = _text_name(name).rpartition(".")
        if part not in ("lora_a", "lora_b") or tensor.ndim != 2:
            raise InvalidAdapter(f"{name} is not a LoRA matrix, and only those can be published")
        renamed[f"{module}.lora_{part[-1].upper()}.weight"] = tensor.T
        ranks[module] = tensor.shape[1 if part == "lora_a" else 0]
    if not ranks:
        raise InvalidAdapter("the adapter has no LoRA layers")
    alphas = {module: scales[module] * rank for module, rank in ranks.items()}
    rank = max(ranks.values())
    alpha = max(alphas.values())
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {module: r for module, r in ranks.items() if r != rank},
        "alpha_pattern": {module: a for module, a in alphas.items() if a != alpha},
    }
    return config, pack(renamed)


def _text_name(name: str) -> str:
    """mlx-lm keeps a multimodal checkpoint's text model under a name that peft would not find."""
    return name.removeprefix("language_model.")


def _probe(model: Any) -> Probe:
    mx = sys.modules["mlx.core"]
    most_axes = 1 if getattr(model, "model_type", None) in _RESCALED else 2
    found = {
        name: tensor
        for name, tensor in sys.modules["mlx.utils"].tree_flatten(model.parameters())
        if mx.issubdtype(tensor.dtype, mx.floating) and tensor.ndim <= most_axes
    }
    samples = {}
    for name in choose(found):
        values = np.asarray(start_of(found[name]).astype(mx.float32))
        samples[plain_name(name)] = Sample.of(found[name].shape, values)
    return Probe(samples, direct=True)
