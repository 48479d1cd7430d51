"""The weights actor: the methods by which versions are published, leased and fetched."""

import asyncio
import os
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rollgraph.errors import (
    InvalidRequest,
    RollgraphError,
    Unavailable,
    UnknownVersion,
)
from rollgraph.process import imports
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Buffer, unpack
from rollgraph.training.judge import sketches
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Streaming
from rollgraph.types import Verification, Version
from weights.adapter import VersionKey, base_key
from weights.api import LOADED_BY, Catalog, CurrentVersion, RouterState, StoredFacts, Wanted
from weights.checkpoint import Manifest
from weights.config import Settings
from weights.model.info import ModelInfo, SetupError
from weights.publisher import UNVERSIONED, Publisher
from weights.sources.atropos.receiver import Receiver
from weights.sources.mlxsmith.pointer import Pointer
from weights.store.folder import Record
from weights.store.session_names import SessionNames
from weights.store.shelf import Shelf
from weights.validate.reference import judge_by_reference, rounds_away

ACTIVE_KEYS = ("name", "source", "rollback_of", "pointer_version")


class WeightsActor(Streaming):
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        super().__init__()
        self._runtime, self._settings = runtime, settings
        self._failure: str | None = None
        try:
            self._open(settings)
        except SetupError as error:  # stay up, so that callers are told the cause
            self._failure = str(error)

    async def describe(self) -> tuple[ModelInfo, dict[str | None, Any]]:
        """The model, and the pauses that the last router had."""
        self._check_open()
        return self._model, self._shelf.router.pauses if self._shelf.router else {}

    async def sessions(self) -> frozenset[str]:
        """Those that earlier routers knew."""
        return self._sessions.names

    async def publish(self, request: wire.PublishRequest) -> int:
        self._check_line(request)
        number = await self._publisher.adapter(request)
        self._forget_failures(request.policy)
        return number

    async def offer(self, request: wire.OfferRequest) -> wire.OfferReply:
        self._check_line(request)
        reply = await self._publisher.offer(request)
        if reply.version is not None:
            self._forget_failures(request.policy)
        return reply

    async def upload(self, request: wire.UploadRequest) -> None:
        self._check_open()
        await self._publisher.upload(request)

    async def rollback(self, request: wire.RollbackRequest) -> int:
        self._check_line(request)
        number = await self._publisher.rollback(request)
        self._forget_failures(request.policy)
        return number

    async def adopt(self, policies: set[str]) -> dict[str, RollgraphError]:
        self._check_open()
        return {p: error for p in policies if (error := await self._publisher.adopt(p))}

    async def start_receiver(self, *args: Any) -> None:
        self._check_open()
        await self._receiver.start(*args)

    async def receiver_status(self, stop: bool = False) -> dict[str, Any]:
        self._check_open()
        if stop:
            self._receiver.stop()
        return self._receiver.status

    async def versions(self, request: wire.PolicyRequest) -> list[Version]:
        self._check_line(request)
        self._registry.check_policy(request.policy)
        return [
            Version(
                number=r.key.number,
                digest=r.digest,
                metadata=r.metadata,
                pinned=r.pinned,
                base=r.base,
                base_digest=r.base_digest,
                error=r.error,
            )
            for r in self._registry.listed(request.policy)
        ]

    async def latest(self, request: wire.PolicyRequest) -> int:
        self._check_line(request)
        await self._catch_up()
        return self._choose(Wanted(request.policy, None, request.run)).number

    async def pin(self, request: wire.PinRequest) -> None:
        self._check_line(request)

        async def change() -> None:
            key = self._registry.find(request.policy, request.version)
            if key.number:  # the base model is always kept
                await asyncio.to_thread(self._store.set_pinned, key, request.pinned)
                self._registry.record(key).pinned = request.pinned

        await self._shelf.alter(change)

    async def delete_policy(self, request: wire.PolicyRequest) -> None:
        self._check_line(request)

        async def change() -> None:
            if pinned := [r.key for r in self._registry.listed(request.policy) if r.pinned]:
                raise InvalidRequest(f"nothing was deleted: {pinned[0]} is pinned; unpin it first")
            if request.policy == DEFAULT_POLICY and self._registry.usual_base():
                self._registry.check_base_may_change(request.policy)
            if line := self._registry.policies.get(request.policy):
                emptied = replace(line, deleted_through=line.last_number)
                await asyncio.to_thread(self._store.write_policy, emptied)
                line.deleted_through = line.last_number
            else:
                self._registry.check_policy(request.policy)

        await self._shelf.alter(change)
        self._forget_failures(request.policy)

    async def lease(
        self, lease: str, wanted: Sequence[VersionKey | Wanted]
    ) -> tuple[list[VersionKey | RollgraphError], dict[VersionKey, int]]:
        """Resolve and hold in one step, and give each version's base.

        A `VersionKey` is one that the caller had before.
        """
        await self._catch_up()
        keys: list[VersionKey | RollgraphError] = []
        for want in wanted:
            try:
                if isinstance(want, VersionKey):
                    keys.append(self._registry.servable(want))
                elif self._settings.unversioned and want.version is not None:
                    raise UnknownVersion(UNVERSIONED, "version")
                else:
                    keys.append(self._choose(want))
            except (UnknownVersion, Unavailable) as error:
                keys.append(error)
        found = [key for key in keys if isinstance(key, VersionKey)]
        self._registry.hold({lease: found}, time.monotonic())
        return keys, {key: self._registry.base_of(key) for key in found}

    async def active(self, or_named: bool) -> CurrentVersion:
        """The default policy's version; `or_named`, one that Atropos's trainer loaded after it."""
        await self._catch_up()
        records = [
            record
            for record in self._registry.newest()
            if record.key.policy == DEFAULT_POLICY or (or_named and _is_from_atropos(record))
            if self._registry.goes_on(record.key.policy)
        ]
        record = records[-1] if records else Record(VersionKey(DEFAULT_POLICY, 0), created=0)
        metadata = {key: record.metadata[key] for key in ACTIVE_KEYS if key in record.metadata}
        return CurrentVersion(
            record.key,
            metadata,
            record.created,
            sum(line.last_number for line in self._registry.policies.values()),
            self._pointer is not None,
            self._pointer.error if self._pointer else None,
        )

    async def sync(self, state: RouterState) -> None:
        self._check_open()
        self._shelf.router = state
        if state.sessions:
            await asyncio.to_thread(self._sessions.update, state.sessions)
        self._registry.hold(state.held, time.monotonic())
        self._registry.release(state.released, time.monotonic())
        if not self._shelf.writing.locked():  # else the change under way tidies up
            await self._shelf.alter(lambda: asyncio.sleep(0))

    async def fetch(self, key: VersionKey) -> list[Awaitable[Buffer]]:
        """A version's object, in a list so that Ray passes the reference and not the value."""
        self._check_open()
        self._registry.servable(key)
        if (reference := self._shelf.objects.get(key)) is None:
            reference = await asyncio.to_thread(lambda: self._runtime.put(self._shelf.read(key)[1]))
            self._shelf.objects[key] = reference
        return [reference]

    async def manifest(self, base: int) -> Manifest:
        self._check_open()
        self._registry.servable(base_key(base))
        return await asyncio.to_thread(
            self._shelf.read_with, self._store.read_manifest, base_key(base)
        )

    async def chunk(self, base: int, part: Manifest, pieces: list[wire.Piece]) -> Buffer:
        """`part` lists the pieces' tensors. Ray carries the reply through its object store."""
        key = self._registry.servable(base_key(base))
        read = partial(self._store.read_pieces, part, pieces)
        return await asyncio.to_thread(self._shelf.read_with, read, key)

    async def note_damage(self, base: int, cause: str) -> None:
        """A replica found that a tensor is not what was stored."""
        key = base_key(base)
        self._shelf.note_damage(key, f"{self._store.folder(key)} is damaged: {cause}")

    async def forget_object(self, key: VersionKey) -> None:
        """A replica found the object lost: the next `fetch` reads the disk."""
        self._shelf.objects.pop(key, None)

    async def stored_facts(self, key: VersionKey, dtypes: set[str | None]) -> StoredFacts:
        def read() -> StoredFacts:
            base = base_key(self._registry.base_of(key))
            lossy, adapter = set(), []
            if base.number:
                lossy = {d for d in dtypes if rounds_away(d, self._model, self._store.folder(base))}
            if key.number and key != base:
                adapter = sketches(unpack(self._shelf.read(key)[1])[0].values())
            digest = self._registry.record(key).digest if key.number else None
            return StoredFacts(digest, adapter, lossy)

        try:
            return await asyncio.to_thread(read)
        except OSError as error:
            raise Unavailable(f"the weights of {key} cannot be read: {error}") from None

    async def judge(self, key: VersionKey, evidence: wire.Evidence) -> list[Verification]:
        if self._model.quantized or self._model.gguf:
            raise InvalidRequest(
                "verify needs a model that transformers loads in float32: make that the graph's "
                "model, and the quantized one or the GGUF a pool's; or pass `against`"
            )
        model, full = self._model, base_key(self._registry.base_of(key))
        if full.number:
            model = replace(model, source=str(self._store.folder(full)), revision=None)
        folder = self._store.folder(key) if key.number and key != full else None
        return await self._runtime.run_apart(judge_by_reference, model, folder, evidence)

    async def status(self) -> dict[str, Any]:
        self._check_open()
        undecided = self._registry.undecided()
        return {
            "policies": self._registry.catalog().latest
            | {n: self._registry.latest(n) for n in undecided},
            "undecided": undecided,
            "weights": {
                "pid": os.getpid(),
                "folder": str(self._store.root),
                "publishes": self._publisher.count,
                "publish_s": self._publisher.seconds,
                "stored": {
                    n: [r.key.number for r in own]
                    for n in self._registry.policies
                    if (own := self._registry.listed(n))
                },
                "leases": self._registry.lease_count,
                "objects": sorted(str(key) for key in self._shelf.objects),
            },
        }

    async def watch(self) -> AsyncGenerator[Catalog, None]:
        """The catalog, now and at each change."""
        self._check_open()
        sent = None
        while True:
            changed = self._shelf.changed
            if (catalog := self._registry.catalog()) != sent:
                yield (sent := catalog)
            await changed.wait()

    def _open(self, s: Settings) -> None:
        with imports.for_good():  # here, so that the other deployments need not load torch
            from weights.model.describe import describe

        self._model = describe(s.model, s.source, s.revision, s.max_model_len, s.trust_remote_code)
        self._model = replace(self._model, image_options=s.images.processor_options)
        self._shelf = shelf = Shelf(s, self._model)
        self._registry, self._store = shelf.registry, shelf.store
        self._publisher = publisher = Publisher(self._runtime, s, self._model, shelf)
        self._sessions = SessionNames(shelf.store.root, shelf.begins_run and s.resume is False)
        shelf.record_run()
        self._receiver = Receiver(s, shelf.store.root, publisher.checker.check, publisher.adapter)
        self._pointer = (
            Pointer(s.weights_dir, s.base, s.run, publisher.folder) if s.weights_dir else None
        )

    async def _catch_up(self) -> None:
        """Before a version is chosen, so that a pointer or a broadcast counts as a publish does."""
        self._check_open()
        async with self._receiver.publishing:
            pass
        if self._pointer:
            await self._pointer.follow()

    def _choose(self, want: Wanted) -> VersionKey:
        """A trainer that broadcasts or writes a pointer hears of a failure only by its requests."""
        failure = self._receiver.failure or (self._pointer and self._pointer.error)
        if failure and (want.policy, want.version) == (DEFAULT_POLICY, None):
            raise Unavailable(
                f"the trainer's latest weights have not arrived: {failure}. Until a good step, a "
                "publish or a rollback, requests for the default policy must name a version"
            )
        return self._registry.find(*want)

    def _forget_failures(self, policy: str) -> None:
        if policy == DEFAULT_POLICY:
            self._receiver.forget_failure()
            if self._pointer:
                self._pointer.error = None

    def _check_open(self) -> None:
        if self._failure:
            raise Unavailable(self._failure)

    def _check_line(self, request: wire.PolicyRequest) -> None:
        self._check_open()
        self._model.check_name(request.model)


def _is_from_atropos(record: Record) -> bool:
    """Its trainer loads adapters by vLLM's route, as other clients do. Only their names tell."""
    return LOADED_BY in record.metadata and bool(re.fullmatch(r"step_\d+|final", record.key.policy))
