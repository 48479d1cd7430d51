"""Reads an adapter that peft, verl, mlx-lm or mlxsmith has saved."""

import contextlib
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from rollgraph.errors import InvalidAdapter
from rollgraph.export import mlx
from rollgraph.export.values import Export, as_array, plain_config
from rollgraph.protocol import folders
from rollgraph.protocol.folders import UNREADABLE, Checked
from rollgraph.protocol.probe import BASE_NAME, probe_stored
from rollgraph.protocol.tensors import Array, unpack

# All that is ever read of an adapter in a folder.
FILES = ("adapter_config.json", "adapter_model.safetensors", "adapters.safetensors", "lora.npz")
INNER_FOLDER = "lora_adapter"  # verl saves the adapter there, inside a copy of the base model


def find(folder: Path) -> Path | None:
    """The folder that holds the adapter, if `folder` has one."""
    places = folder, folder / INNER_FOLDER
    return next((p for p in places if any(os.path.exists(p / name) for name in FILES)), None)


def read(folder: Path, checked: Checked = Path) -> Export:
    """Every file in it goes through `checked` before it is opened."""
    config, tensors = _read_folder(find(folder) or folder, checked)
    if not folders.has_weights(folder):
        return with_named_base(config), tensors
    try:  # The weights beside an adapter are those that it was made on.
        probe = probe_stored(folders.in_folder(folder, checked), direct=True)
    except UNREADABLE as error:
        raise InvalidAdapter(f"{folder} is not a whole checkpoint: {error}") from None
    return config | {BASE_NAME: str(folder.absolute())} | probe.as_config(), tensors


def with_named_base(config: dict[str, Any]) -> dict[str, Any]:
    """With a probe of the base that the config names, if that is a checkpoint on this machine."""
    if name := config.get(BASE_NAME):
        with contextlib.suppress(*UNREADABLE):  # Then the graph has only the name to go by.
            return config | probe_stored(folders.in_folder(Path(name)), False).as_config()
    return config


def _read_folder(folder: Path, checked: Checked) -> Export:
    config_file, peft_file, mlx_file, npz_file = (checked(folder / name) for name in FILES)
    try:
        config = plain_config(json.loads(config_file.read_text("utf-8-sig")))
        if "lora_parameters" in config:
            if npz_file.exists() and not mlx_file.exists():
                return mlx.from_saved(config, _read_npz(npz_file))
            return mlx.from_saved(config, unpack(np.fromfile(mlx_file, np.uint8))[0])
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
            stored = {name: as_array(name, archive[name]) for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidAdapter(f"{file} is not a whole archive of arrays: {error}") from None
    tensors = {}
    for name, tensor in stored.items():
        if name.endswith((".A", ".B")):
            name, tensor = f"{name[:-1]}lora_{name[-1].lower()}", tensor.T
        tensors[name] = tensor
    return tensors
