"""The history on disk: rows on shelves, from which the oldest fall."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from weights.history.api import Row, StoredHistory, Written

FORMAT = 1  # of the table, and of the JSON in it
FILE = "history.sqlite"

_TABLES = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA user_version = {FORMAT};
CREATE TABLE rows (shelf TEXT, key TEXT, changed_at REAL, data BLOB, PRIMARY KEY (shelf, key));
CREATE INDEX by_shelf ON rows (shelf);
COMMIT;
"""
# A row that is replaced gets the highest rowid, so rowids are in the order of change.
_TRIM = """
DELETE FROM rows WHERE shelf = :shelf AND rowid <= (
    SELECT rowid FROM rows WHERE shelf = :shelf ORDER BY rowid DESC LIMIT 1 OFFSET :limit
)
"""
_READ = """
SELECT CAST(shelf AS BLOB), CAST(key AS BLOB), CAST(changed_at AS REAL), CAST(data AS BLOB)
FROM rows ORDER BY rowid
"""
# SQLITE_ERROR is a missing table or column. Other errors, such as a full disk, may pass.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class _Fault(Exception):
    """The file cannot be used at present."""


class HistoryDatabase:
    """Owns the file. Its methods wait for the disk, and return its faults as words."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / FILE
        self._lock = threading.Lock()

    def read(self) -> StoredHistory:
        try:
            with self._opened() as (database, _):
                found = database.execute(_READ).fetchall()
        except _Fault as fault:
            return StoredHistory(fault=str(fault))
        whole = (row for row in found if None not in row)
        return StoredHistory([Row(_text(a), _text(b), at, data) for a, b, at, data in whole])

    def write(self, rows: list[Row], limits: dict[str, int]) -> Written:
        """All or nothing."""
        bounds = [{"shelf": shelf, "limit": limit} for shelf, limit in limits.items()]
        is_new = False
        try:
            with self._opened() as (database, is_new), database:
                database.executemany("REPLACE INTO rows VALUES (?, ?, ?, ?)", rows)
                database.executemany(_TRIM, bounds)
        except _Fault as fault:
            return Written(str(fault), is_new)
        return Written(None, is_new)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[sqlite3.Connection, bool]]:
        """A connection, and whether the file is new."""
        with self._lock:
            try:
                with contextlib.closing(sqlite3.connect(self._file)) as database:
                    [found] = database.execute("PRAGMA user_version").fetchone()
                    if found not in (0, FORMAT):
                        raise _Fault(f"{FILE} has format {found}; this rollgraph reads {FORMAT}")
                    if not found:
                        database.executescript(_TABLES)
                    yield database, not found
            except (sqlite3.Error, UnicodeDecodeError) as error:
                # A damaged schema gives a message that is not text, and so has no code.
                if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                    raise _Fault(self._set_aside()) from None
                raise _Fault(f"{FILE} cannot be used: {error}") from None

    def _set_aside(self) -> str:
        try:
            aside = self._file.replace(self._file.with_suffix(".damaged"))
        except OSError as error:
            return f"{FILE} is damaged, and cannot be moved: {error.strerror}"
        return f"{FILE} was damaged, and was moved to {aside.name}"


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
