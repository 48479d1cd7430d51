"""Ties requests to sessions: a request that names a session becomes a turn of it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable

from deployments.router.leases import Leases
from deployments.router.request import GenerateSpec, Request
from deployments.router.sessions.history import Histories, History
from deployments.router.sessions.journal import Journal
from deployments.router.sessions.sessions import Session, Sessions
from deployments.settings import GraphSettings
from deployments.vocabulary import Vocabulary
from rollgraph.protocol import wire
from rollgraph.types import Trajectory
from weights.adapter import VersionKey
from weights.api import WeightsApi


class TurnRecorder:
    """Owns the sessions, the turns that are under way, and the leases that sessions hold."""

    def __init__(self, limits: GraphSettings, leases: Leases, weights: WeightsApi) -> None:
        self.journal = Journal(weights)
        self.sessions = Sessions(limits, self.journal.add, leases.release)
        self._leases = leases
        self._under_way: dict[Request, Session] = {}

    async def restore(self) -> None:
        """Take over the last router's sessions, and lease their versions before its leases end."""
        holders: dict[frozenset[VersionKey], list[Session]] = defaultdict(list)
        for session in self.sessions.restore(await self.journal.sessions(), time.monotonic()):
            if session.stored.versions:
                holders[session.stored.versions].append(session)
        for versions, sessions in holders.items():
            async with self._leases.lease(versions) as lease:
                for session in sessions:
                    self._leases.hold(session, lease)

    async def histories(self, names: Iterable[str | None], restricted: bool) -> Histories:
        """Those of the named sessions, if the caller may see them. A new session's is empty."""
        distinct = {name for name in names if name}
        for name in distinct:
            self.sessions.check_access(name, restricted)
        if unread := [one for one in map(self.sessions.get, distinct) if one and not one.history]:
            await asyncio.gather(*map(self._read, unread))
        return {name: self.sessions.history(name) or History() for name in distinct}

    async def trajectories(self, request: wire.SessionRequest) -> list[Trajectory]:
        await self.histories([request.name], request.restricted)
        return self.sessions.trajectories(request.name)

    async def close(self, request: wire.SessionRequest) -> None:
        self.sessions.check_access(request.name, request.restricted)
        self.sessions.close(request.name)
        await self.journal.flush()

    def begin(self, requests: list[Request], restricted: bool) -> None:
        """A session keeps a version that its turns name, so that its later turns can name it."""
        for request in requests:
            spec = request.spec
            if not (isinstance(spec, GenerateSpec) and spec.turn and spec.options.session):
                continue
            name, place = spec.options.session, spec.turn.place
            history = self.sessions.history(name)
            if place.history.nodes and history is not place.history:  # It has gone meanwhile.
                continue
            session = self.sessions.use(name, time.monotonic(), not restricted, place.history)
            self._under_way[request] = session
            if spec.options.version and request.version not in session.stored.versions:
                self.sessions.hold(session, [request.version])
                self._leases.share(request, session)

    def end(self, request: Request, delivered: bool, vocabulary: Vocabulary) -> None:
        spec, session = request.spec, self._under_way.pop(request, None)
        if not (session and delivered and isinstance(spec, GenerateSpec) and spec.turn):
            return
        rollouts = [sample.rollout for sample in request.samples]
        if entry := spec.turn.entry(rollouts, spec.image_layout, vocabulary):
            self.sessions.record(session, time.monotonic(), entry)

    async def wait_until_stored(self, update: wire.Update) -> None:
        """Without this, a crash could leave no trace of a turn that the caller goes on from."""
        if any(group.options["session"] for group in update.groups):
            await self.journal.flush()

    async def _read(self, session: Session) -> None:
        history = await self.journal.read(session.name, session.stored)
        if session.history or self.sessions.get(session.name) is not session:
            return  # Another call has read it, or closed it.
        if history:
            session.history = history
        else:
            self.sessions.lose(session.name, "the router restarted, and the disk lacks some turns")
