"""The open sessions, bounded in number, size and age, and the names of those that were lost."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from deployments.router.sessions.history import History
from deployments.settings import GraphSettings
from rollgraph.errors import Unauthorized, UnknownSession
from rollgraph.types import Trajectory
from weights.adapter import VersionKey

MAX_TURNS = 4096  # in one session: finding a prompt's parent looks at them all


@dataclass(eq=False)
class Session:
    """One open conversation."""

    name: str
    used_at: float
    admin_only: bool = False
    history: History = field(default_factory=History)
    versions: set[VersionKey] = field(default_factory=set)  # that it has leases on


class Sessions:
    """Owns the sessions. One that passes a bound is lost, and its name is kept with the reason."""

    def __init__(self, limits: GraphSettings, changed: Callable[[Session, bool], None]) -> None:
        """`changed` hears that a session has opened, or has gone."""
        self._limits = limits
        self._changed = changed
        self._open: OrderedDict[str, Session] = OrderedDict()  # least recently used first
        self._lost: OrderedDict[str, str] = OrderedDict()  # and why
        self._tokens = 0
        self._image_bytes = 0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def names(self) -> list[str]:
        return [*self._lost, *self._open]

    def history(self, name: str | None) -> History | None:
        """For any thread."""
        session = self._open.get(name) if name else None
        return session.history if session else None

    def check_access(self, name: str | None, restricted: bool) -> None:
        if restricted and (session := self._open.get(name or "")) and session.admin_only:
            message = f"session {name!r} was begun with the admin key or over Ray, and needs that"
            raise Unauthorized(message, "session")

    def use(self, name: str, now: float, admin_only: bool = False) -> Session:
        """A lost session's turns are still served. Only its trajectory is refused."""
        if name not in self._open:
            self._open[name] = Session(name, now, admin_only)
            self._changed(self._open[name], True)
        self._open.move_to_end(name)
        session = self._open[name]
        session.used_at = now
        self.trim(now)
        return session

    def record(self, session: Session, now: float, write: Callable[[History], None]) -> None:
        if self._open.get(session.name) is not session:  # it has gone meanwhile
            return
        self._tokens -= session.history.tokens
        self._image_bytes -= session.history.image_bytes
        write(session.history)
        self._tokens += session.history.tokens
        self._image_bytes += session.history.image_bytes
        if len(session.history.turns) > MAX_TURNS:
            self._lose(session.name, f"it had more than {MAX_TURNS} rollouts")
        else:
            self.use(session.name, now)

    def trajectories(self, name: str) -> list[Trajectory]:
        if name in self._lost:
            raise UnknownSession(f"session {name!r} was lost: {self._lost[name]}", "session")
        if name not in self._open:
            raise UnknownSession(f"session {name!r} never began, or was closed", "session")
        return self._open[name].history.trajectories()

    def close(self, name: str) -> None:
        self._lost.pop(name, None)
        self._drop(name)

    def note_lost(self, names: Iterable[str], why: str) -> None:
        self._lost.update(dict.fromkeys(names, why))
        while len(self._lost) > self._limits.max_sessions:
            if (name := self._lost.popitem(last=False)[0]) in self._open:
                self._drop(name)  # or its later turns would pass for all of it
            else:
                self._changed(Session(name, 0), False)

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
                oldest = next(one for one in self._open.values() if one.history.image_bytes)
                why = f"sessions held more than images.max_session_mb, {most:g}"
            else:
                return
            self._lose(oldest.name, why)

    def is_known(self, name: str) -> bool:
        return name in self._open or name in self._lost

    def _lose(self, name: str, why: str) -> None:
        self._lost[name] = why
        self._drop(name)
        self.note_lost((), why)

    def _drop(self, name: str) -> None:
        session = self._open.pop(name, None) or Session(name, 0)
        self._tokens -= session.history.tokens
        self._image_bytes -= session.history.image_bytes
        self._changed(session, False)
