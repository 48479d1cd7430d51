"""Tensors as one flat buffer, in the safetensors format.

The safetensors package copies whatever it reads from memory. These views don't, so a replica
reads an adapter straight from Ray's object store, and a trainer needs no torch to send a folder.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollgraph.errors import InvalidAdapter

Buffer = NDArray[np.uint8]
Array = NDArray[np.float32]

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


def pack(tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str] | None = None) -> Buffer:
    """Copy `tensors` into one buffer, as float32. Equal contents give equal bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in sorted(tensors):
        start, end = end, end + 4 * tensors[name].size
        header[name] = {"dtype": "F32", "shape": tensors[name].shape, "data_offsets": [start, end]}
    head = header_bytes(header)
    buffer = np.empty(len(head) + end, np.uint8)
    buffer[: len(head)] = np.frombuffer(head, np.uint8)
    for name, tensor in tensors.items():
        start, end = header[name]["data_offsets"]
        buffer[len(head) + start : len(head) + end].view("<f4").reshape(tensor.shape)[...] = tensor
    return buffer


def header_bytes(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # aligns the data
    return len(text).to_bytes(8, "little") + text


def split(buffer: Buffer) -> tuple[dict[str, Any], dict[str, str], Buffer]:
    """A file's entries, its metadata, and the data that the entries point into."""
    size = int.from_bytes(buffer[:8].tobytes(), "little")
    if size > len(buffer) - 8:
        raise ValueError("its header is cut short")
    header = json.loads(buffer[8 : 8 + size].tobytes())
    metadata = header.pop("__metadata__", None) or {}
    data = buffer[8 + size :]
    if sum(e["data_offsets"][1] - e["data_offsets"][0] for e in header.values()) != len(data):
        raise ValueError("its size is not the one in its header")
    return header, metadata, data


def unpack(buffer: Buffer) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors as float32 (views, where they are stored so), and the metadata."""
    try:
        header, metadata, data = split(buffer)
        return {name: _view(name, entry, data) for name, entry in header.items()}, metadata
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InvalidAdapter(f"the weights are not a whole safetensors file: {error}") from None


def _view(name: str, entry: dict[str, Any], data: Buffer) -> Array:
    if entry["dtype"] not in _STORED_AS:
        raise InvalidAdapter(f"{name} has type {entry['dtype']}, which is not floating point")
    start, end = entry["data_offsets"]
    values = floats(data[start:end], entry["dtype"])
    if values.size != math.prod(entry["shape"]):
        raise ValueError(f"{name} does not fill its shape")
    return values.reshape(entry["shape"])


def floats(data: Buffer, dtype: str) -> Array:
    values = data.view(_STORED_AS[dtype])
    if dtype == "BF16":  # the upper half of a float32
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float32, copy=False)
