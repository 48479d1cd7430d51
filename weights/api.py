"""What the other deployments give the weights actor, and get from it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rollgraph.errors import RollgraphError
from rollgraph.protocol import wire
from rollgraph.protocol.status import VersionsStatus
from rollgraph.protocol.tensors import Buffer
from rollgraph.types import Verification, Version
from weights.adapter import Adapter, Base, Sealed, VersionKey
from weights.checkpoint.stored import Stored
from weights.model.info import ModelInfo

LOADED_BY = "loaded_by"  # in the metadata of a version that was loaded over HTTP, by name
UNVERSIONED = "there are no versions under shared_weights: unannounced"
# A lease lasts long enough for a router to restart, and for its callers to come back.
LEASE_S = 180.0

Refusal = Callable[[Adapter], str | None]
"""Says why a pool cannot serve an adapter, if it cannot."""


class Wanted(NamedTuple):
    """The version that a new call asks for, and the run that its client connected to."""

    policy: str
    version: int | None
    run: str | None = None


def adapter_policy(name: str) -> str:
    """The policy of one of the config's `adapters`."""
    return f"+{name}"


class Origin(NamedTuple):
    """When and how a version was made, for the router's history."""

    created: float
    is_full: bool
    rollback_of: int | None


@dataclass(frozen=True)
class Catalog:
    """What the weights actor announces."""

    latest: dict[str, int]  # 0 for a restored policy that this run has not gone on with
    stored: frozenset[VersionKey]
    bases: dict[str, Base]  # of each policy's latest version
    newest_base: Base  # of the version that was published last
    origins: dict[VersionKey, Origin] = field(default_factory=dict)  # of the stored versions


@dataclass(frozen=True)
class CurrentVersion:
    """The version that serves Atropos's and mlxsmith's requests, which name none."""

    key: VersionKey
    metadata: dict[str, Any]  # only the keys that those protocols show
    created: float
    published: int  # versions so far, of all policies
    has_pointer: bool
    pointer_error: str | None


@dataclass(frozen=True)
class StoredFacts:
    """What `verify` can learn from a version's files."""

    digest: str | None
    sketches: list[str]  # of its adapter, if it has one
    rounded_away_in: set[str | None]  # the types that lose most of its full weights' training


@dataclass
class RouterState:
    """What the router sends regularly. Each of the two restores the other after a restart."""

    leases: dict[str, frozenset[VersionKey]] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    pauses: dict[str | None, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredSession:
    """What a new router must know of a session before it has read its turns."""

    admin_only: bool = False
    versions: frozenset[VersionKey] = frozenset()  # that it has leases on
    entries: int = 0
    tokens: int = 0
    image_bytes: int = 0
    lost: str | None = None  # why, if it was


class SessionChange(NamedTuple):
    name: str
    session: StoredSession | None  # None if it was closed
    entry: bytes | None = None  # its newest, which only the router reads


class WeightsApi(Protocol):
    """What the other deployments call on the weights actor. Clients' calls are in `wire`."""

    async def describe(self) -> tuple[ModelInfo, dict[str | None, Any]]: ...

    async def status(self) -> VersionsStatus: ...

    # For the router.

    def watch(self) -> AsyncGenerator[Catalog, None]: ...

    async def lease(
        self, lease_id: str, wanted: Sequence[VersionKey | Wanted], /
    ) -> tuple[list[VersionKey | RollgraphError], dict[VersionKey, Base]]: ...

    async def sync(self, state: RouterState, /) -> None: ...

    async def sessions(self) -> dict[str, StoredSession]: ...

    async def session_entries(self, name: str, /) -> list[bytes]: ...

    async def store_sessions(self, changes: list[SessionChange], /) -> None: ...

    async def adopt(self, policies: set[str], /) -> dict[str, RollgraphError]: ...

    async def versions(self, request: wire.PolicyRequest, /) -> list[Version]: ...

    async def stored_facts(self, key: VersionKey, dtypes: set[str | None], /) -> StoredFacts: ...

    async def judge(self, key: VersionKey, evidence: wire.Evidence, /) -> list[Verification]: ...

    # For replicas.

    async def fetch(self, key: VersionKey, /) -> list[Awaitable[Sealed]]: ...

    async def forget_object(self, key: VersionKey, /) -> None: ...

    async def checkpoint(self, base: Base, /) -> tuple[VersionKey, Stored]: ...

    async def chunk(
        self, key: VersionKey, pieces: list[wire.Piece], /
    ) -> list[Awaitable[Buffer]]: ...

    async def note_damage(self, key: VersionKey, cause: str, /) -> None: ...

    # For the ingress.

    async def current_version(self, or_named: bool, /) -> CurrentVersion: ...

    async def start_receiver(
        self,
        init_method: str,
        world_size: int,
        layout: dict[str, tuple[list[int], str]],
        alpha: float | None,
        /,
    ) -> None: ...

    async def receiver_status(self, stop: bool = False, /) -> dict[str, Any]: ...


async def describe_model(actor: WeightsApi) -> tuple[ModelInfo, dict[str | None, Any]]:
    """`WeightsActor.describe`, for a deployment that may have started before the actor."""
    while True:
        try:
            return await actor.describe()
        except wire.Disconnected:
            await asyncio.sleep(0.5)
