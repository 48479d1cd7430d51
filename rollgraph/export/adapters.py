"""Turns whatever `publish` was given into a PEFT config and one flat buffer.

Nothing is imported for it: a caller who holds a torch or MLX object has loaded that library.
"""

import contextlib
import json
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollgraph.errors import InvalidAdapter
from rollgraph.protocol import folders
from rollgraph.protocol.folders import Checked
from rollgraph.protocol.probe import probe_mlx, probe_stored, probe_torch
from rollgraph.protocol.tensors import Array, Buffer, pack, unpack

Export = tuple[dict[str, Any], Buffer]

# All that is ever read of an adapter in a folder.
FILES = ("adapter_config.json", "adapter_model.safetensors", "adapters.safetensors", "lora.npz")
INNER_FOLDER = "lora_adapter"  # verl saves the adapter there, inside a copy of the base model
BASE_NAME = "base_model_name_or_path"

_UNREADABLE = (OSError, ValueError, TypeError, LookupError, AttributeError)
_GATHER = (
    "gather it on every rank with torch.distributed.checkpoint.state_dict.get_model_state_dict("
    "model, options=StateDictOptions(full_state_dict=True, ignore_frozen_params=True)), "
    "then publish that state dict and its config from one rank"
)


def export(adapter: Any, config: Any = None) -> Export:
    """The result is a copy: the caller may go on training at once."""
    if isinstance(adapter, Mapping) and not is_mlx_module(adapter):
        if config is None:
            raise InvalidAdapter("a state dict needs its LoraConfig: pass config=", "config")
        tensors = pack({name: _array(name, tensor) for name, tensor in adapter.items()})
        return _with_named_base(plain_config(config)), tensors
    if config is not None:
        raise InvalidAdapter("config goes only with a state dict", "config")
    if isinstance(adapter, str | os.PathLike):
        return from_folder(Path(adapter).expanduser())
    if is_mlx_module(adapter):
        return _from_mlx_model(adapter)
    return _from_peft_model(adapter)


def find(folder: Path) -> Path | None:
    """The folder that holds the adapter, if `folder` has one."""
    places = folder, folder / INNER_FOLDER
    return next((p for p in places if any(os.path.exists(p / name) for name in FILES)), None)


def from_folder(folder: Path, checked: Checked = Path) -> Export:
    """Every file in it goes through `checked` before it is opened."""
    config, tensors = _read_folder(find(folder) or folder, checked)
    if not folders.has_weights(folder):
        return _with_named_base(config), tensors
    try:  # The weights beside an adapter are those that it was made on.
        probe = probe_stored(folders.in_folder(folder, checked), direct=True)
    except _UNREADABLE as error:
        raise InvalidAdapter(f"{folder} is not a whole checkpoint: {error}") from None
    return config | {BASE_NAME: str(folder.absolute())} | probe.as_config(), tensors


def _with_named_base(config: dict[str, Any]) -> dict[str, Any]:
    """With a probe of the base that the config names, if that is a checkpoint on this machine."""
    if name := config.get(BASE_NAME):
        with contextlib.suppress(*_UNREADABLE):  # Then the graph has only the name to go by.
            return config | probe_stored(folders.in_folder(Path(name)), False).as_config()
    return config


def _from_peft_model(model: Any) -> Export:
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
    for name, parameter in model.named_parameters():
        if owner := re.search(r"\.lora_\w+\.([^.]+)", name):
            if owner[1] == active[0]:
                tensors[name] = _array(name, parameter)
        elif "_flat_param" in name:
            raise InvalidAdapter(f"the model is sharded by FSDP: {_GATHER}")
        elif parameter.requires_grad:
            raise InvalidAdapter(f"{name} is trained, but only LoRA matrices can be published")
    probe = probe_torch(model, active[0])
    return plain_config(model.peft_config[active[0]]) | probe.as_config(), pack(tensors)


