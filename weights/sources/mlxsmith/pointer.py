"""Follows mlxsmith's weight pointer: a file that names the adapter to serve."""

import asyncio
import hashlib
import os
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rollgraph.errors import InvalidAdapter, RollgraphError, Unavailable
from rollgraph.export import adapter_folders, adapters
from rollgraph.process.log import get_logger
from rollgraph.protocol.options import DEFAULT_POLICY, invalid
from rollgraph.protocol.wire import PublishRequest
from weights.disk import as_unavailable
from weights.publishing.publisher import Publisher

POINTER_FILE = "inference.json"

logger = get_logger()


class _Content(BaseModel):
    base_model: str
    adapter_path: str | None = None
    version: int = 0


class Pointer:
    """A `WeightSource`. It owns what was last read of the pointer, and of the folder it names."""

    def __init__(self, folder: Path, publisher: Publisher) -> None:
        self.failure: str | None = None
        self._file = folder / POINTER_FILE
        self._publisher = publisher
        self._applied: _Content | None = None
        self._seen: dict[Path, object] = {self._file: None}  # as it was when last read
        self._lock = asyncio.Lock()

    async def catch_up(self) -> None:
        """Publish what the file names, if that is new."""
        async with self._lock:
            if all(_stamp(path) == stamp for path, stamp in self._seen.items()):
                return
            seen = {self._file: _stamp(self._file)}
            failure = None
            try:
                if seen[self._file]:
                    await self._apply(seen)
            except (OSError, ValueError, RollgraphError) as cause:
                why = invalid(cause) if isinstance(cause, ValidationError) else cause
                failure = f"{self._file} was not applied: {why}"
                if isinstance(cause, Unavailable):  # The fault is ours, so try again.
                    seen[self._file] = object()
            if failure and failure != self.failure:
                logger.error("%s", failure)
            self._seen = seen
            self.failure = failure

    def forget_failure(self) -> None:
        self.failure = None

    async def _apply(self, seen: dict[Path, object]) -> None:
        text = self._file.read_bytes()
        new = _Content.model_validate_json(text)
        old = self._applied
        if old and new.version <= old.version:
            if (new.version, new.adapter_path) != (old.version, old.adapter_path):
                raise InvalidAdapter(f"its version, {new.version}, is not above {old.version}")
            return
        settings = self._publisher.settings
        folder = settings.working_dir / new.adapter_path if new.adapter_path else None
        if folder:  # A half-written checkpoint is tried again once its files change.
            seen |= {folder / name: _stamp(folder / name) for name in adapter_folders.FILES}
        # The same file gives the same id, so a restart of the actor does not publish it twice.
        id = f"pointer-{settings.run}-{hashlib.sha256(text).hexdigest()}"
        metadata = {"source": new.adapter_path, "pointer_version": new.version}
        request = PublishRequest(None, DEFAULT_POLICY, id, metadata, None, {})
        if not self._publisher.check_request(request):
            empty = self._publisher.lora.no_adapter
            read = partial(adapters.export, folder) if folder else empty
            with as_unavailable("nothing was stored"):
                request.config, request.tensors = await asyncio.to_thread(read)
            await self._publisher.publish(request)
        self._applied = new
        for path in seen.keys() - {self._file}:
            del seen[path]


def _stamp(path: Path) -> object:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns
