"""Follows mlxsmith's weight pointer: a file that names the adapter to serve."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rollgraph.errors import InvalidAdapter, RollgraphError, Unavailable
from rollgraph.export.adapters import FILES
from rollgraph.process.log import get_logger
from rollgraph.protocol.options import DEFAULT_POLICY, invalid
from rollgraph.protocol.wire import NewVersionRequest

POINTER_FILE = "inference.json"

Publish = Callable[[NewVersionRequest, Path | None], Awaitable[object]]
"""Makes a version of an adapter folder, or of the base model."""

logger = get_logger()


class _Content(BaseModel):
    base_model: str
    adapter_path: str | None = None
    version: int = 0


class Pointer:
    def __init__(self, folder: Path, base: Path, run: str, publish: Publish) -> None:
        """Relative adapter paths start at `base`."""
        self.error: str | None = None  # why the trainer's weights are not the latest
        self._file, self._base, self._publish = folder / POINTER_FILE, base, publish
        self._run = run
        self._applied: _Content | None = None
        self._seen: dict[Path, object] = {self._file: None}  # as it was when last read
        self._lock = asyncio.Lock()

    async def follow(self) -> None:
        """Publish what the file names, if that is new. A failure sets `error`."""
        async with self._lock:
            if all(_stamp(path) == stamp for path, stamp in self._seen.items()):
                return
            seen, error = {self._file: _stamp(self._file)}, None
            try:
                if seen[self._file]:
                    await self._apply(seen)
            except (OSError, ValueError, RollgraphError) as cause:
                why = invalid(cause) if isinstance(cause, ValidationError) else cause
                error = f"{self._file} was not applied: {why}"
                if isinstance(cause, Unavailable):  # the fault is ours, so try again
                    seen[self._file] = object()
            if error and error != self.error:
                logger.error("%s", error)
            self._seen, self.error = seen, error

    async def _apply(self, seen: dict[Path, object]) -> None:
        text = self._file.read_bytes()
        new, old = _Content.model_validate_json(text), self._applied
        if old and new.version <= old.version:
            if (new.version, new.adapter_path) != (old.version, old.adapter_path):
                raise InvalidAdapter(f"its version, {new.version}, is not above {old.version}")
            return
        folder = self._base / new.adapter_path if new.adapter_path else None
        if folder:  # a half-written checkpoint is tried again once its files change
            seen |= {folder / name: _stamp(folder / name) for name in FILES}
        # The same file gives the same id, so a restart of the actor does not publish it twice.
        id = f"pointer-{self._run}-{hashlib.sha256(text).hexdigest()}"
        metadata = {"source": new.adapter_path, "pointer_version": new.version}
        await self._publish(NewVersionRequest(None, DEFAULT_POLICY, id, metadata, None), folder)
        self._applied = new
        for path in seen.keys() - {self._file}:
            del seen[path]


def _stamp(path: Path) -> object:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns
