"""The router's side of the weights actor: leases on versions, and the catalog."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from dataclasses import dataclass, field

from rollgraph.errors import RollgraphError
from rollgraph.transport.base import retrying
from rollgraph.transport.streams import link_broke, reader_died
from weights.adapter import Base, VersionKey
from weights.api import LEASE_S, Catalog, RouterState, Wanted, WeightsApi, adapter_policy

RENEW_S = 10.0
RELEASE_GAP_S = 0.25

Want = VersionKey | Wanted


@dataclass(eq=False)
class Lease:
    """Keeps some versions in the weights actor, for as long as it has holders."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    answers: dict[Want, VersionKey | RollgraphError] = field(default_factory=dict)
    bases: dict[VersionKey, Base] = field(default_factory=dict)  # of the versions that it holds
    holders: int = 0


class Leases:
    """Owns the router's leases, and keeps the weights actor's copy of the router's state fresh."""

    def __init__(
        self, weights: WeightsApi, adapters: Iterable[str], rest_of_state: Callable[[], RouterState]
    ) -> None:
        """The config's `adapters` are loaded when a request first names them."""
        self._weights = weights
        self._adapter_policies = set(map(adapter_policy, adapters))
        self._rest_of_state = rest_of_state
        self._held: set[Lease] = set()
        self._by_holder: dict[Hashable, set[Lease]] = {}  # a request, a call or a session
        self._lingering: set[asyncio.Task[None]] = set()
        self._released: list[str] = []
        self._unsent: dict[tuple[Want, ...], tuple[Lease, asyncio.Task[None]]] = {}
        self._asking = asyncio.Lock()
        self._due = asyncio.Event()
        self._syncing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def lease(self, wants: Iterable[Want]) -> AsyncIterator[Lease]:
        """Find the versions, and keep them until the block ends or, after `hold`, for longer."""
        if not (distinct := tuple(dict.fromkeys(wants))):
            yield Lease()
            return
        named = {want.policy for want in distinct} & self._adapter_policies
        unloadable = await retrying(lambda: self._weights.adopt(named)) if named else {}
        if distinct not in self._unsent:
            lease = Lease()
            self._unsent[distinct] = lease, asyncio.create_task(self._ask(lease, distinct))
        lease, asking = self._unsent[distinct]
        lease.holders += 1
        try:
            await asyncio.shield(asking)
            lease.answers |= {
                want: unloadable[want.policy] for want in distinct if want.policy in unloadable
            }
            yield lease
        finally:  # even if the caller has left, and only once the actor has the lease
            asking.add_done_callback(lambda _: self._let_go(lease))

    def hold(self, request: Hashable, lease: Lease) -> None:
        """`request` holds `lease` in place of any other, until `release`."""
        self.release(request)
        self._by_holder[request] = {lease}
        lease.holders += 1

    def share(self, request: Hashable, holder: Hashable) -> None:
        """Let a call or a session hold a request's lease too, until its own `release`."""
        own = self._by_holder.setdefault(holder, set())
        for lease in self._by_holder[request] - own:
            own.add(lease)
            lease.holders += 1

    def release(self, holder: Hashable) -> None:
        for lease in self._by_holder.pop(holder, ()):
            self._let_go(lease)

    def release_call(self, call: Hashable) -> None:
        """If its link broke, the caller is given time to come back for the same versions."""

        async def linger() -> None:
            if link_broke() or await reader_died():
                await asyncio.sleep(LEASE_S)
            self.release(call)

        if call in self._by_holder:
            self._lingering.add(task := asyncio.create_task(linger()))
            task.add_done_callback(self._lingering.discard)

    def sync_soon(self) -> None:
        self._due.set()

    async def sync(self) -> None:
        async with self._syncing:  # in order, or an older state could overwrite a newer
            state = self._rest_of_state()
            state.leases = {lease.id: frozenset(lease.bases) for lease in self._held}
            state.released = list(self._released)
            await self._weights.sync(state)
            del self._released[: len(state.released)]

    async def keep_in_sync(self) -> None:
        while True:
            self._due.clear()
            try:
                await self.sync()
            except RollgraphError:
                self._due.set()
            await asyncio.sleep(RELEASE_GAP_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), RENEW_S)

    async def watch(self, changed: Callable[[Catalog], None], lost: Callable[[], None]) -> None:
        while True:
            with contextlib.suppress(RollgraphError):
                async for catalog in self._weights.watch():
                    changed(catalog)
            lost()
            self.sync_soon()  # The actor has restarted, and knows no leases.
            await asyncio.sleep(0.2)

    async def _ask(self, lease: Lease, wants: tuple[Want, ...]) -> None:
        """Calls share a question only until it is sent, so none misses an earlier publish."""
        async with self._asking:
            del self._unsent[wants]
            answers, lease.bases = await retrying(lambda: self._weights.lease(lease.id, wants))
        lease.answers = dict(zip(wants, answers, strict=True))
        self._held.add(lease)

    def _let_go(self, lease: Lease) -> None:
        lease.holders -= 1
        if not lease.holders:
            self._held.discard(lease)
            self._released.append(lease.id)
            self.sync_soon()
