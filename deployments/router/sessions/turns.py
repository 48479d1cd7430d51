"""Ties requests to sessions: a request that names a session becomes a turn of it."""

import time
from functools import partial

from deployments.router.leases import Leases
from deployments.router.request import GenerateSpec, Request
from deployments.router.sessions.history import History
from deployments.router.sessions.sessions import Session, Sessions
from deployments.settings import GraphSettings
from deployments.vocabulary import Vocabulary
from rollgraph.protocol import wire


class TurnRecorder:
    """Owns the sessions, the turns that are under way, and the leases that sessions hold."""

    def __init__(self, limits: GraphSettings, leases: Leases) -> None:
        self.sessions = Sessions(limits, self._session_changed)
        self._leases = leases
        self._under_way: dict[Request, Session] = {}

    def check_access(self, message: wire.GenerateRequest) -> None:
        for prompt in message.prompts:
            self.sessions.check_access(prompt.options.session, message.restricted)

    def begin(self, requests: list[Request], restricted: bool) -> None:
        """A session keeps a version that its turns name, so that its later turns can name it."""
        for request in requests:
            spec = request.spec
            if not (isinstance(spec, GenerateSpec) and spec.options.session):
                continue
            session = self.sessions.use(spec.options.session, time.monotonic(), not restricted)
            self._under_way[request] = session
            if spec.options.version and request.version not in session.versions:
                session.versions.add(request.version)
                self._leases.share(request, session)

    def end(self, request: Request, delivered: bool, vocabulary: Vocabulary) -> None:
        spec, session = request.spec, self._under_way.pop(request, None)
        if not (session and delivered and isinstance(spec, GenerateSpec)):
            return
        write = partial(
            History.record,
            prompt=spec.prompt,
            text=spec.text,
            rollouts=[sample.rollout for sample in request.samples],
            line=(request.version.policy, spec.sampling.logprobs_mode),
            images=spec.options.images or [],
            vocabulary=vocabulary,
            continued=spec.continued,
            image_layout=spec.image_layout,
        )
        self.sessions.record(session, time.monotonic(), write)

    async def wait_until_stored(self, update: wire.Update) -> None:
        """Without this, a crash could leave no trace of a turn that the caller goes on from."""
        if any(group.options["session"] for group in update.groups):
            await self._leases.store_sessions()

    def _session_changed(self, session: Session, is_open: bool) -> None:
        if not is_open:
            self._leases.release(session)
        self._leases.note_session(session.name, self.sessions.is_known(session.name))
