"""Checks a published adapter against the base model. peft itself says what a config means."""

import json
import re
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cachedmethod
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora

from rollgraph.errors import InvalidAdapter
from rollgraph.export.checkpoints import WRAPPERS
from rollgraph.protocol import probe
from rollgraph.protocol.tensors import Array, Buffer, pack
from weights.adapter import PEFT_PREFIX, Adapter, LoraLayer
from weights.model.info import ModelInfo
from weights.names import is_in_tower

# The keys that decide a plain LoRA's output.
_SERVED = frozenset(
    {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
)
# These matter only to training, or to a feature that another key switches on.
_INERT = frozenset(
    {"base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"}
    | {"lora_dropout", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"}
    | {probe.PROBE_KEY}
)
# Any other key must be unset. The other initializations (pissa, olora...) alter the base model.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")


@dataclass(frozen=True)
class _Slot:
    """What peft would put on one module."""

    shapes: dict[str, tuple[int, int]]
    scale: float


class LoraChecker:
    """Owns the model's config, and remembers what peft made of the latest adapter configs."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._config = model.config()
        self._answers = LRUCache[Any, dict[str, _Slot]](16)
        self._answers_lock = threading.Lock()

    def check(
        self, config: Mapping[str, Any], tensors: Mapping[str, Array]
    ) -> tuple[dict[str, Any], Adapter]:
        """The config to store and the layers to serve, or `InvalidAdapter` with the reason."""
        served = _served_keys(config)
        slots = self._slots(json.dumps(served, sort_keys=True))
        if seeing := next(filter(is_in_tower, slots), None):
            raise InvalidAdapter(
                f"{seeing} is in the vision encoder, which takes no adapter: use a pattern such as "
                r"target_modules='.*text_model.*_proj'"
            )
        matrices = _match(tensors, slots)
        adapter = {
            module: LoraLayer(matrices[module, "A"], matrices[module, "B"], slot.scale)
            for module, slot in slots.items()
        }
        stored = {"peft_type": "LORA", "task_type": "CAUSAL_LM", **served}
        return {**stored, "base_model_name_or_path": self._model.source}, adapter

    def empty_adapter(self) -> tuple[dict[str, Any], Buffer]:
        """An adapter that changes nothing, for a version with the base model's weights."""
        slots = self._slots(json.dumps({"r": 1, "target_modules": "all-linear"}))
        slots = {name: slot for name, slot in slots.items() if not is_in_tower(name)}
        module, slot = next(iter(slots.items()))
        tensors = {
            f"{module}.lora_{side}.weight": np.zeros(shape, np.float32)
            for side, shape in slot.shapes.items()
        }
        return {"r": 1, "target_modules": [module]}, pack(tensors)

    @cachedmethod(lambda self: self._answers, lock=lambda self: self._answers_lock)
    def _slots(self, config_json: str) -> dict[str, _Slot]:
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                model = self._model.without_weights(self._config)
                config = LoraConfig(**json.loads(config_json), init_lora_weights=False)
                inject_adapter_in_model(config, model)
        except Exception as error:
            raise InvalidAdapter(f"peft refuses the config for this model: {error}") from None
        slots = {}
        for name, layer in model.named_modules():
            if isinstance(layer, lora.Linear):
                rank = layer.r["default"]
                scale = float(layer.scaling["default"])
                if not np.isfinite(scale):
                    raise InvalidAdapter(f"lora_alpha gives {name} a scale of {scale}")
                if not scale:
                    raise InvalidAdapter(
                        f"lora_alpha (or alpha_pattern, or mlx-lm's scale) is 0 for {name}, so "
                        "the adapter would do nothing there: give the value used in training",
                        "lora_alpha",
                    )
                shapes = {"A": (rank, layer.in_features), "B": (layer.out_features, rank)}
                slots[name] = _Slot(shapes, scale)
            elif isinstance(layer, lora.LoraLayer):
                raise InvalidAdapter(f"{name} is not a linear layer; only those can be adapted")
        return slots


def _served_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in config.items():
        if key not in _SERVED | _INERT and value and value not in _ALLOWED.get(key, ()):
            raise InvalidAdapter(f"{key}={value!r} cannot be served; only plain LoRA can", key)
    return {key: value for key, value in config.items() if key in _SERVED}


def _match(
    tensors: Mapping[str, Array], slots: Mapping[str, _Slot]
) -> dict[tuple[str, str], Array]:
    """Give each matrix that the config calls for exactly one tensor, with none left over."""
    matrices = {}
    strays = []
    for name, tensor in tensors.items():
        bare = WRAPPERS.sub("", WRAPPERS.sub("", name)).removeprefix(PEFT_PREFIX)
        match = _MATRIX.fullmatch(bare)
        if not match or match["module"] not in slots:
            strays.append(name)
            continue
        module, side = match["module"], match["side"]
        if (module, side) in matrices:
            raise InvalidAdapter(f"{name} is a second lora_{side} for {module}")
        if tensor.shape != (shape := slots[module].shapes[side]):
            raise InvalidAdapter(
                f"{name} has shape {tensor.shape}; the model and the config call for {shape}"
            )
        if not np.isfinite(tensor).all():
            raise InvalidAdapter(f"{name} holds NaN or infinity")
        matrices[module, side] = tensor
    if strays:
        raise InvalidAdapter(
            f"not LoRA matrices of the modules that the config targets: {some(strays)}. "
            f"Expected names such as {next(iter(slots))}.lora_A.weight, and no base weights"
        )
    if missing := [f"{m}.lora_{s}" for m in slots for s in "AB" if (m, s) not in matrices]:
        raise InvalidAdapter(f"the config calls for tensors that are missing: {some(missing)}")
    return matrices


def some(names: list[str]) -> str:
    more = len(names) - 4
    return ", ".join(sorted(names)[:4]) + (f" and {more} more" if more > 0 else "")
