"""Finds a checkpoint's tensors, and reads parts of them without loading the rest."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from rollgraph.protocol.tensors import Array, Buffer, floats

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# What reading a missing or malformed checkpoint may raise.
UNREADABLE = (OSError, ValueError, TypeError, LookupError, AttributeError)

Checked = Callable[[Path], Path]
"""Sees each file before it is opened, and may refuse it."""

Read = Callable[[int, int], Buffer]
"""Gives the bytes from a start to an end."""

_WIDTHS = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    read: Read

    def values(self, start: int, count: int) -> Array:
        """A run of its values, row after row."""
        width, end = _WIDTHS[self.dtype], min(start + count, math.prod(self.shape))
        return floats(self.read(start * width, end * width), self.dtype)


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS_FILE).exists() or (folder / INDEX_FILE).exists()


def weights_files(folder: Path, checked: Checked = Path) -> list[str]:
    """As transformers chooses them. An index beside a single file is left from an earlier save."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    return shards(checked(folder / INDEX_FILE))


def shards(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def in_folder(folder: Path, checked: Checked = Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weights_files(folder, checked):
        tensors |= in_file(partial(read_file, checked(folder / name)))
    return tensors


def in_file(read: Read) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file. Quantized ones are left out."""
    size = int.from_bytes(read(0, 8).tobytes(), "little")
    if not 0 < size <= MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    header = json.loads(read(8, 8 + size).tobytes())
    header.pop("__metadata__", None)

    def after(offset: int) -> Read:
        return lambda start, end: read(offset + start, offset + end)

    return {
        name: StoredTensor(e["dtype"], tuple(e["shape"]), after(8 + size + e["data_offsets"][0]))
        for name, e in header.items()
        if e["dtype"] in _WIDTHS
    }


def read_file(file: Path, start: int, end: int) -> Buffer:
    if not file.is_file():  # Opening a pipe would block.
        raise FileNotFoundError(f"there is no file {file}")
    data = np.fromfile(file, np.uint8, end - start, offset=start)
    if len(data) < end - start:
        raise ValueError(f"{file} is cut short")
    return data
