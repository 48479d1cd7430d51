"""The weights actor: checks, stores and announces versions, and owns their objects."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
import ray

from rollgraph import _adapters, _tensors, _wire
from rollgraph._handles import Remote, endpoint
from rollgraph._options import DEFAULT_POLICY
from rollgraph._streams import Streaming
from rollgraph._tensors import Buffer
from rollgraph.errors import (
    InvalidAdapter,
    InvalidRequest,
    RollgraphError,
    Unavailable,
    UnknownVersion,
    VersionConflict,
)
from rollgraph.types import Version
from weights import imports
from weights.adapter import Adapter, VersionKey, to_buffer
from weights.log import get_logger
from weights.model_info import ModelInfo, SetupError
from weights.pointer import Pointer
from weights.reference import Logprobs, reference_logprobs
from weights.registry import Catalog, Registry
from weights.store import Damaged, Record, Store

MAX_POLICY_NAME = 200
HOT_POLICIES = 16  # whose latest versions stay in the object store
LOADED_BY = "loaded_by"  # in the metadata of a version that was loaded over HTTP, by name

logger = get_logger()
T = TypeVar("T")

Refusal = Callable[[Adapter], str | None]
"""Says why a pool cannot serve an adapter, if it cannot."""


@dataclass(frozen=True)
class Settings:
    model: str
    source: str
    revision: str | None
    max_model_len: int | None
    state_dir: Path
    keep_versions: int
    max_adapter_bytes: int
    first_adapter: str | None
    refusals: dict[str, Refusal]  # by pool
    trust_remote_code: bool
    weights_dir: Path | None
    base: Path  # of relative paths


@dataclass(frozen=True)
class Active:
    """The version for a protocol whose requests name none."""

    record: Record
    published: int  # versions so far, of all policies
    has_pointer: bool
    pointer_error: str | None


@dataclass
class RouterState:
    """What the router sends regularly. Each of the two restores the other after a restart."""

    held: dict[str, frozenset[VersionKey]] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    pauses: dict[str | None, Any] = field(default_factory=dict)
    sessions: dict[str, bool] = field(default_factory=dict)  # names to keep, or to forget


async def describe_model(actor: Remote) -> tuple[ModelInfo, dict[str | None, Any]]:
    """`WeightsActor.describe`, for a deployment that may have started before the actor."""
    while True:
        try:
            model, pauses = await actor.call("describe")
            return model, pauses
        except _wire.Disconnected:
            await asyncio.sleep(0.5)


class WeightsActor(Streaming):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._failure: str | None = None
        self._objects: dict[VersionKey, ray.ObjectRef[Buffer]] = {}  # a cache of the disk
        self._router: RouterState | None = None
        self._sessions: set[str] = set()
        self._publishes, self._publish_s = 0, 0.0
        self._writing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._pointer = None
        if settings.weights_dir:
            self._pointer = Pointer(settings.weights_dir, settings.base, self._publish_folder)
        try:
            self._open()
        except SetupError as error:  # stay up, so that callers are told the cause
            self._failure = str(error)

    @endpoint
    async def describe(self) -> tuple[ModelInfo, dict[str | None, Any]]:
        """The model, and the pauses that the last router had."""
        self._check_open()
        return self._model, self._router.pauses if self._router else {}

    async def sessions(self) -> set[str]:
        """Those that the last router knew."""
        return self._sessions

    @endpoint
    async def publish(self, request: _wire.PublishRequest) -> int:
        self._check_line(request)
        return await self._new_version(request, lambda: (request.config, request.tensors))

    @endpoint
    async def rollback(self, request: _wire.RollbackRequest) -> int:
        self._check_line(request)

        def earlier() -> tuple[dict[str, Any], Buffer]:
            key = self._registry.resolve(request.policy, request.version)
            return self._read(key) if key.number else self._zero()

        return await self._new_version(request, earlier)

    @endpoint
    async def versions(self, request: _wire.PolicyRequest) -> list[Version]:
        self._check_line(request)
        self._registry.check_policy(request.policy)
        return [
            Version(
                number=r.key.number,
                digest=r.digest,
                metadata=r.metadata,
                pinned=r.pinned,
                error=r.error,
            )
            for r in self._registry.listed(request.policy)
        ]

    @endpoint
    async def pin(self, request: _wire.PinRequest) -> None:
        self._check_line(request)

        async def change() -> None:
            key = self._registry.resolve(request.policy, request.version)
            if key.number:  # the base model is always kept
                await asyncio.to_thread(self._store.set_pinned, key, request.pinned)
                self._registry.record(key).pinned = request.pinned

        await self._alter(change)

    @endpoint
    async def delete_policy(self, request: _wire.PolicyRequest) -> None:
        self._check_line(request)

        async def change() -> None:
            if line := self._registry.policies.get(request.policy):
                emptied = replace(line, deleted_through=line.last_number)
                await asyncio.to_thread(self._store.write_policy, emptied)
                line.deleted_through = line.last_number
            else:
                self._registry.check_policy(request.policy)

        await self._alter(change)

    @endpoint
    async def lease(
        self, lease: str, wanted: Sequence[VersionKey | tuple[str, int | None]]
    ) -> list[VersionKey | RollgraphError]:
        """Resolve and hold in one step. A `VersionKey` is one that the caller had before."""
        await self._catch_up()
        keys: list[VersionKey | RollgraphError] = []
        for want in wanted:
            try:
                if isinstance(want, VersionKey):
                    keys.append(self._registry.servable(want))
                else:
                    keys.append(self._registry.resolve(*want))
            except UnknownVersion as error:
                keys.append(error)
        found = [key for key in keys if isinstance(key, VersionKey)]
        self._registry.hold({lease: found}, time.monotonic())
        return keys

    @endpoint
    async def active(self, or_named: bool) -> Active:
        """The default policy's latest version; `or_named`, one loaded by name after that."""
        await self._catch_up()
        records = [
            record
            for record in self._registry.newest()
            if record.key.policy == DEFAULT_POLICY or (or_named and LOADED_BY in record.metadata)
        ]
        return Active(
            records[-1] if records else Record(VersionKey(DEFAULT_POLICY, 0), created=0),
            sum(line.last_number for line in self._registry.policies.values()),
            self._pointer is not None,
            self._pointer.error if self._pointer else None,
        )

    @endpoint
    async def sync(self, state: RouterState) -> None:
        self._check_open()
        self._router = state
        self._sessions |= {name for name, keep in state.sessions.items() if keep}
        self._sessions -= {name for name, keep in state.sessions.items() if not keep}
        self._registry.hold(state.held, time.monotonic())
        self._registry.release(state.released, time.monotonic())
        if not self._writing.locked():  # else the change under way tidies up
            await self._alter(lambda: asyncio.sleep(0))

    @endpoint
    async def fetch(self, key: VersionKey) -> list[ray.ObjectRef[Buffer]]:
        """A version's object, in a list so that Ray passes the reference and not the value."""
        self._check_open()
        self._registry.servable(key)
        if (reference := self._objects.get(key)) is None:
            reference = await asyncio.to_thread(lambda: ray.put(self._read(key)[1]))
            self._objects[key] = reference
        return [reference]

    @endpoint
    async def forget_object(self, key: VersionKey) -> None:
        """A replica found the object lost: the next `fetch` reads the disk."""
        self._objects.pop(key, None)

    @endpoint
    async def reference(
        self, key: VersionKey, pairs: list[tuple[list[int], list[int]]]
    ) -> tuple[str | None, Logprobs, Logprobs]:
        """A version's digest and `reference_logprobs`, from a process that exits afterwards."""
        if self._model.quantized:
            raise InvalidRequest(
                "verify needs a model that transformers loads in float32: make that the graph's "
                "model, and the quantized one a pool's"
            )
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        task = ray.remote(num_cpus=0, max_calls=1, label_selector=here)(reference_logprobs)
        folder = self._store.folder(key) if key.number else None
        base, adapted = await task.remote(self._model, folder, pairs)
        return self._registry.record(key).digest if key.number else None, base, adapted

    @endpoint
    async def status(self) -> dict[str, Any]:
        self._check_open()
        return {
            "policies": self._registry.catalog().latest,
            "weights": {
                "pid": os.getpid(),
                "folder": str(self._store.root),
                "publishes": self._publishes,
                "publish_s": self._publish_s,
                "stored": {
                    n: [r.key.number for r in own]
                    for n in self._registry.policies
                    if (own := self._registry.listed(n))
                },
                "leases": self._registry.lease_count,
                "objects": sorted(str(key) for key in self._objects),
            },
        }

    async def watch(self) -> AsyncIterator[Catalog]:
        """The catalog, now and at each change."""
        self._check_open()
        sent = None
        while True:
            changed = self._changed
            if (catalog := self._registry.catalog()) != sent:
                yield (sent := catalog)
            await changed.wait()

    def _open(self) -> None:
        # Imported here: whoever imports this module for its types need not load torch.
        with imports.for_good():
            from weights.base_model import describe
            from weights.lora import LoraChecker

        s = self._settings
        self._model = describe(s.model, s.source, s.revision, s.max_model_len, s.trust_remote_code)
        self._checker = LoraChecker(self._model)
        self._store = Store(s.state_dir, s.source, self._model.fingerprint)
        self._registry = Registry(self._store.restore(), s.keep_versions)
        restored = {name: self._registry.listed(name) for name in self._registry.policies}
        for name, records in restored.items():
            for record in records:
                if record.error:
                    logger.error("version %s will not be served: %s", record.key, record.error)
            if numbers := [record.key.number for record in records if not record.error]:
                logger.info("restored %r, versions %s, from %s", name, numbers, self._store.root)
        if s.first_adapter and not restored.get(DEFAULT_POLICY):
            self._publish_first(s.first_adapter)

    def _publish_first(self, source: str) -> None:
        record = Record(self._registry.next_key(DEFAULT_POLICY), metadata={"source": source})
        try:
            if not Path(source).is_absolute():
                patterns = ["adapter_config.json", "adapter*.safetensors"]
                source = hub.snapshot_download(source, allow_patterns=patterns)
            self._check_and_write(record, *_adapters.export(source))
        except Exception as error:
            raise SetupError(f"adapter {source!r} cannot be used: {error}") from error
        self._registry.add(record)

    async def _catch_up(self) -> None:
        """Before a version is chosen, so that a written pointer counts as a publish does."""
        self._check_open()
        if self._pointer:
            await self._pointer.follow()

    async def _publish_folder(self, request: _wire.NewVersionRequest, folder: Path | None) -> int:
        return await self._new_version(
            request, lambda: _adapters.export(folder) if folder else self._zero()
        )

    def _zero(self) -> tuple[dict[str, Any], Buffer]:
        config, tensors = self._checker.zero()
        return config, _tensors.pack(tensors)

    async def _new_version(
        self, request: _wire.NewVersionRequest, load: Callable[[], tuple[dict[str, Any], Buffer]]
    ) -> int:
        policy = request.policy
        if not (0 < len(policy) <= MAX_POLICY_NAME and policy.isprintable()) or "@" in policy:
            raise InvalidRequest(
                f"a policy's name is 1 to {MAX_POLICY_NAME} printable characters, without '@'",
                "policy",
            )
        if policy == self._model.name != DEFAULT_POLICY:
            raise InvalidRequest("a policy cannot have the model's name", "policy")

        async def change() -> int:
            for record in self._registry.listed(policy):
                if record.request_id == request.request_id:
                    return record.key.number
            if request.expect_latest not in (None, latest := self._registry.latest(policy)):
                raise VersionConflict(
                    f"the latest version of {policy!r} is {latest}, not {request.expect_latest}",
                    "expect_latest",
                )
            key, began = self._registry.next_key(policy), time.monotonic()
            record = Record(key, request_id=request.request_id, metadata=request.metadata)
            reference = await asyncio.to_thread(lambda: self._check_and_write(record, *load()))
            self._objects[key] = reference
            self._registry.add(record)
            self._publishes += 1
            self._publish_s += time.monotonic() - began
            return key.number

        return await self._alter(change)

    def _check_and_write(
        self, record: Record, config: dict[str, Any], tensors: Buffer
    ) -> ray.ObjectRef[Buffer]:
        if len(tensors) > self._settings.max_adapter_bytes:
            raise InvalidAdapter(f"the adapter has {len(tensors) >> 20} MB, over max_adapter_mb")
        config, adapter = self._checker.check(config, _tensors.unpack(tensors)[0])
        refusals = {**self._settings.refusals, **(self._router.refusals if self._router else {})}
        for pool, refusal in refusals.items():
            if reason := refusal(adapter):
                raise InvalidAdapter(f"pool {pool!r} cannot serve this adapter: {reason}")
        buffer = to_buffer(adapter)
        # First: after the write nothing may fail.
        reference: ray.ObjectRef[Buffer] = ray.put(buffer)
        self._store.write(record, config, buffer)
        return reference

    def _read(self, key: VersionKey) -> tuple[dict[str, Any], Buffer]:
        record = self._registry.record(key)
        try:
            return self._store.read(record)
        except Damaged as error:
            record.error = str(error)
            raise UnknownVersion(f"version {key} cannot be served: {error}", "version") from None

    async def _alter(self, change: Callable[[], Awaitable[T]]) -> T:
        """Make one change at a time, to its end even if the caller leaves, and tidy up."""

        async def run() -> T:
            async with self._writing:
                try:
                    result = await change()
                except OSError as error:
                    raise Unavailable(f"nothing was stored: {error}") from None
                self._announce()
                await self._tidy()
                return result

        return await asyncio.shield(run())

    async def _tidy(self) -> None:
        if self._router is None:  # after a restart, only the router knows what is leased
            return
        retired = self._registry.retire()
        hot = self._registry.leased() | {r.key for r in self._registry.newest()[-HOT_POLICIES:]}
        self._objects = {key: ref for key, ref in self._objects.items() if key in hot}
        for key in retired:
            self._announce()
            try:
                await asyncio.to_thread(self._store.remove, key)
            except OSError as error:
                logger.warning("version %s could not be removed from disk: %s", key, error)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _check_open(self) -> None:
        if self._failure:
            raise Unavailable(self._failure)

    def _check_line(self, request: _wire.PolicyRequest) -> None:
        self._check_open()
        self._model.check_name(request.model)
