"""Full weights on disk: a folder that transformers opens, with a file for each tensor.

A file is named after its contents, so a new folder links to the tensors that have not changed.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from rollgraph.errors import InvalidAdapter, InvalidRequest
from rollgraph.export.checkpoints import CHUNK_BYTES
from rollgraph.protocol.folders import INDEX_FILE
from rollgraph.protocol.tensors import Buffer, header_bytes
from rollgraph.protocol.wire import Piece, TensorInfo

MANIFEST_FILE = "manifest.json"

_JSON = TypeAdapter(list[TensorInfo])
_EXPONENTS = {"F32": ("<u4", 0x7F80_0000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}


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

    def check_sizes(self, folder: Path) -> None:
        """Digests are checked as a replica fetches the tensors: a start-up would take too long."""
        for tensor in self.tensors:
            file = folder / _file(tensor)
            if file.stat().st_size != len(_header(tensor)) + tensor.size:
                raise ValueError(f"{file.name}, which holds {tensor.name}, has the wrong size")

    def gather(self, folder: Path, pieces: list[Piece]) -> Buffer:
        parts = []
        for name, start, end in pieces:
            tensor = self.by_name[name]
            offset = len(_header(tensor)) + start
            parts.append(np.fromfile(folder / _file(tensor), np.uint8, end - start, offset=offset))
            if len(parts[-1]) < end - start:
                raise ValueError(f"the file that holds {name} is cut short")
        return np.concatenate(parts)


class CheckpointWriter:
    """Owns a folder that is being filled. A tensor's pieces come in order, and may come twice."""

    def __init__(self, folder: Path, manifest: Manifest, earlier: list[Path]) -> None:
        self.folder = folder
        self.manifest = manifest
        self._received: dict[str, int] = {}  # bytes, of the tensors that no earlier folder has
        folder.mkdir()
        for tensor in manifest.tensors:
            if not any(_link(tensor, source, folder) for source in earlier):
                (folder / _file(tensor)).write_bytes(_header(tensor))
                self._received[tensor.name] = 0

    @property
    def missing(self) -> list[TensorInfo]:
        tensors = self.manifest.by_name
        return [tensors[name] for name, size in self._received.items() if size < tensors[name].size]

    def write(self, pieces: list[Piece], data: Buffer) -> None:
        if sum(end - start for _, start, end in pieces) != len(data):
            raise InvalidRequest("the upload's size is not that of its pieces", "pieces")
        at = 0
        for name, start, end in pieces:
            tensor = self.manifest.by_name.get(name)
            # A linked file belongs to another version too, and must never be written.
            if not (tensor and name in self._received and 0 <= start <= end <= tensor.size):
                raise InvalidRequest(
                    f"bytes {start} to {end} of {name} were not asked for", "pieces"
                )
            if start <= self._received[name]:
                with (self.folder / _file(tensor)).open("r+b") as file:
                    file.seek(len(_header(tensor)) + start)
                    file.write(data[at : at + end - start].data)
                self._received[name] = end
            at += end - start

    def finish(self) -> list[Path]:
        """Check what was received, and complete the folder. Returns the files that are new."""
        new = [self.manifest.by_name[name] for name in self._received]
        for tensor in new:
            if fault := fault_in(self.folder, tensor):
                raise InvalidAdapter(f"{tensor.name} {fault}")
        index = {"metadata": {}, "weight_map": {t.name: _file(t) for t in self.manifest.tensors}}
        texts = {
            INDEX_FILE: json.dumps(index).encode(),
            MANIFEST_FILE: _JSON.dump_json(self.manifest.tensors),
            "config.json": self.manifest.config.encode(),
        }
        for name, text in texts.items():
            (self.folder / name).write_bytes(text)
        return [self.folder / name for name in (*map(_file, new), *texts)]


def fault_in(folder: Path, tensor: TensorInfo) -> str | None:
    """What is wrong with a tensor's file, if anything."""
    bits, exponent = _EXPONENTS[tensor.dtype]
    header = _header(tensor)
    digest = hashlib.sha256()
    finite = True
    with (folder / _file(tensor)).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size != len(header) + tensor.size or file.read(len(header)) != header:
            return "has the wrong size or header"
        while block := file.read(CHUNK_BYTES // 16):
            digest.update(block)
            finite &= bool((np.frombuffer(block, bits) & exponent).max() != exponent)
    if digest.hexdigest() != tensor.digest:
        return "has changed: it does not match its digest"
    return None if finite else "holds NaN or infinity"


def _file(tensor: TensorInfo) -> str:
    """mlx-lm reads only files whose names start with `model`."""
    name = hashlib.sha256(_header(tensor) + tensor.digest.encode()).hexdigest()[:32]
    return f"model-{name}.safetensors"


def _header(tensor: TensorInfo) -> bytes:
    entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [0, tensor.size]}
    return header_bytes({"__metadata__": {"format": "pt"}, tensor.name: entry})


def _link(tensor: TensorInfo, source: Path, folder: Path) -> bool:
    """A file is read before it is shared, since it may have been damaged after it was written."""
    try:
        if fault_in(source, tensor):
            return False
        os.link(source / _file(tensor), folder / _file(tensor))
    except OSError:  # It is not there, or the file system has no hard links.
        return False
    return True
