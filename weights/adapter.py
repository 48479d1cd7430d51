"""An adapter as it is stored and as replicas read it: one flat buffer that describes itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Array, Buffer, pack, unpack
from weights.names import text_name

PEFT_PREFIX = "base_model.model."


class VersionKey(NamedTuple):
    """Names one set of weights for ever: numbers are never reused. Number 0 is the base model."""

    policy: str
    number: int

    def __str__(self) -> str:
        return f"{self.policy}@{self.number}"


def base_key(number: int) -> VersionKey:
    """Full weights are always the default policy's, so a number names a base."""
    return VersionKey(DEFAULT_POLICY, number)


@dataclass(frozen=True)
class LoraLayer:
    """Adds `scale * x @ a.T @ b.T` to the output of a linear layer, or to a router's logits.

    On an embedding, `x` is the token as a one-hot row, and the model's own scaling comes after.
    """

    a: Array  # [rank, in]
    b: Array  # [out, rank]
    scale: float


@dataclass(frozen=True)
class ExpertsLora:
    """A LoRA for each routed expert, on `...experts.gate_up_proj` or `...experts.down_proj`.

    Outputs are in transformers' order: gate and then up, or in turns for gpt-oss.
    """

    a: Array  # [experts, rank, in]
    b: Array  # [experts, out, rank]
    scale: float


@dataclass(frozen=True)
class SavedRows:
    """Takes the place of rows of an embedding's weight, or of the head's."""

    token_ids: list[int] | None  # None for all of them
    weight: Array  # [tokens, width]
    bias: Array | None = None


Layer = LoraLayer | ExpertsLora | SavedRows
Adapter = Mapping[str, Layer]
"""Layers by the `text_name` of their module: `model.layers.0.self_attn.q_proj`.

An embedding and a head that are tied each have an entry of their own, if the adapter changes both.
"""


def tensor_names(module: str) -> tuple[str, str]:
    return f"{PEFT_PREFIX}{module}.lora_A.weight", f"{PEFT_PREFIX}{module}.lora_B.weight"


def to_buffer(adapter: Adapter) -> Buffer:
    """A file that peft opens. The scales are in it too, so its digest covers all that it does."""
    tensors: dict[str, Array] = {}
    for module, layer in adapter.items():
        tensors.update(zip(tensor_names(module), (layer.a, layer.b), strict=True))
    scales = {module: adapter[module].scale for module in sorted(adapter)}
    return pack(tensors, {"scales": json.dumps(scales)})


def from_buffer(buffer: Buffer) -> Adapter:
    """Views of `buffer`, not copies."""
    tensors, metadata = unpack(buffer)
    adapter = {}
    for module, scale in json.loads(metadata["scales"]).items():
        a, b = tensor_names(module)
        adapter[text_name(module)] = LoraLayer(tensors[a], tensors[b], scale)
    return adapter
