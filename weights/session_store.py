"""The sessions on disk, from which a new router takes them over.

They outlive a router, but not the graph: a new run that used an old run's names would be given
episodes that it never sampled. So at a new start only the names stay, to say that they were lost.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from rollgraph.errors import Unavailable
from rollgraph.process.log import get_logger
from weights.api import SessionChange, StoredSession
from weights.model.info import SetupError

FORMAT = 1  # of the tables, and of the JSON in them
FILE = "sessions.sqlite"

_TABLES = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = TRUNCATE;
PRAGMA user_version = {FORMAT};
CREATE TABLE IF NOT EXISTS sessions (name TEXT PRIMARY KEY, session BLOB);
CREATE TABLE IF NOT EXISTS entries (name TEXT, number INT, entry BLOB, PRIMARY KEY (name, number));
"""
_SESSION_JSON = TypeAdapter(StoredSession)
_RESTARTED = StoredSession(lost="the graph restarted; close it to use its name again")

logger = get_logger()


class SessionStore:
    """Owns the database. Its methods wait for the disk, and any thread may call them."""

    def __init__(self, folder: Path, begins_run: bool, forget: bool) -> None:
        self._lock = threading.Lock()
        self._unwritten: dict[str, StoredSession | None] = {}  # losses and closings
        file = folder / FILE
        if begins_run and forget:
            file.unlink(missing_ok=True)
        try:
            self._database = database = sqlite3.connect(file, check_same_thread=False)
            [found] = database.execute("PRAGMA user_version").fetchone()
            if found not in (0, FORMAT):
                raise SetupError(f"{file} has format {found}; this rollgraph reads {FORMAT}")
            database.executescript(_TABLES)
            if begins_run:
                with database:
                    database.execute("DELETE FROM entries")
                    lost = _SESSION_JSON.dump_json(_RESTARTED)
                    database.execute("UPDATE sessions SET session = ?", [lost])
        except sqlite3.Error as error:
            raise SetupError(f"{file} cannot be used ({error}): move it away") from error

    def sessions(self) -> dict[str, StoredSession]:
        """The one that was written longest ago comes first."""
        rows = self._read("SELECT name, session FROM sessions ORDER BY rowid")
        found = {str(name): _SESSION_JSON.validate_json(session) for name, session in rows}
        return {name: one for name, one in (found | self._unwritten).items() if one}

    def entries(self, name: str) -> list[bytes]:
        rows = self._read("SELECT number, entry FROM entries WHERE name = ? ORDER BY number", name)
        return [entry for _, entry in rows]

    def write(self, changes: list[SessionChange]) -> None:
        """All or nothing. The same changes may come twice.

        Rollouts must go on when the disk is full. The router still has the turns, so their
        sessions are lost only if it dies too.
        """
        with self._lock:
            earlier = [SessionChange(*pair) for pair in self._unwritten.items()]
            try:
                with self._database:
                    self._apply([*earlier, *changes])
            except sqlite3.Error as error:
                logger.error("sessions could not be stored: %s", error)
                lost = StoredSession(lost=f"the router restarted, and the disk had failed: {error}")
                self._unwritten |= {one.name: one.session and lost for one in changes}
            else:
                self._unwritten = {}

    def _apply(self, changes: Iterable[SessionChange]) -> None:
        execute = self._database.execute
        for name, session, entry in changes:
            if session:
                data = _SESSION_JSON.dump_json(session)
                execute("REPLACE INTO sessions VALUES (?, ?)", [name, data])
            else:
                execute("DELETE FROM sessions WHERE name = ?", [name])
            if not session or session.lost:
                execute("DELETE FROM entries WHERE name = ?", [name])
            elif entry:
                execute("REPLACE INTO entries VALUES (?, ?, ?)", [name, session.entries, entry])

    def _read(self, query: str, *values: str) -> list[tuple[str | int, bytes]]:
        try:
            with self._lock, contextlib.closing(self._database.execute(query, values)) as rows:
                return rows.fetchall()
        except sqlite3.Error as error:
            raise Unavailable(f"the stored sessions cannot be read: {error}") from None
