"""An adapter as it is stored and as replicas read it: one flat buffer that describes itself."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.patches import digest_of
from rollgraph.protocol.tensors import Array, Buffer, pack, unpack
from weights.names import text_name

PEFT_PREFIX = "base_model.model."

Place = Literal["linear", "router", "embedding", "head"]
"""The kind of module that a `LoraLayer` is on."""


class VersionKey(NamedTuple):
    """Names one set of weights for ever: numbers are never reused. Number 0 is the base model."""

    policy: str
    number: int

    def __str__(self) -> str:
        return f"{self.policy}@{self.number}"


@dataclass(frozen=True)
class Base:
    """A set of base weights. It is known by its digest, since several versions may have it."""

    digest: str
    key: VersionKey = field(compare=False)  # one of those versions


CONFIGURED = Base("", VersionKey(DEFAULT_POLICY, 0))


@dataclass(frozen=True)
class LoraLayer:
    """Adds `scale * x @ a.T @ b.T` to the output of a linear layer, or to a router's logits.

    On an embedding, `x` is the token as a one-hot row, and the model's own scaling comes after.
    """

    a: Array  # [rank, in]
    b: Array  # [out, rank]
    scale: float
    place: Place = "linear"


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
An adapter with no layers stands for the base weights alone.
"""


def is_grouped(linear: object) -> bool:
    """Whether a linear layer is several side by side, as DeepSeek V4's `o_a_proj` is."""
    return getattr(linear, "n_groups", 1) > 1


def tensor_names(module: str) -> tuple[str, str]:
    return f"{PEFT_PREFIX}{module}.lora_A.weight", f"{PEFT_PREFIX}{module}.lora_B.weight"


class LayerEntry(NamedTuple):
    """Says how tensors of peft's file make one layer."""

    kind: Literal["lora", "experts", "rows"]
    tensors: tuple[str, ...]  # A and B, or a weight and perhaps a bias
    scale: float = 1.0
    place: Place = "linear"
    experts: int = 0
    token_ids: list[int] | None = None

    def layer(self, tensors: Mapping[str, Array]) -> Layer:
        arrays = [tensors[name] for name in self.tensors]
        if self.kind == "rows":
            return SavedRows(self.token_ids, *arrays)
        a, b = arrays
        if self.kind == "lora":
            return LoraLayer(a, b, self.scale, self.place)
        # peft stacks A expert by expert, but B rank by rank.
        a = a.reshape(self.experts, -1, a.shape[1])
        b = b.reshape(len(b), -1, self.experts).transpose(2, 0, 1)
        return ExpertsLora(a, b, self.scale)


class StoredAdapter(dict[str, Layer]):
    """An `Adapter` whose layers are views of the tensors that peft saves.

    A tensor that can change no output, such as one in a tower that never runs, is in no layer.
    """

    def __init__(self, tensors: Mapping[str, Array], entries: Mapping[str, LayerEntry]) -> None:
        super().__init__({module: entry.layer(tensors) for module, entry in entries.items()})
        self.tensors = tensors
        self.entries = entries


class Sealed(NamedTuple):
    """A stored adapter on its way to the replicas, each of which reports the digest of what it got.

    SHA-256 would take nearly half of a replica's load. XXH3 runs at the speed of memory, and shows
    as well that these are still the bytes whose SHA-256 the store has taken.
    """

    buffer: Buffer
    sha256: str
    xxh3: str

    @classmethod
    def of(cls, buffer: Buffer, sha256: str | None = None) -> "Sealed":
        """Give `sha256` only if it has just been checked against `buffer`."""
        return cls(buffer, sha256 or hashlib.sha256(buffer.data).hexdigest(), digest_of(buffer))

    def digest(self) -> str:
        """The SHA-256 of the buffer as it is now."""
        if digest_of(self.buffer) == self.xxh3:
            return self.sha256
        return hashlib.sha256(self.buffer.data).hexdigest()


def to_buffer(adapter: StoredAdapter) -> Buffer:
    """A file that peft opens. The entries are in it too, so its digest covers all that it does."""
    entries = {module: adapter.entries[module]._asdict() for module in sorted(adapter)}
    return pack(adapter.tensors, {"layers": json.dumps(entries)})


def from_buffer(buffer: Buffer) -> Adapter:
    """Views of `buffer`, not copies."""
    tensors, metadata = unpack(buffer)
    if "scales" in metadata:  # Earlier releases stored only plain LoRA, with each module's scale.
        entries = {
            text_name(module): LayerEntry(
                "lora", tensor_names(module), scale, "head" if module == "lm_head" else "linear"
            )
            for module, scale in json.loads(metadata["scales"]).items()
        }
    else:
        entries = {
            module: LayerEntry(**entry) for module, entry in json.loads(metadata["layers"]).items()
        }
    return {module: entry.layer(tensors) for module, entry in entries.items()}
