"""Fills a new folder with what a sender uploads, and with links to what is stored already."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollgraph.errors import InvalidAdapter, InvalidRequest
from rollgraph.protocol import patches
from rollgraph.protocol.folders import read_file
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import PATCHES, Changes, Piece, TensorInfo
from weights.checkpoint.manifest import (
    CHANGED,
    NOT_FINITE,
    Manifest,
    earlier_file,
    fault_in,
    header,
    is_finite,
    whole_file,
    workers,
)
from weights.checkpoint.stored import (
    CHANGES_JSON,
    PATCHED_FILE,
    Patched,
    Stored,
    changes_file,
    list_file,
)
from weights.disk import sync

_Listing = dict[str, list[Path]]  # the folders that have each file


class Parent(NamedTuple):
    """The version that a new one is stored as changes to."""

    folder: Path
    stored: Stored
    before: Mapping[str, str]  # by tensor, the digest that the sender can make a patch from


class CheckpointWriter:
    """Owns a folder that is being filled. A tensor's pieces come in order, and may come twice."""

    def __init__(
        self, folder: Path, manifest: Manifest, others: list[Path], parent: Parent | None = None
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self.patchable: dict[str, str] = {}  # those that await a patch, each with its digest before
        self._received: dict[str, int] = {}  # bytes, of the tensors that must come whole
        self._checks: dict[str, Future[str | None]] = {}
        self._earlier: dict[str, TensorInfo] = {}
        self._steps: list[str] = []
        self._step = uuid.uuid4().hex
        self._changes: Changes | None = None
        self._changes_received = 0
        folder.mkdir()
        if parent and not self._link_changes(parent):
            parent = None
        stored = _listing(others)
        found = workers.map(lambda tensor: self._link(tensor, stored, parent), manifest.tensors)
        for tensor, is_linked in zip(manifest.tensors, list(found), strict=True):
            if not is_linked:
                self._ask_for(tensor)

    @property
    def missing(self) -> list[TensorInfo]:
        tensors = self.manifest.by_name
        return [tensors[name] for name, size in self._received.items() if size < tensors[name].size]

    def write(self, pieces: list[Piece], data: Buffer) -> None:
        if sum(end - start for _, start, end in pieces) != len(data):
            raise InvalidRequest("the upload's size is not that of its pieces", "pieces")
        at = 0
        for name, start, end in pieces:
            if not 0 <= start <= end <= self._room_for(name):
                raise InvalidRequest(
                    f"bytes {start} to {end} of {name} were not asked for", "pieces"
                )
            own, at = data[at : at + end - start], at + end - start
            if name == PATCHES:
                self._write_changes(start, own)
            elif start <= self._received[name]:
                self._write_whole(self.manifest.by_name[name], start, own)

    def take_changes(self, changes: Changes) -> None:
        """The sender has made what patches it could. The other tensors must come whole."""
        patched: Iterable[str] = ()
        if self.patchable and changes.patches and changes.size == self._changes_received:
            self._check_changes(changes)
            self._changes, patched = changes, changes.patches
        for name in self.patchable.keys() - patched:
            (self.folder / earlier_file(self._earlier.pop(name))).unlink()
            self._ask_for(self.manifest.by_name[name])
        self.patchable = {}

    def finish(self) -> None:
        """Check what was received, and complete the folder. Its files are then durable."""
        for name, check in self._checks.items():
            if fault := check.result():
                raise InvalidAdapter(f"{name} {fault}")
        files = self.manifest.write(self.folder, whole=not self._earlier)
        if self._changes:
            self._steps.append(self._step)
            files += self.folder / changes_file(self._step), self.folder / list_file(self._step)
            files[-1].write_bytes(CHANGES_JSON.dump_json(self._changes))
        if self._earlier:
            digests = {name: tensor.digest for name, tensor in self._earlier.items()}
            files.append(self.folder / PATCHED_FILE)
            files[-1].write_text(Patched(earlier=digests, steps=self._steps).model_dump_json())
        else:
            for file in self.folder.glob("changes-*"):
                file.unlink()
        list(workers.map(sync, files))

    def _link_changes(self, parent: Parent) -> bool:
        for step, changes in parent.stored.steps.items():
            try:
                if _digest(parent.folder / changes_file(step)) != changes.digest:
                    return False
                for name in (changes_file(step), list_file(step)):
                    os.link(parent.folder / name, self.folder / name)
            except OSError:
                return False
        self._steps = list(parent.stored.steps)
        return True

    def _link(self, tensor: TensorInfo, stored: _Listing, parent: Parent | None) -> bool:
        """To the tensor itself, or else to the form from which the parent makes it."""
        names = whole_file(tensor), earlier_file(tensor)
        target = self.folder / names[0]
        if any(_link(one / name, target, tensor) for name in names for one in stored.get(name, ())):
            return True
        if not (parent and (old := parent.stored.manifest.by_name.get(tensor.name))):
            return False
        is_alike = (old.dtype, old.shape) == (tensor.dtype, tensor.shape)
        can_patch = old.digest == parent.before.get(tensor.name) and tensor.dtype != "F32"
        source = parent.stored.source(tensor.name)
        if not (is_alike and (old == tensor or can_patch)) or source == tensor:
            return False
        file = parent.folder / parent.stored.file(tensor.name)
        if not _link(file, self.folder / earlier_file(source), source):
            return False
        self._earlier[tensor.name] = source
        if old != tensor:
            self.patchable[tensor.name] = old.digest
        return True

    def _ask_for(self, tensor: TensorInfo) -> None:
        (self.folder / whole_file(tensor)).write_bytes(header(tensor))
        self._received[tensor.name] = 0
        if not tensor.size:
            self._check(tensor)

    def _room_for(self, name: str) -> int:
        """A linked file belongs to another version too, and must never be written."""
        tensors = self.manifest.by_name
        if name == PATCHES and self.patchable:
            return sum(tensors[name].size for name in self.patchable)
        return tensors[name].size if name in self._received else -1

    def _write_whole(self, tensor: TensorInfo, start: int, data: Buffer) -> None:
        if tensor.name in self._checks:  # It has come twice, and is whole already.
            return
        with (self.folder / whole_file(tensor)).open("r+b") as file:
            file.seek(len(header(tensor)) + start)
            file.write(data.data)
        self._received[tensor.name] = start + len(data)
        if start + len(data) == tensor.size:
            self._check(tensor)

    def _write_changes(self, start: int, data: Buffer) -> None:
        if start <= self._changes_received:
            with (self.folder / changes_file(self._step)).open("ab") as file:
                file.truncate(start)
                file.write(data.data)
            self._changes_received = start + len(data)

    def _check(self, tensor: TensorInfo) -> None:
        """It is checked and synced while the next tensors come."""

        def check(file: Path) -> str | None:
            sync(file)
            return fault_in(file, tensor, is_new=True)

        self._checks[tensor.name] = workers.submit(check, self.folder / whole_file(tensor))

    def _check_changes(self, changes: Changes) -> None:
        file = self.folder / changes_file(self._step)
        if _digest(file) != changes.digest:
            raise InvalidAdapter(f"the upload of the patches {CHANGED}")
        for name, patch in changes.patches.items():
            try:
                tensor = self.manifest.by_name[name]
                if (patch.before, patch.after) != (self.patchable[name], tensor.digest):
                    raise ValueError("it is between other digests")
                bits = patches.new_bits(read_file(file, patch.start, patch.end), tensor.size)
            except (ValueError, LookupError) as error:
                raise InvalidRequest(f"the patch of {name} is not valid: {error}") from None
            if not is_finite(bits, tensor.dtype):
                raise InvalidAdapter(f"{name} {NOT_FINITE}")


def _listing(folders: list[Path]) -> _Listing:
    listing: _Listing = {}
    for folder in folders:
        with contextlib.suppress(OSError):  # It has just been erased.
            for name in os.listdir(folder):
                listing.setdefault(name, []).append(folder)
    return listing


def _link(source: Path, target: Path, tensor: TensorInfo) -> bool:
    """A file is read before it is shared, since it may have been damaged after it was written."""
    try:
        if fault_in(source, tensor):
            return False
        os.link(source, target)
    except OSError:  # It has just been erased, or the file system has no hard links.
        return False
    return True


def _digest(file: Path) -> str:
    return patches.digest_of(np.asarray(np.memmap(file, np.uint8, "r")))
