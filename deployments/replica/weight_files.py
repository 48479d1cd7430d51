"""Fetches full weights into a node-local folder, while the engine keeps the ones that it has."""

import asyncio
import shutil
import uuid
from functools import partial
from pathlib import Path

from ray.exceptions import ObjectLostError

from deployments.backends.scratch import scratch_folder
from rollgraph.errors import InvalidAdapter
from rollgraph.export.checkpoints import chunks
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Disconnected, Piece, TensorInfo
from rollgraph.transport.base import retrying
from weights.adapter import CONFIGURED, Base, VersionKey
from weights.api import WeightsApi
from weights.checkpoint.manifest import Manifest, whole_file
from weights.checkpoint.stored import Stored, changes_file, rebuild
from weights.disk import with_retries

KEPT = 2  # so that a run's latest weights and its reference can take turns


class WeightFiles:
    """Owns a scratch folder for each of the last sets of base weights that it has fetched."""

    def __init__(self, weights: WeightsApi) -> None:
        self._weights = weights
        self._root: Path | None = None
        self._folders: dict[Base, tuple[Path, Manifest]] = {}  # least recently used first
        self._lock = asyncio.Lock()

    @property
    def bases(self) -> list[Base]:
        return list(self._folders)

    async def fetch(self, base: Base) -> Path | None:
        """None for the configured checkpoint. Only what the kept folders lack travels."""
        if base == CONFIGURED:
            return None
        async with self._lock:
            kept = self._folders.pop(base, None)
            self._folders[base] = kept or await self._build(base)
            return self._folders[base][0]

    async def trim(self) -> None:
        """Call it once the engine has loaded what it fetched."""
        async with self._lock:
            for base in self.bases[:-KEPT]:
                folder, _ = self._folders.pop(base)
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        if self._root:
            shutil.rmtree(self._root, ignore_errors=True)

    async def _build(self, base: Base) -> tuple[Path, Manifest]:
        key, stored = await retrying(lambda: self._weights.checkpoint(base))
        at_hand = {
            tensor: folder / whole_file(tensor)
            for folder, manifest in self._folders.values()
            for tensor in manifest.tensors
        }
        # If the result is wrong, the damage may be in this node's own files.
        for sources in (at_hand, {}) if at_hand else ({},):
            try:
                return await self._build_from(key, stored, sources), stored.manifest
            except (ValueError, FileNotFoundError) as error:
                fault = error
        if isinstance(fault, OSError):
            raise fault
        await self._weights.note_damage(key, str(fault))
        raise InvalidAdapter(str(fault))

    async def _build_from(
        self, key: VersionKey, stored: Stored, at_hand: dict[TensorInfo, Path]
    ) -> Path:
        self._root = self._root or scratch_folder()
        fetched, folder = (self._root / uuid.uuid4().hex for _ in range(2))
        try:
            fetched.mkdir(parents=True)
            folder.mkdir()
            await self._download(key, _lacking(stored, at_hand), fetched)
            await asyncio.to_thread(rebuild, stored, fetched, at_hand, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            shutil.rmtree(fetched, ignore_errors=True)
        return folder

    async def _download(self, key: VersionKey, sizes: dict[str, int], folder: Path) -> None:
        """The next chunk is asked for while one is written."""
        arrived: tuple[list[Piece], Buffer] | None = None
        for pieces in chunks(sizes):
            asking = asyncio.create_task(retrying(partial(self._chunk, key, pieces)))
            try:
                if arrived:
                    await asyncio.to_thread(with_retries, _write, folder, arrived)
                arrived = pieces, await asking
            finally:
                asking.cancel()
        if arrived:
            await asyncio.to_thread(with_retries, _write, folder, arrived)

    async def _chunk(self, key: VersionKey, pieces: list[Piece]) -> Buffer:
        [reference] = await self._weights.chunk(key, pieces)
        try:
            return await reference
        except ObjectLostError as error:  # The actor has died, or will soon forget the object.
            raise Disconnected(f"a chunk of {key} was lost") from error


def _lacking(stored: Stored, at_hand: dict[TensorInfo, Path]) -> dict[str, int]:
    """The stored files to fetch, with their sizes."""
    sizes = {}
    for name in stored.manifest.by_name:
        route = stored.route(name, at_hand)
        if route.start not in at_hand:
            sizes[stored.file(name)] = stored.file_size(name)
        sizes |= {changes_file(step): stored.steps[step].size for step, _ in route.patches}
    return sizes


def _write(folder: Path, chunk: tuple[list[Piece], Buffer]) -> None:
    pieces, data = chunk
    at = 0
    for name, start, end in pieces:
        with (folder / name).open("r+b" if start else "wb") as file:
            file.seek(start)
            file.write(data[at : at + end - start].data)
        at += end - start
