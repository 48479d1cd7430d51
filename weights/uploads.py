"""Full weights on their way into the store, by the id of the request that brings them."""

import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from rollgraph._tensors import Buffer
from rollgraph._wire import Piece
from weights.checkpoint import Draft, Manifest
from weights.store import Store

MAX_UPLOADS = 4
ABANDONED_S = 600.0


class Uploads:
    """For any thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._drafts: dict[str, tuple[Draft, float]] = {}  # and when each was last touched
        self._lock = threading.Lock()

    def open(self, id: str, manifest: Manifest, earlier: Iterable[Path]) -> Draft:
        with self._lock:
            known = self._drafts.get(id)
            if known and known[0].manifest == manifest:
                return known[0]
            self._drop(
                [id, *sorted(self._drafts, key=lambda i: -self._drafts[i][1])[MAX_UPLOADS - 1 :]]
            )
            folder = self._store.scratch_folder()
            try:
                self._drafts[id] = Draft(folder, manifest, earlier), time.monotonic()
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return self._drafts[id][0]

    def write(self, id: str, pieces: list[Piece], data: Buffer) -> None:
        """An unknown upload is passed over: its sender's next offer shows what is missing."""
        with self._lock:
            if known := self._drafts.get(id):
                try:
                    known[0].write(pieces, data)
                except OSError:
                    self._drop([id])
                    raise
                self._drafts[id] = known[0], time.monotonic()

    def take(self, id: str) -> None:
        """From here on nothing is written to its folder, which is the caller's to remove."""
        with self._lock:
            self._drafts.pop(id, None)

    def tidy(self) -> None:
        if self._drafts:
            with self._lock:
                oldest = time.monotonic() - ABANDONED_S
                self._drop([id for id, (_, touched) in self._drafts.items() if touched < oldest])

    def _drop(self, ids: list[str]) -> None:
        for id in ids:
            if known := self._drafts.pop(id, None):
                shutil.rmtree(known[0].folder, ignore_errors=True)
