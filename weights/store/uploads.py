"""Full weights on their way into the store, by the id of the request that brings them."""

import math
import shutil
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Piece
from weights.checkpoint import CheckpointWriter, Manifest
from weights.store.folder import Store

MAX_UPLOADS = 4  # Each takes the disk space of a model. Others wait for their turn.
IDLE_S = 60.0  # A sender that is silent for so long loses its turn to one that waits.
ABANDONED_S = 600.0


@dataclass
class _Upload:
    folder: Path
    draft: CheckpointWriter | None = None
    idle_since: float = math.inf  # It is infinite while the graph has the next move.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Uploads:
    """For any thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads: dict[str, _Upload] = {}
        self._admitting = threading.Lock()

    def open(self, id: str, manifest: Manifest, earlier: Iterable[Path]) -> CheckpointWriter | None:
        """None if it has to wait for its turn. A draft that is complete stays until `drop`."""
        with self._admitting:
            if id not in self._uploads and len(self._uploads) >= MAX_UPLOADS:
                self.tidy(IDLE_S)
                if len(self._uploads) >= MAX_UPLOADS:
                    return None
            upload = self._uploads.setdefault(id, _Upload(self._store.scratch_folder()))
            upload.idle_since = math.inf
        with upload.lock:
            if not upload.draft or upload.draft.manifest != manifest:
                shutil.rmtree(upload.folder, ignore_errors=True)
                upload.draft = CheckpointWriter(upload.folder, manifest, earlier)
            if upload.draft.missing:
                upload.idle_since = time.monotonic()
            return upload.draft

    def write(self, id: str, pieces: list[Piece], data: Buffer) -> None:
        """An unknown upload is passed over: its sender's next offer shows what is missing."""
        if upload := self._uploads.get(id):
            with upload.lock:
                if upload.draft:
                    upload.draft.write(pieces, data)
                    upload.idle_since = time.monotonic()

    def take(self, id: str) -> None:
        """From here on nothing is written to its folder, which is the caller's to remove."""
        if upload := self._uploads.pop(id, None):
            with upload.lock:
                upload.draft = None

    def drop(self, id: str) -> None:
        if upload := self._uploads.get(id):
            self.take(id)
            shutil.rmtree(upload.folder, ignore_errors=True)

    def tidy(self, idle_s: float = ABANDONED_S) -> None:
        for id, upload in self._uploads.copy().items():
            if time.monotonic() - upload.idle_since >= idle_s:
                self.drop(id)
