"""Full weights on their way into the store, by the id of the request that brings them."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Changes, Piece
from weights.checkpoint.manifest import Manifest
from weights.checkpoint.writer import CheckpointWriter
from weights.store.versions import VersionStore

MAX_UPLOADS = 4  # Each takes the disk space of a model. Others wait for their turn.
IDLE_S = 60.0  # A sender that is silent for so long loses its turn to one that waits.

Start = Callable[[Path, Manifest], CheckpointWriter]


@dataclass
class _Upload:
    folder: Path
    writer: CheckpointWriter | None = None
    idle_since: float = math.inf  # It is infinite while the graph has the next move.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Uploads:
    """Owns the uploads under way, and their folders. Any thread may call it."""

    def __init__(self, store: VersionStore) -> None:
        self._store = store
        self._uploads: dict[str, _Upload] = {}
        self._admitting = threading.Lock()

    def __len__(self) -> int:
        return len(self._uploads)

    def open(
        self, id: str, manifest: Manifest, changes: Changes | None, start: Start
    ) -> CheckpointWriter | None:
        """None if it has to wait for its turn. An upload that is complete stays until `drop`."""
        with self._admitting:
            if id not in self._uploads and len(self._uploads) >= MAX_UPLOADS:
                self.drop_idle(IDLE_S)
                if len(self._uploads) >= MAX_UPLOADS:
                    return None
            upload = self._uploads.setdefault(id, _Upload(self._store.scratch_path()))
            upload.idle_since = math.inf
        with upload.lock:
            if not upload.writer or upload.writer.manifest != manifest:
                shutil.rmtree(upload.folder, ignore_errors=True)
                upload.writer = start(upload.folder, manifest)
            if changes:
                upload.writer.take_changes(changes)
            if upload.writer.missing or upload.writer.patchable:
                upload.idle_since = time.monotonic()
            return upload.writer

    def write(self, id: str, pieces: list[Piece], data: Buffer) -> None:
        """An unknown upload is passed over: its sender's next offer shows what is missing."""
        if upload := self._uploads.get(id):
            with upload.lock:
                if upload.writer:
                    upload.writer.write(pieces, data)
                    upload.idle_since = time.monotonic()

    def take(self, id: str) -> None:
        """From here on nothing is written to its folder, which is the caller's to remove."""
        if upload := self._uploads.pop(id, None):
            with upload.lock:
                upload.writer = None

    def drop(self, id: str) -> None:
        if upload := self._uploads.get(id):
            self.take(id)
            shutil.rmtree(upload.folder, ignore_errors=True)

    def drop_idle(self, idle_s: float) -> None:
        for id, upload in self._uploads.copy().items():
            if time.monotonic() - upload.idle_since >= idle_s:
                self.drop(id)
