"""Fetches full weights into a node-local folder, while the engine keeps the ones that it has."""

import asyncio
import shutil
from functools import partial
from pathlib import Path

from deployments.backends.scratch import scratch_folder
from rollgraph.errors import InvalidAdapter
from rollgraph.export.checkpoints import chunks
from rollgraph.transport.base import retrying
from weights.api import WeightsApi
from weights.checkpoint import CheckpointWriter, Manifest
from weights.disk import with_retries


class WeightFiles:
    """Owns a scratch folder for each set of base weights that this process has fetched."""

    def __init__(self, weights: WeightsApi) -> None:
        self.digests: dict[int, str] = {}
        self._weights = weights
        self._root: Path | None = None

    async def fetch(self, base: int) -> Path | None:
        """None for the configured checkpoint. Only tensors that the last folder lacks travel."""
        if not base:
            return None
        self._root = self._root or scratch_folder()
        folder = self._root / str(base)
        if base in self.digests:
            return folder
        earlier = [self._root / str(number) for number in self.digests]
        manifest = await retrying(lambda: self._weights.manifest(base))
        try:
            writer = await asyncio.to_thread(CheckpointWriter, folder, manifest, earlier)
            for pieces in chunks(writer.missing):
                part = Manifest([manifest.by_name[name] for name, _, _ in pieces], "")
                data = await retrying(partial(self._weights.chunk, base, part, pieces))
                await asyncio.to_thread(with_retries, writer.write, pieces, data)
            await asyncio.to_thread(with_retries, writer.finish)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, InvalidAdapter):
                await self._weights.note_damage(base, str(error))
            raise
        self.digests[base] = manifest.digest
        return folder

    def keep_only(self, base: int) -> None:
        for number in self.digests.keys() - {base}:
            del self.digests[number]
            shutil.rmtree(f"{self._root}/{number}", ignore_errors=True)

    def close(self) -> None:
        if self._root:
            shutil.rmtree(self._root, ignore_errors=True)
