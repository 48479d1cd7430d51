"""The weights actor: the methods by which versions are published, leased and fetched."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rollgraph.errors import RollgraphError, Unavailable
from rollgraph.process import imports
from rollgraph.protocol import wire
from rollgraph.protocol.history import RolloutsPage, RolloutsRequest
from rollgraph.protocol.status import VersionsStatus
from rollgraph.protocol.tensors import Buffer
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Streaming
from rollgraph.types import Verification, Version
from weights import verify
from weights.adapter import Base, Sealed, VersionKey
from weights.api import (
    Catalog,
    CurrentVersion,
    RouterState,
    SessionChange,
    StoredFacts,
    StoredSession,
    Wanted,
)
from weights.checkpoint.stored import Stored
from weights.config import Settings
from weights.history.api import Batch, Row, StoredHistory, Written
from weights.history.database import HistoryDatabase
from weights.history.files import RolloutFiles
from weights.model.info import ModelInfo, SetupError
from weights.publishing.configured import ConfiguredAdapters
from weights.publishing.full_weights import FullWeightsPublisher
from weights.publishing.publisher import Publisher
from weights.publishing.rollback import roll_back
from weights.session_store import SessionStore
from weights.sources.followed import FollowedSources
from weights.store.chunks import Chunks
from weights.store.versions import VersionStore


class WeightsActor(Streaming):
    """Builds the store and the parts around it, and passes each call on to one of them."""

    async def __init__(self, runtime: Runtime, settings: Settings) -> None:  # type: ignore[misc]
        super().__init__()
        self._runtime = runtime
        self._chunks = Chunks(runtime)
        self._pauses: dict[str | None, Any] = {}  # the router's, kept for the next router
        self._failure: str | None = None
        try:
            await self._open(settings)
        except SetupError as error:  # The actor stays up, so that callers are told the cause.
            self._failure = str(error)

    async def _open(self, settings: Settings) -> None:
        with imports.for_good():  # It loads torch, which the other deployments do not need.
            from weights.model.describe import describe

        located = settings.model, settings.source, settings.revision
        model = describe(*located, settings.max_model_len, settings.trust_remote_code)
        self._model = model = replace(model, image_options=settings.images.processor_options)
        self._store = store = VersionStore(self._runtime, settings, model.fingerprint)
        self._publisher = Publisher(settings, model, store)
        self._full_weights = FullWeightsPublisher(self._publisher)
        self._configured = ConfiguredAdapters(self._publisher)
        self._sources = FollowedSources(self._publisher)
        await self._configured.publish_first()
        self._sessions = SessionStore(store.root, store.begins_run, settings.resume is False)
        self._history = HistoryDatabase(store.root)
        self._rollouts = RolloutFiles(store.root)
        store.record_run()

    async def invoke(self, method: str, *args: Any) -> Any:
        """Every call is refused if the actor failed to open, or if it names another model."""
        try:
            if self._failure:
                raise Unavailable(self._failure)
            if args and isinstance(args[0], wire.PolicyRequest):
                self._model.check_name(args[0].model)
        except RollgraphError as error:
            return error
        return await super().invoke(method, *args)

    # For clients.

    async def publish(self, request: wire.PublishRequest) -> int:
        number = await self._publisher.publish(request)
        self._sources.forget_failures(request.policy)
        return number

    async def offer(self, request: wire.OfferRequest) -> wire.OfferReply:
        reply = await self._full_weights.offer(request)
        if reply.version is not None:
            self._sources.forget_failures(request.policy)
        return reply

    async def upload(self, request: wire.UploadRequest) -> None:
        await self._full_weights.upload(request)

    async def rollback(self, request: wire.RollbackRequest) -> int:
        number = await roll_back(request, self._publisher, self._full_weights)
        self._sources.forget_failures(request.policy)
        return number

    async def pin(self, request: wire.PinRequest) -> None:
        await self._store.pin(request.policy, request.version, request.pinned)

    async def delete_policy(self, request: wire.PolicyRequest) -> None:
        await self._store.delete_policy(request.policy)
        self._sources.forget_failures(request.policy)

    async def versions(self, request: wire.PolicyRequest) -> list[Version]:
        self._store.check_policy(request.policy)
        return [record.as_version() for record in self._store.versions(request.policy)]

    async def latest(self, request: wire.PolicyRequest) -> int:
        await self._sources.catch_up()
        want = Wanted(request.policy, None, request.run)
        if refusal := self._sources.refusal(want):
            raise refusal
        return self._store.find(*want).number

    # For the router.

    async def describe(self) -> tuple[ModelInfo, dict[str | None, Any]]:
        """The model, and the pauses that the last router had."""
        return self._model, self._pauses

    async def sessions(self) -> dict[str, StoredSession]:
        """Those that earlier routers knew."""
        return await asyncio.to_thread(self._sessions.sessions)

    async def session_entries(self, name: str) -> list[bytes]:
        return await asyncio.to_thread(self._sessions.entries, name)

    async def store_sessions(self, changes: list[SessionChange]) -> None:
        await asyncio.to_thread(self._sessions.write, changes)

    def watch(self) -> AsyncGenerator[Catalog, None]:
        return self._store.watch()

    async def lease(
        self, lease_id: str, wanted: Sequence[VersionKey | Wanted]
    ) -> tuple[list[VersionKey | RollgraphError], dict[VersionKey, Base]]:
        """Find the versions and lease them, in one step. Also returns the base of each."""
        await self._sources.catch_up()
        answers: list[VersionKey | RollgraphError]
        answers = [self._sources.refusal(want) or self._store.resolve(want) for want in wanted]
        found = [answer for answer in answers if isinstance(answer, VersionKey)]
        return answers, self._store.lease(lease_id, found)

    async def sync(self, state: RouterState) -> None:
        self._pauses = state.pauses
        self._publisher.router_refusals = state.refusals
        await self._store.sync_leases(state.leases, state.released)
        await self._full_weights.drop_abandoned()
        self._chunks.expire()

    async def adopt(self, policies: set[str]) -> dict[str, RollgraphError]:
        return {name: error for name in policies if (error := await self._configured.adopt(name))}

    async def stored_facts(self, key: VersionKey, dtypes: set[str | None]) -> StoredFacts:
        return await asyncio.to_thread(verify.stored_facts, self._store, self._model, key, dtypes)

    async def judge(self, key: VersionKey, evidence: wire.Evidence) -> list[Verification]:
        return await verify.judge_stored(self._runtime, self._store, self._model, key, evidence)

    async def status(self) -> VersionsStatus:
        return self._store.status()

    # For the record of the run, which the router makes.

    async def read_history(self) -> StoredHistory:
        return await asyncio.to_thread(self._history.read)

    async def write_history(self, rows: list[Row], limits: dict[str, int]) -> Written:
        return await asyncio.to_thread(self._history.write, rows, limits)

    async def write_rollouts(self, batch: Batch, max_bytes: int) -> str | None:
        return await asyncio.to_thread(self._rollouts.write, batch, max_bytes)

    async def read_rollouts(self, request: RolloutsRequest) -> RolloutsPage | None:
        return await asyncio.to_thread(self._rollouts.read, request)

    # For replicas.

    async def fetch(self, key: VersionKey) -> list[Awaitable[Sealed]]:
        """An adapter's object, in a list so that Ray passes the reference and not the value."""
        return [await self._store.fetch(key)]

    async def forget_object(self, key: VersionKey) -> None:
        """A replica found the object lost, so the next `fetch` reads the disk."""
        self._store.forget_object(key)

    async def checkpoint(self, base: Base) -> tuple[VersionKey, Stored]:
        """A version that has these weights, and how it stores them."""
        key = self._store.holder(base)
        return key, await asyncio.to_thread(self._store.read_checkpoint, key)

    async def chunk(self, key: VersionKey, pieces: list[wire.Piece]) -> list[Awaitable[Buffer]]:
        """Parts of that version's files, as an object in a list."""
        read = partial(self._store.read_files, self._store.servable(key), pieces)
        return [await self._chunks.get((key, *pieces), read)]

    async def note_damage(self, key: VersionKey, cause: str) -> None:
        """A replica found that a tensor is not what was stored."""
        self._store.note_damage(key, f"{self._store.path(key)} is damaged: {cause}")

    # For the routes of Atropos and mlxsmith.

    async def current_version(self, or_named: bool) -> CurrentVersion:
        return await self._sources.current_version(or_named)

    async def start_receiver(self, *args: Any) -> None:
        await self._sources.receiver.start(*args)

    async def receiver_status(self, stop: bool = False) -> dict[str, Any]:
        if stop:
            self._sources.receiver.stop()
        return self._sources.receiver.status