def _read_folder(folder: Path, checked: Checked) -> Export:
    config_file, peft_file, mlx_file, npz_file = (checked(folder / name) for name in FILES)
    try:
        config = plain_config(json.loads(config_file.read_text("utf-8-sig")))
        if "lora_parameters" in config:
            if npz_file.exists() and not mlx_file.exists():
                return _from_mlx_folder(config, _read_npz(npz_file))
            return _from_mlx_folder(config, unpack(np.fromfile(mlx_file, np.uint8))[0])
        if not peft_file.exists() and (folder / "adapter_model.bin").exists():
            raise InvalidAdapter(
                f"{folder} holds adapter_model.bin, and weights are never unpickled: "
                "save the adapter as safetensors"
            )
        return config, np.fromfile(peft_file, np.uint8)
    except OSError as error:
        raise InvalidAdapter(f"cannot read the adapter folder: {error}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidAdapter(f"{config_file} is not valid: {error!r}") from None


def _read_npz(file: Path) -> dict[str, Array]:
    """mlxsmith's fallback: mlx-lm's names, or `A` and `B` laid out as peft has them."""
    try:
        with np.load(file, allow_pickle=False) as archive:
            stored = {name: _array(name, archive[name]) for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidAdapter(f"{file} is not a whole archive of arrays: {error}") from None
    tensors = {}
    for name, tensor in stored.items():
        if name.endswith((".A", ".B")):
            name, tensor = f"{name[:-1]}lora_{name[-1].lower()}", tensor.T
        tensors[name] = tensor
    return tensors


def _from_mlx_folder(config: dict[str, Any], tensors: Mapping[str, Array]) -> Export:
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise InvalidAdapter(f"fine_tune_type {kind!r} cannot be served; only 'lora' can")
    scale = float(config["lora_parameters"]["scale"])
    converted, buffer = _from_mlx(tensors, {name.rpartition(".")[0]: scale for name in tensors})
    return converted | {BASE_NAME: config.get("model")}, buffer


def _from_mlx_model(model: Any) -> Export:
    mx, flatten = sys.modules["mlx.core"], sys.modules["mlx.utils"].tree_flatten
    layers = {name: layer for name, layer in model.named_modules() if "lora_a" in layer}
    tensors = dict(flatten(model.trainable_parameters()))
    for name, layer in layers.items():  # a frozen LoRA layer still changes the output
        own = {key: value for key, value in layer.items() if isinstance(value, mx.array)}
        tensors |= {f"{name}.{key}": value for key, value in own.items()}
    arrays = {name: np.asarray(tensor.astype(mx.float32)) for name, tensor in tensors.items()}
    config, buffer = _from_mlx(arrays, {name: float(x.scale) for name, x in layers.items()})
    return config | probe_mlx(model).as_config(), buffer


def _from_mlx(tensors: Mapping[str, Array], scales: Mapping[str, float]) -> Export:
    """mlx-lm adds scale * x @ a @ b; peft adds alpha / r * x @ A.T @ B.T."""
    renamed, ranks = {}, {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part not in ("lora_a", "lora_b") or tensor.ndim != 2:
            raise InvalidAdapter(f"{name} is not a LoRA matrix, and only those can be published")
        renamed[f"{module}.lora_{part[-1].upper()}.weight"] = tensor.T
        ranks[module] = tensor.shape[1 if part == "lora_a" else 0]
    if not ranks:
        raise InvalidAdapter("the adapter has no LoRA layers")
    alphas = {module: scales[module] * rank for module, rank in ranks.items()}
    rank, alpha = max(ranks.values()), max(alphas.values())
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": {module: r for module, r in ranks.items() if r != rank},
        "alpha_pattern": {module: a for module, a in alphas.items() if a != alpha},
    }
    return config, pack(renamed)


def is_mlx_module(adapter: Any) -> bool:
    return "mlx.nn" in sys.modules and isinstance(adapter, sys.modules["mlx.nn"].Module)


def check_whole(name: Any, tensor: Any) -> None:
    if not isinstance(name, str):
        raise InvalidAdapter(f"a state dict's keys are strings, not {name!r}")
    sharded = type(tensor).__name__ in ("DTensor", "ShardedTensor") or hasattr(tensor, "ds_id")
    if sharded or "_flat_param" in name:
        raise InvalidAdapter(f"{name} is sharded: {_GATHER}")
    if getattr(tensor, "is_meta", False):
        raise InvalidAdapter(f"{name} is on the meta device, and has no values")


def _array(name: Any, tensor: Any) -> Array:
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
