"""Reads a version's folder, patched or not."""

import os
import shutil
from collections.abc import Container, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, TypeAdapter

from rollgraph.protocol import patches
from rollgraph.protocol.folders import StoredTensor, read_file
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Changes, Patch, Piece, TensorInfo
from weights.checkpoint.manifest import (
    CHANGED,
    Manifest,
    earlier_file,
    fault_in,
    header,
    whole_file,
    workers,
)

PATCHED_FILE = "patched.json"
CHANGES_JSON = TypeAdapter(Changes)


class Patched(BaseModel):
    """What `PATCHED_FILE` has."""

    earlier: dict[str, str]  # by tensor, the digest of the form that the folder has
    steps: list[str]  # the names of the changes, oldest first


class Route(NamedTuple):
    """How a tensor is made: from `start`, by each patch in turn."""

    tensor: TensorInfo
    start: TensorInfo
    patches: list[tuple[str, Patch]]  # each with the name of its step


@dataclass(frozen=True)
class Stored:
    """What a folder has. It holds no path, so that a replica can copy the folder by it."""

    manifest: Manifest
    earlier: dict[str, str] = field(default_factory=dict)
    steps: dict[str, Changes] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Stored":
        manifest = Manifest.read(folder)
        if not (folder / PATCHED_FILE).exists():
            return cls(manifest)
        patched = Patched.model_validate_json((folder / PATCHED_FILE).read_bytes())
        steps = {
            step: CHANGES_JSON.validate_json((folder / list_file(step)).read_bytes())
            for step in patched.steps
        }
        return cls(manifest, patched.earlier, steps)

    def source(self, name: str) -> TensorInfo:
        """The form of a tensor that the folder has whole."""
        tensor = self.manifest.by_name[name]
        return replace(tensor, digest=self.earlier.get(name, tensor.digest))

    def file(self, name: str) -> str:
        return (earlier_file if name in self.earlier else whole_file)(self.source(name))

    def file_size(self, name: str) -> int:
        tensor = self.manifest.by_name[name]
        return len(header(tensor)) + tensor.size

    def route(self, name: str, at_hand: Container[TensorInfo] = ()) -> Route:
        """It starts from the latest form that is `at_hand`, or else from the folder's own."""
        start = tensor = self.manifest.by_name[name]
        source, found = self.source(name), list[tuple[str, Patch]]()
        for step, changes in reversed(self.steps.items()):
            if start == source or start in at_hand:
                break
            if (patch := changes.patches.get(name)) and patch.after == start.digest:
                found.insert(0, (step, patch))
                start = replace(tensor, digest=patch.before)
        if start != source and start not in at_hand:
            raise ValueError(f"the patches of {name} do not lead to it")
        return Route(tensor, start, found)

    def check_sizes(self, folder: Path) -> None:
        """Digests are checked as a replica fetches the tensors: a start-up would take too long."""
        for name in self.manifest.by_name:
            self.route(name)
            if (folder / self.file(name)).stat().st_size != self.file_size(name):
                raise ValueError(f"{self.file(name)}, which holds {name}, has the wrong size")
        for step, changes in self.steps.items():
            if (folder / changes_file(step)).stat().st_size != changes.size:
                raise ValueError(f"{changes_file(step)} has the wrong size")

    def gather(self, folder: Path, pieces: list[Piece]) -> Buffer:
        return np.concatenate([self._read(folder, *piece) for piece in pieces])

    def tensors(self, folder: Path) -> dict[str, StoredTensor]:
        return {
            one.name: StoredTensor(one.dtype, one.shape, partial(self._read, folder, one.name))
            for one in self.manifest.tensors
        }

    def _read(self, folder: Path, name: str, start: int, end: int) -> Buffer:
        route = self.route(name)
        offset = len(header(route.tensor))
        data = read_file(folder / self.file(name), offset + start, offset + end)
        for patch in _opened(route, folder):
            patches.apply(patch, route.tensor.size, data, start)
        return data


def changes_file(step: str) -> str:
    return f"changes-{step}.bin"


def list_file(step: str) -> str:
    return f"changes-{step}.json"


def unpack(folder: Path, out: Path, link: bool = True) -> None:
    """Make `out` a folder that transformers opens. With `link`, it may share files."""
    stored = Stored.read(folder)
    out.mkdir(parents=True)
    rebuild(stored, folder, {}, out, link)


def rebuild(
    stored: Stored, folder: Path, at_hand: Mapping[TensorInfo, Path], out: Path, link: bool = True
) -> None:
    """Put every tensor into `out`, whole. Raises `ValueError` unless each matches its digest.

    `folder` needs only those of the stored files that the routes from `at_hand` use.
    """

    def make(name: str) -> None:
        route = stored.route(name, at_hand)
        source = at_hand.get(route.start) or folder / stored.file(name)
        target = out / whole_file(route.tensor)
        if route.patches:
            fault = _patch(route, source, _opened(route, folder), target)
        else:
            _copy(source, target, link)
            fault = fault_in(target, route.tensor)
        if fault:
            raise ValueError(f"{name} {fault}")

    largest_first = sorted(stored.manifest.tensors, key=lambda tensor: -tensor.size)
    futures = [workers.submit(make, tensor.name) for tensor in largest_first]
    wait(futures)  # If one fails, the caller removes the folder, so none may still write to it.
    for future in futures:
        future.result()
    stored.manifest.write(out)


def _patch(route: Route, source: Path, steps: list[Buffer], target: Path) -> str | None:
    """Never in place: an engine may have mapped the source."""
    tensor = route.tensor
    digest = patches.hasher(tensor.digest)
    room = np.empty(min(patches.RUN_BYTES, tensor.size), np.uint8)
    with source.open("rb") as old, target.open("wb") as new:
        old.seek(new.write(header(tensor)))
        for start in range(0, tensor.size, len(room)):
            run = room[: old.readinto(room.data)]
            for patch in steps:
                patches.apply(patch, tensor.size, run, start)
            digest.update(run.data)
            new.write(run.data)
    return None if digest.hexdigest() == tensor.digest else CHANGED


def _opened(route: Route, folder: Path) -> list[Buffer]:
    return [
        np.asarray(np.memmap(folder / changes_file(step), np.uint8, "r", p.start, p.end - p.start))
        for step, p in route.patches
    ]


def _copy(source: Path, target: Path, link: bool) -> None:
    try:
        (os.link if link else shutil.copyfile)(source, target)
    except OSError:  # They are on two file systems, or on one without hard links.
        shutil.copyfile(source, target)
