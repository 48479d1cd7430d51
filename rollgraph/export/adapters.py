"""Turns whatever `publish` was given into a PEFT config and one flat buffer.

Nothing is imported for it: a caller who holds a torch or MLX object has loaded that library.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollgraph.errors import InvalidAdapter
from rollgraph.export import adapter_folders, mlx
from rollgraph.export.values import GATHER, Export, Whole, as_array, is_mlx_module, plain_config
from rollgraph.protocol.probe import probe_torch
from rollgraph.protocol.tensors import pack

# It finds the name of the adapter that a parameter belongs to.
_OF_AN_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_delta)\.([^.]+)")


def export(adapter: Any, config: Any = None, whole: Whole | None = None) -> Export:
    """The result is a copy: the caller may go on training at once."""
    if isinstance(adapter, Mapping) and not is_mlx_module(adapter):
        if config is None:
            raise InvalidAdapter("a state dict needs its LoraConfig: pass config=", "config")
        tensors = pack({name: as_array(name, tensor, whole) for name, tensor in adapter.items()})
        return adapter_folders.with_named_base(plain_config(config)), tensors
    if config is not None:
        raise InvalidAdapter("config goes only with a state dict", "config")
    if isinstance(adapter, str | os.PathLike):
        return adapter_folders.read(Path(adapter).expanduser())
    if is_mlx_module(adapter):
        return mlx.from_model(adapter)
    return _from_peft_model(adapter, whole)


def _from_peft_model(model: Any, whole: Whole | None) -> Export:
    given = type(model).__name__
    while not hasattr(model, "peft_config") and hasattr(model, "module"):  # DDP and its like
        model = model.module
    if not hasattr(model, "peft_config"):
        raise InvalidAdapter(
            f"cannot publish an object of type {given}: "
            "give a torch or MLX model, a folder, or a state dict"
        )
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidAdapter(f"exactly one adapter must be active, not {active}")
    tensors = {}
    # Not state_dict(), which is a collective call on a sharded model.
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if owner := _OF_AN_ADAPTER.search(name):
            if owner[1] == active[0]:
                tensors[name] = as_array(name, parameter, whole)
        elif "_flat_param" in name:
            raise InvalidAdapter(f"the model is sharded by FSDP: {GATHER}")
        elif parameter.requires_grad:
            raise InvalidAdapter(f"{name} is trained, but is no part of the adapter")
    probe = probe_torch(model, parameters, active[0])
    return plain_config(model.peft_config[active[0]]) | probe.as_config(), pack(tensors)
