"""Checks a published adapter against the base model. peft itself says what a config means."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from peft import LoraConfig

from rollgraph.errors import InvalidAdapter
from rollgraph.export.values import Export
from rollgraph.protocol import probe
from rollgraph.protocol.tensors import Array, pack
from weights import private_api
from weights.adapter import PEFT_PREFIX, StoredAdapter
from weights.model.info import ModelInfo
from weights.model.text_model import text_model
from weights.names import has_text_names, is_in_tower
from weights.validate.lora_plan import TOKENS, Plan, saved_name, slot_key

# The keys that decide an adapter's output.
_SERVED = frozenset(
    {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"target_parameters", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"}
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
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


class LoraChecker:
    """Owns the model's config, and remembers what peft made of the latest adapter configs."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._config = model.config()
        self._plan = lru_cache(16)(self._make_plan)

    def check(
        self, config: Mapping[str, Any], tensors: Mapping[str, Array]
    ) -> tuple[dict[str, Any], StoredAdapter]:
        """The config to store and the layers to serve, or `InvalidAdapter` with the reason."""
        served = _served_keys(config)
        plan, matched = self._fit(served, tensors)
        entries = {
            module: entry
            for module, entry in plan.layers.items()
            # A tower that only text was trained through keeps its zeros, and changes nothing.
            if not is_in_tower(module) or matched[entry.tensors[-1]].any()
        }
        stored = {"peft_type": "LORA", "task_type": "CAUSAL_LM", **served}
        return {**stored, probe.BASE_NAME: self._model.source}, StoredAdapter(matched, entries)

    def base_layers(self, config: Mapping[str, Any], names: Iterable[str]) -> list[str]:
        """Those of `names` that are no part of the adapter: peft may save the base's embeddings."""
        others = [name for name in names if ".lora_" not in name and TOKENS not in name]
        if not (others and config.get("modules_to_save")):
            return others
        config_json = json.dumps(_served_keys(config), sort_keys=True)
        slots = set[str]()
        for as_text in self._classes(others):
            with contextlib.suppress(InvalidAdapter):  # `check` gives the reason.
                slots.update(self._plan(config_json, as_text).slots)
        return [name for name in others if slot_key(name) not in slots]

    def no_adapter(self) -> Export:
        """What a version with the base weights alone stores: no targets, and no tensors."""
        return {"target_modules": private_api.no_targets()}, pack({})

    def _fit(
        self, served: dict[str, Any], tensors: Mapping[str, Array]
    ) -> tuple[Plan, dict[str, Array]]:
        """The config's patterns may be written for the checkpoint's class or for its text model."""
        errors = []
        for as_text in self._classes(tensors):
            try:
                plan = self._plan(json.dumps(served, sort_keys=True), as_text)
                return plan, _match(_with_fused_experts(tensors, plan), plan)
            except InvalidAdapter as error:
                errors.append(error)
        raise errors[0]

    def _classes(self, names: Iterable[str]) -> tuple[bool, ...]:
        """For each class to try, whether it is the text model. The names say which is likelier."""
        if not self._model.multimodal:
            return (False,)
        return (True, False) if has_text_names(map(saved_name, names)) else (False, True)

    def _make_plan(self, config_json: str, as_text: bool) -> Plan:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            try:
                config = LoraConfig(**json.loads(config_json), init_lora_weights=False)
            except Exception as error:
                raise InvalidAdapter(f"peft refuses the config: {error}") from None
            model = self._model.without_weights(self._config)
            return Plan(text_model(model) if as_text else model, config, self._model.vision)


def _served_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in config.items():
        if key not in _SERVED | _INERT and value and value not in _ALLOWED.get(key, ()):
            raise InvalidAdapter(f"{key}={value!r} cannot be served; only plain LoRA can", key)
    return {key: value for key, value in config.items() if key in _SERVED}


def _with_fused_experts(tensors: Mapping[str, Array], plan: Plan) -> Mapping[str, Array]:
    """Before transformers 5, each expert was a module with a LoRA of its own. peft fuses those."""
    if not any(_ONE_EXPERT.search(name) and slot_key(name) not in plan.slots for name in tensors):
        return tensors
    state = {PEFT_PREFIX + saved_name(name): torch.tensor(t) for name, t in tensors.items()}
    try:
        fused = private_api.fuse_experts_lora(plan.model, plan.config, state)
    except Exception as error:
        raise InvalidAdapter(f"peft cannot fuse the LoRA of single experts: {error}") from None
    return {name: tensor.numpy() for name, tensor in fused.items()}


def _match(tensors: Mapping[str, Array], plan: Plan) -> dict[str, Array]:
    """Give each slot its tensor, with none left over. Returns them as peft's file names them."""
    found: dict[str, Array] = {}  # by the slot's owner
    strays = []
    for name, tensor in tensors.items():
        if not (slot := plan.slots.get(slot_key(name))):
            strays.append(name)
            continue
        if tensor.shape != slot.shape:
            raise InvalidAdapter(
                f"{name} has shape {tensor.shape}; the model and the config call for {slot.shape}"
            )
        if not np.isfinite(tensor).all():
            raise InvalidAdapter(f"{name} holds NaN or infinity")
        first = found.setdefault(slot.owner, tensor)
        if first is not tensor and not np.array_equal(first, tensor):
            raise InvalidAdapter(f"{name} is a second tensor for {slot.owner}, with other values")
    if strays:
        raise InvalidAdapter(
            f"not tensors of the modules that the config targets: {some(strays)}. "
            f"Expected names such as {next(iter(plan.slots), 'none')}, and no base weights"
        )
    if missing := [key for key, slot in plan.slots.items() if slot.owner not in found]:
        raise InvalidAdapter(f"the config calls for tensors that are missing: {some(missing)}")
    return {
        slot.name: found[slot.owner]
        for key, slot in plan.slots.items()
        if key == slot.owner or not key.endswith(TOKENS)
    }


def some(names: list[str]) -> str:
    more = len(names) - 4
    return ", ".join(sorted(names)[:4]) + (f" and {more} more" if more > 0 else "")
