"""Checks a trainer's tensors and configs, and makes plain values of them."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollgraph.errors import InvalidAdapter
from rollgraph.protocol.tensors import Array, Buffer

Export = tuple[dict[str, Any], Buffer]
"""An adapter as it is sent: a PEFT config, and one flat buffer."""

Whole = Callable[[Any], Any]
"""Gives all of a tensor, with the other ranks' help if FSDP2 has sharded it."""

GATHER = (
    "gather it on every rank with torch.distributed.checkpoint.state_dict.get_model_state_dict("
    "model, options=StateDictOptions(full_state_dict=True, ignore_frozen_params=True)), "
    "then publish that state dict and its config from one rank"
)


def is_mlx_module(adapter: Any) -> bool:
    return "mlx.nn" in sys.modules and isinstance(adapter, sys.modules["mlx.nn"].Module)


def check_whole(name: Any, tensor: Any, can_gather: bool = False) -> None:
    if not isinstance(name, str):
        raise InvalidAdapter(f"a state dict's keys are strings, not {name!r}")
    if type(tensor).__name__ == "DTensor" and not can_gather:
        raise InvalidAdapter(f"{name} is sharded: call publish on every rank, with all_ranks=True")
    sharded = type(tensor).__name__ == "ShardedTensor" or hasattr(tensor, "ds_id")
    if sharded or "_flat_param" in name:
        raise InvalidAdapter(f"{name} is sharded: {GATHER}")
    if getattr(tensor, "is_meta", False):
        raise InvalidAdapter(f"{name} is on the meta device, and has no values")


def as_array(name: Any, tensor: Any, whole: Whole | None = None) -> Array:
    tensor = whole(tensor) if whole else tensor
    check_whole(name, tensor)
    if hasattr(tensor, "detach") and tensor.is_floating_point():
        tensor = tensor.detach().cpu().float().numpy()
    if not isinstance(tensor, np.ndarray) or tensor.dtype.kind != "f":
        raise InvalidAdapter(f"{name} is not a floating-point tensor")
    return tensor


def plain_config(config: Any) -> dict[str, Any]:
    """A LoraConfig or a mapping, as JSON would hold it."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise InvalidAdapter(f"config must be a LoraConfig or a dict, not {config!r:.80}", "config")
    text = json.dumps(dict(config), default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    return dict(json.loads(text))
