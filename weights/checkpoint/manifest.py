"""The list of a checkpoint's tensors, and the file that holds each."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from rollgraph.protocol.folders import INDEX_FILE
from rollgraph.protocol.patches import RUN_BYTES, hasher
from rollgraph.protocol.tensors import Buffer, header_bytes
from rollgraph.protocol.wire import TensorInfo

MANIFEST_FILE = "manifest.json"
CHANGED = "has changed: it does not match its digest"
NOT_FINITE = "holds NaN or infinity"

_JSON = TypeAdapter(list[TensorInfo])
_EXPONENTS = {"F32": ("<u4", 0x7F80_0000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}

workers = ThreadPoolExecutor(min(8, (os.cpu_count() or 1) + 1), "tensors")


@dataclass(frozen=True)
class Manifest:
    """Lists the tensors of one set of full weights."""

    tensors: list[TensorInfo]
    config: str  # the graph's model's, as JSON

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        tensors = _JSON.validate_json((folder / MANIFEST_FILE).read_bytes())
        return cls(tensors, (folder / "config.json").read_text())

    @property
    def digest(self) -> str:
        return hashlib.sha256(_JSON.dump_json(self.tensors)).hexdigest()

    @cached_property
    def by_name(self) -> dict[str, TensorInfo]:
        return {tensor.name: tensor for tensor in self.tensors}

    def write(self, folder: Path, whole: bool = True) -> list[Path]:
        """Returns the files. Only a folder with every tensor whole gets transformers' index."""
        texts = {MANIFEST_FILE: _JSON.dump_json(self.tensors), "config.json": self.config.encode()}
        if whole:
            files = {tensor.name: whole_file(tensor) for tensor in self.tensors}
            texts[INDEX_FILE] = json.dumps({"metadata": {}, "weight_map": files}).encode()
        for name, text in texts.items():
            (folder / name).write_bytes(text)
        return [folder / name for name in texts]


def whole_file(tensor: TensorInfo) -> str:
    """mlx-lm reads every file whose name starts with `model`, and no other."""
    return f"model-{_content_name(tensor)}.safetensors"


def earlier_file(tensor: TensorInfo) -> str:
    """The same file where it awaits patches. No library must take it for the model's weights."""
    return f"earlier-{_content_name(tensor)}.bin"


def header(tensor: TensorInfo) -> bytes:
    entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [0, tensor.size]}
    return header_bytes({"__metadata__": {"format": "pt"}, tensor.name: entry})


def is_finite(data: Buffer, dtype: str) -> bool:
    bits, exponent = _EXPONENTS[dtype]
    return bool((data.view(bits) & exponent).max(initial=0) != exponent)


def fault_in(file: Path, tensor: TensorInfo, is_new: bool = False) -> str | None:
    """What is wrong with a tensor's file, if anything. Only new values are tested for NaN."""
    head = header(tensor)
    digest = hasher(tensor.digest)
    finite = True
    room = np.empty(min(RUN_BYTES, tensor.size), np.uint8)
    with file.open("rb", buffering=0) as opened:
        size = os.fstat(opened.fileno()).st_size
        if size != len(head) + tensor.size or opened.read(len(head)) != head:
            return "has the wrong size or header"
        while count := opened.readinto(room.data):
            digest.update(room[:count].data)
            finite = finite and (not is_new or is_finite(room[:count], tensor.dtype))
    if digest.hexdigest() != tensor.digest:
        return CHANGED
    return None if finite else NOT_FINITE


def _content_name(tensor: TensorInfo) -> str:
    return hashlib.sha256(header(tensor) + tensor.digest.encode()).hexdigest()[:32]
