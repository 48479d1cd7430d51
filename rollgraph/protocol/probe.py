"""A few values of the base weights under an adapter, by which the graph tells what it was made on.

A probe travels in the adapter's config. It is taken on one rank, with no collective call.
"""

import base64
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from rollgraph.protocol.folders import StoredTensor
from rollgraph.protocol.tensors import Array

BASE_NAME = "base_model_name_or_path"  # the key by which peft names the base
PROBE_KEY = "base_probe"
VALUES = 256  # from the start of each tensor, which resizing the embeddings leaves alone
LAYERS = 4  # for each kind of tensor, from the first layer to the last

# Libraries and wrappers add these parts to the name of a tensor, or put them in another order.
_FRAMES = frozenset(
    {"model", "base_model", "language_model", "transformer", "base_layer", "linear", "module"}
    | {"text_model", "original_module", "token_adapter"}
    | {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)


@dataclass(frozen=True)
class Sample:
    shape: tuple[int, ...]
    data: str  # float32 values, in base64
    adapted: bool = False  # An adapter may have been merged into the tensor, and taken out again.

    @classmethod
    def of(cls, shape: Iterable[int], values: Array, adapted: bool = False) -> Self:
        return cls(tuple(shape), base64.b64encode(values.astype("<f4").data).decode(), adapted)

    @property
    def values(self) -> Array:
        return np.frombuffer(base64.b64decode(self.data), "<f4")


@dataclass(frozen=True)
class Probe:
    samples: dict[str, Sample]  # by `plain_name`
    # False if it is of the model that the config names, which may have been trained on since.
    direct: bool

    def as_config(self) -> dict[str, Any]:
        return {PROBE_KEY: asdict(self)}


def plain_name(name: str) -> str:
    """The same for a tensor in a checkpoint, in transformers, in peft and in mlx-lm."""
    return ".".join(part for part in name.split(".") if part not in _FRAMES)


def probe_torch(model: Any, parameters: Mapping[str, Any], active: str) -> Probe:
    """`parameters` are all of the model's, by name."""
    torch = sys.modules["torch"]
    found, starts = {}, {}
    for name, parameter in parameters.items():
        if _is_adapters(name):
            continue
        # Quantized and offloaded weights have a class or a type of their own.
        start = parameter if type(parameter) is torch.nn.Parameter else _first_shard(parameter)
        is_plain = start is not None and not parameter.is_meta
        is_float = parameter.dtype in (torch.float32, torch.float16, torch.bfloat16)
        if is_plain and is_float:
            found[name], starts[name] = parameter, start
    chosen = choose(found)
    # Asking every layer would take a third of an export, and as a rule none is merged.
    if any(_is_merged(model, name, active) for name in chosen):
        chosen = choose({n: p for n, p in found.items() if not _is_merged(model, n, active)})
    samples = {}
    for name in chosen:
        values = start_of(starts[name].detach()).cpu().float().numpy()
        samples[plain_name(name)] = Sample.of(found[name].shape, values, ".base_layer." in name)
    return Probe(samples, direct=True)


def _is_merged(model: Any, parameter: str, active: str) -> bool:
    """Whether a layer that holds the parameter has the adapter in its weights at present."""
    layer = model
    for part in parameter.split(".")[:-1]:
        layer = getattr(layer, part, None)
        if layer is not None and vars(layer).get("merged_adapters") == [active]:
            return True
    return False


def _first_shard(tensor: Any) -> Any:
    """This rank's rows of a tensor that FSDP2 has sharded, if they hold its first values."""
    if type(tensor).__name__ != "DTensor" or any(tensor.device_mesh.get_coordinate()):
        return None
    shard = tensor.detach().to_local()
    is_plain = type(shard) is sys.modules["torch"].Tensor and all(
        type(placement).__name__ in ("Shard", "Replicate") for placement in tensor.placements
    )
    has_start = shard.shape[1:] == tensor.shape[1:] and shard.numel() >= min(VALUES, tensor.numel())
    return shard if is_plain and has_start else None


def probe_stored(tensors: Mapping[str, StoredTensor], direct: bool) -> Probe:
    samples = {
        plain_name(name): Sample.of(tensors[name].shape, tensors[name].values(0, VALUES))
        for name in choose(tensors)
    }
    return Probe(samples, direct)


def choose(tensors: Mapping[str, Any]) -> list[str]:
    """Some of each kind, since training may have changed only one kind, or only the last layers."""
    kinds = defaultdict(list)
    for name, tensor in tensors.items():
        is_weight = name.endswith((".weight", ".bias")) and not _is_adapters(name)
        if is_weight and len(tensor.shape) in (1, 2) and all(tensor.shape):
            kinds[re.sub(r"\d+", "", name)].append(name)
    chosen: list[str] = []
    for names in kinds.values():
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        places = {step * (len(names) - 1) // (LAYERS - 1) for step in range(LAYERS)}
        chosen += (names[place] for place in sorted(places))
    return chosen


def _is_adapters(name: str) -> bool:
    return ".lora_" in name or ".modules_to_save." in name


def start_of(tensor: Any) -> Any:
    """Rows are cut off first: flattening a whole tensor may copy it."""
    rows = math.ceil(VALUES / math.prod(tensor.shape[1:]))
    return tensor[:rows].reshape(-1)[:VALUES]
