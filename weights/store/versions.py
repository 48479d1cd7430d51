"""The one owner of the versions: in memory, on disk and in Ray's object store."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache, cached

from rollgraph.errors import InvalidRequest, Unavailable, UnknownVersion
from rollgraph.process.log import get_logger
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.probe import BASE_NAME
from rollgraph.protocol.status import VersionsStatus
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import NewVersionRequest, Piece, TensorInfo
from rollgraph.transport.runtime import Runtime
from weights.adapter import CONFIGURED, Base, Sealed, VersionKey
from weights.api import UNVERSIONED, Catalog, Wanted
from weights.checkpoint.stored import Stored
from weights.checkpoint.writer import CheckpointWriter
from weights.config import Settings
from weights.disk import as_unavailable, uninterrupted, with_retries
from weights.store import retention
from weights.store.folder import Damaged, StateFolder
from weights.store.records import Policy, Record
from weights.store.runs import Runs

HOT_POLICIES = 16  # whose latest versions stay in the object store
CHECKPOINTS = 32  # whose lists of tensors stay in memory

logger = get_logger()
T = TypeVar("T")


class VersionStore:
    """Owns one model's versions: their records, their files, their objects and their leases.

    Each change happens in a `transaction`, and reaches the disk before it shows in memory. The
    `read_` methods block, and are for other threads.
    """

    def __init__(self, runtime: Runtime, settings: Settings, fingerprint: str) -> None:
        self._runtime = runtime
        self._settings = settings
        self._folder = StateFolder(settings.state_dir, settings.source, fingerprint)
        self._policies = self._folder.restore()
        self._runs = Runs(self._folder.read_runs(), settings.run, settings.resume, self._records())
        self._leases = retention.LeaseTable()
        self._leases_known = False  # After a restart, only the router knows what is leased.
        self._objects: dict[VersionKey, Awaitable[Sealed]] = {}  # a cache of the adapters on disk
        self._checkpoint = cached(LRUCache(CHECKPOINTS), lock=threading.Lock())(
            self._read_checkpoint
        )
        self._lock = asyncio.Lock()
        self._locked_at = 0.0
        self._publishes = 0
        self._publish_s = 0.0
        self.changed = asyncio.Event()  # set at the next change, and then replaced
        self.root = self._folder.root
        self.begins_run = self._runs.is_new
        self._log_restored()

    def record_run(self) -> None:
        """Call this once all that a new run does first is done, so that a crash repeats that."""
        self._folder.write_runs(self._runs.history)

    # Which versions there are.

    def versions(self, policy: str) -> list[Record]:
        """Oldest first."""
        return self._policies[policy].versions if policy in self._policies else []

    def policy_names(self) -> list[str]:
        """Deleted ones too."""
        return list({DEFAULT_POLICY, *self._policies})

    def latest(self, policy: str) -> int:
        versions = self.versions(policy)
        return versions[-1].key.number if versions else 0

    def latest_of_each(self) -> list[Record]:
        """Each policy's latest version, the most recently published last."""
        records = [versions[-1] for name in self._policies if (versions := self.versions(name))]
        return sorted(records, key=lambda record: record.created)

    def total_published(self) -> int:
        return sum(policy.last_number for policy in self._policies.values())

    def full_versions(self) -> list[Record]:
        """The undamaged versions of full weights, newest first."""
        records = sorted(self._records(), key=lambda record: record.created, reverse=True)
        return [record for record in records if record.is_full and not record.error]

    def record(self, key: VersionKey) -> Record:
        try:
            return self._policies[key.policy].records[key.number]
        except KeyError:
            raise UnknownVersion(f"version {key} is not stored any more", "version") from None

    def base_of(self, key: VersionKey) -> Base:
        return self.record(key).runs_on if key.number else CONFIGURED

    def holder(self, base: Base) -> VersionKey:
        """A version that has these weights: an undamaged one, if there is any."""
        if base == CONFIGURED:
            return base.key
        keys = [record.key for record in self.full_versions() if record.digest == base.digest]
        return keys[0] if keys and base.key not in keys else base.key

    def goes_on(self, policy: str, run: str | None = None) -> bool | None:
        """Whether a request that names no version gets the latest. See `Runs.goes_on`."""
        return self._runs.goes_on(self.versions(policy), run)

    def is_of_this_run(self, record: Record) -> bool:
        return record.run == self._runs.present.number

    def current_base(self, policy: str, run: str | None = None) -> Base:
        """The base of a policy's latest version. Its next adapter runs on that too, as a rule."""
        versions = self.versions(policy)
        return versions[-1].runs_on if versions and self.goes_on(policy, run) else CONFIGURED

    def catalog(self) -> Catalog:
        names = [name for name in self._policies if self.versions(name)]
        latest = {name: self.latest(name) if self.goes_on(name) else 0 for name in names}
        stored = frozenset(record.key for record in self._records())
        bases = {name: self.current_base(name) for name in (DEFAULT_POLICY, *names)}
        live = [record.runs_on for record in self.latest_of_each() if latest[record.key.policy]]
        newest = live[-1] if live else CONFIGURED
        origins = {record.key: record.origin for record in self._records() if record.digest}
        return Catalog({DEFAULT_POLICY: 0, **latest}, stored, bases, newest, origins)

    async def watch(self) -> AsyncGenerator[Catalog, None]:
        """The catalog, now and at each change."""
        sent = None
        while True:
            changed = self.changed
            if (catalog := self.catalog()) != sent:
                yield (sent := catalog)
            await changed.wait()

    def status(self) -> VersionsStatus:
        undecided = self._undecided()
        stored = {name: [r.key.number for r in self.versions(name)] for name in self._policies}
        return {
            "policies": self.catalog().latest | {name: self.latest(name) for name in undecided},
            "undecided": undecided,
            "weights": {
                "pid": os.getpid(),
                "folder": str(self.root),
                "publishes": self._publishes,
                "publish_s": self._publish_s,
                "stored": {name: numbers for name, numbers in stored.items() if numbers},
                "leases": len(self._leases),
                "objects": sorted(map(str, self._objects)),
            },
        }

    # Finding a version for a request, and keeping it while the request runs.

    def check_policy(self, policy: str) -> None:
        if policy != DEFAULT_POLICY and not self.versions(policy):
            known = ", ".join(list(self.catalog().latest)[:10])
            raise UnknownVersion(f"there is no policy {policy!r} (there are: {known})", "policy")

    def find(self, policy: str, number: int | None, run: str | None = None) -> VersionKey:
        """A version that is stored and undamaged. Version 0 is there before a first publish."""
        if number != 0 or "@" in policy:  # No policy can ever have such a name.
            self.check_policy(policy)
        versions = self.versions(policy)
        if number is None:
            number = self._runs.choose(policy, versions, run)
        elif number not in (numbers := [0, *(record.key.number for record in versions)]):
            message = f"policy {policy!r} has no version {number} (it has {numbers[-20:]})"
            raise UnknownVersion(message, "version")
        return self.servable(VersionKey(policy, number))

    def servable(self, key: VersionKey) -> VersionKey:
        """Returns `key` if that version and its base are undamaged. It may be a deleted one."""
        for needed in (key, self.holder(self.base_of(key))):
            if needed.number and (error := self.record(needed).error):
                raise UnknownVersion(f"version {needed} cannot be served: {error}", "version")
        return key

    def resolve(self, want: VersionKey | Wanted) -> VersionKey | UnknownVersion:
        """A `VersionKey` is one that the request had before."""
        try:
            if isinstance(want, VersionKey):
                return self.servable(want)
            if self._settings.unversioned and want.version is not None:
                return UnknownVersion(UNVERSIONED, "version")
            return self.find(*want)
        except UnknownVersion as error:
            return error

    def lease(self, lease_id: str, keys: list[VersionKey]) -> dict[VersionKey, Base]:
        """Keep these versions from being erased. Returns the base of each."""
        self._leases.renew({lease_id: keys}, time.monotonic())
        return {key: self.base_of(key) for key in keys}

    @uninterrupted
    async def sync_leases(
        self, live: Mapping[str, Iterable[VersionKey]], released: Iterable[str]
    ) -> None:
        """Take the router's word for which leases there are, and erase what they kept."""
        self._leases.renew(live, time.monotonic())
        self._leases.release(released, time.monotonic())
        self._leases_known = True
        if not self._lock.locked():  # A transaction applies retention as it ends.
            async with self._lock:
                await self._apply_retention()

    # Changes.

    @contextlib.asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """One change at a time. Use it only in a coroutine that is `uninterrupted`."""
        async with self._lock:
            self._locked_at = time.monotonic()
            with as_unavailable("nothing was stored"):
                yield
            self._announce()
            await self._apply_retention()

    async def add_adapter(
        self, request: NewVersionRequest, config: dict[str, Any], buffer: Buffer, base: Base
    ) -> int:
        """Store a checked adapter as its policy's next version. The caller has a transaction."""
        record = self._next_record(request)
        record.base_digest = self._folder.fingerprint
        if base != CONFIGURED:
            holder = self.holder(base)
            record.base_policy, record.base = holder
            record.base_digest = self.record(holder).digest
            config = {**config, BASE_NAME: str(self.path(holder))}

        def store() -> Awaitable[Sealed]:
            sealed = Sealed.of(buffer)
            record.digest = sealed.sha256
            # The object is made first, because nothing may fail after the write.
            reference = self._runtime.put(sealed)
            self._folder.write_adapter(record, config, buffer)
            return reference

        self._objects[record.key] = await asyncio.to_thread(store)
        return self._add(record)

    async def add_full_weights(self, request: NewVersionRequest, writer: CheckpointWriter) -> int:
        """The same, for a checkpoint that has all its tensors, in a `scratch_path`."""
        record = self._next_record(request)
        await asyncio.to_thread(self._folder.write_full_weights, record, writer)
        return self._add(record)

    @uninterrupted
    async def pin(self, policy: str, number: int, pinned: bool) -> None:
        async with self.transaction():
            key = self.find(policy, number)
            if key.number:  # The base model is always kept.
                await asyncio.to_thread(self._folder.write_pin, key, pinned)
                self.record(key).pinned = pinned

    @uninterrupted
    async def delete_policy(self, name: str) -> None:
        async with self.transaction():
            if pinned := [record.key for record in self.versions(name) if record.pinned]:
                raise InvalidRequest(f"nothing was deleted: {pinned[0]} is pinned; unpin it first")
            if policy := self._policies.get(name):
                emptied = replace(policy, deleted_through=policy.last_number)
                await asyncio.to_thread(self._folder.write_policy, emptied)
                self._policies[name] = emptied
            else:
                self.check_policy(name)

    def note_damage(self, key: VersionKey, cause: str) -> None:
        logger.error("version %s will not be served: %s", key, cause)
        self.record(key).error = cause

    # Reading weights.

    async def fetch(self, key: VersionKey) -> Awaitable[Sealed]:
        """A reference to an adapter in the object store."""

        def restore(digest: str) -> Awaitable[Sealed]:
            _, buffer = self.read_adapter(key)  # which compares it with that digest
            return self._runtime.put(Sealed.of(buffer, digest))

        if self.servable(key) not in self._objects:
            self._objects[key] = await asyncio.to_thread(restore, self.record(key).digest)
        return self._objects[key]

    def forget_object(self, key: VersionKey) -> None:
        self._objects.pop(key, None)

    def read_adapter(self, key: VersionKey) -> tuple[dict[str, Any], Buffer]:
        return self._read(key, self._folder.read_adapter)

    def read_checkpoint(self, key: VersionKey) -> Stored:
        """Versions with the same weights may store them in different ways, so it takes a key."""
        return self._checkpoint(self.servable(key))

    def read_tensors(self, key: VersionKey, pieces: list[Piece]) -> Buffer:
        return self._read(key, self._folder.read_tensors, self.read_checkpoint(key), pieces)

    def read_files(self, key: VersionKey, pieces: list[Piece]) -> Buffer:
        return self._read(key, self._folder.read_files, pieces)

    def check_tensors(self, key: VersionKey, tensors: list[TensorInfo]) -> None:
        self._read(key, self._folder.check_tensors, self.read_checkpoint(key), tensors)

    def path(self, key: VersionKey) -> Path:
        return self._folder.path(key)

    def scratch_path(self) -> Path:
        return self._folder.scratch_path()

    def _read(self, key: VersionKey, read: Callable[..., T], *args: Any) -> T:
        try:
            return with_retries(read, self.record(self.servable(key)), *args)
        except Damaged as error:
            self.note_damage(key, str(error))
            raise UnknownVersion(f"version {key} cannot be served: {error}", "version") from None
        except OSError as error:
            logger.error("version %s cannot be read at present: %s", key, error)
            raise Unavailable(f"version {key} cannot be read at present: {error}") from None

    def _read_checkpoint(self, key: VersionKey) -> Stored:
        return self._read(key, self._folder.read_checkpoint)

    def _records(self) -> list[Record]:
        return [record for policy in self._policies.values() for record in policy.records.values()]

    def _undecided(self) -> list[str]:
        """The restored policies that serve only requests which name a version."""
        return [name for name in self._policies if self.goes_on(name) is None]

    def _next_record(self, request: NewVersionRequest) -> Record:
        policy = self._policies.get(request.policy, Policy(request.policy))
        return Record(
            VersionKey(policy.name, policy.last_number + 1),
            request_id=request.request_id,
            metadata=request.metadata,
            run=self._runs.present.number,
        )

    def _add(self, record: Record) -> int:
        name, number = record.key
        policy = self._policies.setdefault(name, Policy(name))
        policy.records[number] = record
        policy.last_number = number
        if record.request_id:
            self._publishes += 1
            self._publish_s += time.monotonic() - self._locked_at
        return number

    async def _apply_retention(self) -> None:
        if not self._leases_known:
            return
        leased = self._leases.versions()
        erased = retention.expendable(
            self._policies.values(),
            leased,
            self._settings.keep_versions,
            self._settings.keep_gb * 2**30,
            self._runs.present.number,
        )
        for key in erased:
            del self._policies[key.policy].records[key.number]
        hot = leased | {record.key for record in self.latest_of_each()[-HOT_POLICIES:]}
        self._objects = {key: reference for key, reference in self._objects.items() if key in hot}
        for key in erased:
            self._announce()
            try:
                await asyncio.to_thread(self._folder.remove, key)
            except OSError as error:
                logger.warning("version %s could not be removed from disk: %s", key, error)

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _log_restored(self) -> None:
        for name in self._policies:
            versions = self.versions(name)
            for record in versions:
                if record.error:
                    logger.error("version %s will not be served: %s", record.key, record.error)
            if numbers := [record.key.number for record in versions if not record.error]:
                logger.info("restored %r, versions %s, from %s", name, numbers, self.root)
        if undecided := self._undecided():
            logger.warning(
                "requests for %s must name a version until the next publish or rollback; "
                "or start with `resume: true` (--resume) or `resume: false` (--fresh)",
                ", ".join(map(repr, undecided)),
            )
