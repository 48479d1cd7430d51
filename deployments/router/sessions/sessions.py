"""The open sessions, bounded in number, size and age, and the names of those that were lost."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from deployments.router.sessions.history import History
from deployments.router.sessions.nodes import ENTRY_JSON, Entry
from deployments.settings import GraphSettings
from rollgraph.errors import Unauthorized, UnknownSession
from rollgraph.types import Trajectory
from weights.adapter import VersionKey
from weights.api import SessionChange, StoredSession

MAX_TURNS = 4096  # in one session: finding a prompt's place looks at them all


@dataclass(eq=False)
class Session:
    """One open conversation."""

    name: str
    used_at: float
    stored: StoredSession
    history: History | None = field(default_factory=History)  # None while it is only on disk


class Sessions:
    """Owns the sessions. One that passes a bound is lost, and its name is kept with the reason."""

    def __init__(
        self,
        limits: GraphSettings,
        store: Callable[[SessionChange], None],
        dropped: Callable[[Session], None],
    ) -> None:
        """`store` is given each change that the next router must know of."""
        self._limits = limits
        self._store = store
        self._dropped = dropped
        self._open: OrderedDict[str, Session] = OrderedDict()  # least recently used first
        self._lost: OrderedDict[str, str] = OrderedDict()  # and why
        self._tokens = 0
        self._image_bytes = 0

    def __len__(self) -> int:
        return len(self._open)

    def get(self, name: str | None) -> Session | None:
        """For any thread."""
        return self._open.get(name) if name else None

    def history(self, name: str | None) -> History | None:
        """For any thread."""
        return session.history if (session := self.get(name)) else None

    def restore(self, stored: dict[str, StoredSession], now: float) -> list[Session]:
        """Take over the last router's sessions. Their turns are read when they are needed."""
        for name, one in stored.items():
            if one.lost:
                self._lost[name] = one.lost
            else:
                self._open[name] = Session(name, now, one, history=None)
                self._tokens += one.tokens
                self._image_bytes += one.image_bytes
        return list(self._open.values())

    def check_access(self, name: str | None, restricted: bool) -> None:
        if restricted and (session := self.get(name)) and session.stored.admin_only:
            message = f"session {name!r} was begun with the admin key or over Ray, and needs that"
            raise Unauthorized(message, "session")

    def use(self, name: str, now: float, admin_only: bool, history: History) -> Session:
        """A new session starts with `history`. A lost one's turns are still served."""
        if not (session := self._open.get(name)):
            session = self._open[name] = Session(name, now, StoredSession(admin_only), history)
            self._save(session)
        self._touch(session, now)
        return session

    def hold(self, session: Session, versions: Iterable[VersionKey]) -> None:
        session.stored = replace(session.stored, versions=session.stored.versions.union(versions))
        self._save(session)

    def record(self, session: Session, now: float, entry: Entry) -> None:
        history, before = session.history, session.stored
        if self._open.get(session.name) is not session or not history:  # It has gone meanwhile.
            return
        history.add(entry)
        session.stored = replace(
            before,
            entries=before.entries + 1,
            tokens=history.tokens,
            image_bytes=history.image_bytes,
        )
        self._tokens += history.tokens - before.tokens
        self._image_bytes += history.image_bytes - before.image_bytes
        if len(history.nodes) > MAX_TURNS:
            self.lose(session.name, f"it had more than {MAX_TURNS} rollouts")
        else:
            self._touch(session, now)
            self._save(session, entry)  # unless that has lost it

    def trajectories(self, name: str) -> list[Trajectory]:
        if name in self._lost:
            raise UnknownSession(f"session {name!r} was lost: {self._lost[name]}", "session")
        if not (history := self.history(name)):
            raise UnknownSession(f"session {name!r} never began, or was closed", "session")
        return history.trajectories()

    def close(self, name: str) -> None:
        if self._lost.pop(name, None) or name in self._open:
            self._drop(name)
            self._store(SessionChange(name, None))

    def lose(self, name: str, why: str) -> None:
        self._lost[name] = why
        self._drop(name)
        self._store(SessionChange(name, StoredSession(lost=why)))
        while len(self._lost) > self._limits.max_sessions:
            self.close(next(iter(self._lost)))  # or its later turns would pass for all of it

    def trim(self, now: float) -> None:
        limits = self._limits
        while oldest := next(iter(self._open.values()), None):
            if now - oldest.used_at > limits.session_ttl_s:
                why = f"it expired, unused for session_ttl_s, {limits.session_ttl_s:g} s"
            elif len(self._open) > limits.max_sessions:
                why = f"it was the oldest of more than max_sessions, {limits.max_sessions}"
            elif self._tokens > limits.max_session_tokens:
                why = f"sessions held more than max_session_tokens, {limits.max_session_tokens}"
            elif self._image_bytes > (most := limits.images.max_session_mb) * 2**20:
                oldest = next(one for one in self._open.values() if one.stored.image_bytes)
                why = f"sessions held more than images.max_session_mb, {most:g}"
            else:
                return
            self.lose(oldest.name, why)

    def _touch(self, session: Session, now: float) -> None:
        self._open.move_to_end(session.name)
        session.used_at = now
        self.trim(now)

    def _save(self, session: Session, entry: Entry | None = None) -> None:
        if self._open.get(session.name) is session and session.name not in self._lost:
            data = ENTRY_JSON.dump_json(entry) if entry else None
            self._store(SessionChange(session.name, session.stored, data))

    def _drop(self, name: str) -> None:
        if session := self._open.pop(name, None):
            self._tokens -= session.stored.tokens
            self._image_bytes -= session.stored.image_bytes
            self._dropped(session)
