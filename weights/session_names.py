"""The names of the sessions that have begun, kept on disk.

A session's turns live in the router's memory. After a restart, its name is what shows that later
turns are not the whole of it.
"""

import contextlib
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from rollgraph.process.log import get_logger

FILE = "sessions.jsonl"
MAX_LINES = 4096  # of the log, before it is written anew as one line

logger = get_logger()


class SessionNames:
    """Owns a log with one JSON object a line, which says for some names whether they are kept."""

    def __init__(self, folder: Path, forget: bool) -> None:
        self.names: frozenset[str] = frozenset()
        self._file = folder / FILE
        self._lock = threading.Lock()
        kept: dict[str, bool] = {}
        if self._file.exists() and not forget:
            for line in self._file.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # a crash may have cut a line
                    kept.update(json.loads(line))
        self._lines = MAX_LINES
        self.update(kept)

    def update(self, changes: Mapping[str, bool]) -> None:
        """Keep the names that map to True, and forget the others. It waits for the disk."""
        with self._lock:
            begun = {name for name, keep in changes.items() if keep}
            self.names = self.names.difference(changes) | begun
            try:
                self._store(changes)
            except OSError as error:  # rollouts must go on when the disk is full
                self._lines = MAX_LINES
                logger.error("the names of sessions could not be stored: %s", error)

    def _store(self, changes: Mapping[str, bool]) -> None:
        if self._lines < MAX_LINES:
            _append(self._file, changes)
            self._lines += 1
            return
        scratch = self._file.with_suffix(".scratch")
        scratch.unlink(missing_ok=True)
        _append(scratch, dict.fromkeys(self.names, True))
        scratch.replace(self._file)
        self._lines = 0


def _append(path: Path, changes: Mapping[str, bool]) -> None:
    with path.open("a") as file:
        print(json.dumps(changes), file=file, flush=True)
        os.fsync(file.fileno())
