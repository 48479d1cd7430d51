"""The router's side of the sessions on disk, which the weights actor keeps."""

import asyncio
import contextlib

from deployments.router.sessions.history import History
from deployments.router.sessions.nodes import ENTRY_JSON
from rollgraph.errors import RollgraphError
from rollgraph.transport.base import retrying
from weights.api import SessionChange, StoredSession, WeightsApi
from weights.disk import uninterrupted


class Journal:
    """Owns the changes that are not on disk yet. Those that wait together go in one write."""

    def __init__(self, weights: WeightsApi) -> None:
        self._weights = weights
        self._unstored: list[SessionChange] = []
        self._stored = 0  # changes so far
        self._writing = asyncio.Lock()

    def add(self, change: SessionChange) -> None:
        self._unstored.append(change)

    @uninterrupted  # A write that was given up could arrive after a later one.
    async def flush(self) -> None:
        """Wait until the changes so far are on disk."""
        wanted = self._stored + len(self._unstored)
        async with self._writing:
            if self._stored < wanted:
                batch = list(self._unstored)
                await retrying(lambda: self._weights.store_sessions(batch))
                del self._unstored[: len(batch)]
                self._stored += len(batch)

    async def keep_flushing(self, every_s: float) -> None:
        """For the changes that no caller waits for, such as an expiry."""
        while True:
            await asyncio.sleep(every_s)
            with contextlib.suppress(RollgraphError):
                await self.flush()

    async def sessions(self) -> dict[str, StoredSession]:
        return await retrying(self._weights.sessions)

    async def read(self, name: str, stored: StoredSession) -> History | None:
        """None if the disk does not have the whole of it."""
        entries = await retrying(lambda: self._weights.session_entries(name))
        return await asyncio.to_thread(_replay, entries) if len(entries) == stored.entries else None


def _replay(entries: list[bytes]) -> History | None:
    history = History()
    try:
        for entry in entries:
            history.add(ENTRY_JSON.validate_json(entry))
    except ValueError:
        return None
    return history
