"""The router's side of the weights actor: leases on versions, and the catalog."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from rollgraph.errors import RollgraphError
from rollgraph.transport.base import retrying
from rollgraph.transport.streams import link_broke, reader_died
from weights.adapter import VersionKey
from weights.api import LEASE_S, Catalog, RouterState, Wanted, WeightsApi, adapter_policy

RENEW_S = 10.0
RELEASE_GAP_S = 0.25

Holder = TypeVar("Holder", bound=Hashable)  # a request, as a rule
Want = VersionKey | Wanted
Wants = tuple[Want, ...]
Answers = list[VersionKey | RollgraphError]


@dataclass(eq=False)
class Lease:
    """Keeps some versions in the weights actor, for as long as it has holders."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    bases: dict[VersionKey, int] = field(default_factory=dict)  # of the versions that it holds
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
        self._by_holder: dict[Hashable, Lease] = {}
        self._by_call: dict[Hashable, set[Lease]] = {}
        self._lingering: set[asyncio.Task[None]] = set()
        self._released: list[str] = []
        self._sessions: dict[str, bool] = {}  # changes that the actor has not heard
        self._unsent: dict[Wants, tuple[Lease, asyncio.Task[Answers]]] = {}
        self._asking = asyncio.Lock()
        self._due = asyncio.Event()
        self._syncing = asyncio.Lock()

    async def resolve(
        self,
        wants: dict[Holder, Want],
        takes: Callable[[Holder, VersionKey], bool] = lambda *_: True,
    ) -> dict[Holder, VersionKey | RollgraphError]:
        """Find each holder's version. One that `takes` it holds that alone, until `release`."""
        if not wants:
            return {}
        named = {want.policy for want in wants.values()} & self._adapter_policies
        unloadable = await retrying(lambda: self._weights.adopt(named)) if named else {}
        distinct = tuple(dict.fromkeys(wants.values()))
        if distinct not in self._unsent:
            lease = Lease()
            self._unsent[distinct] = lease, asyncio.create_task(self._ask(lease, distinct))
        lease, sending = self._unsent[distinct]
        lease.holders += 1
        try:
            answers = await asyncio.shield(sending)
            found = dict(zip(distinct, answers, strict=True))
            result = {
                holder: unloadable.get(want.policy, found[want]) for holder, want in wants.items()
            }
            for holder, answer in result.items():
                if isinstance(answer, VersionKey) and takes(holder, answer):
                    self.release(holder)
                    self._by_holder[holder] = lease
                    lease.holders += 1
            return result
        finally:  # even if the caller has left, and only once the actor has the lease
            sending.add_done_callback(lambda _: self._let_go(lease))

    def base_of(self, holder: Hashable, version: VersionKey) -> int:
        return self._by_holder[holder].bases[version]

    def release(self, *holders: Hashable) -> None:
        for holder in holders:
            if lease := self._by_holder.pop(holder, None):
                self._let_go(lease)

    def share(self, request: Hashable, holder: Hashable) -> None:
        """Let `holder` hold a request's version too, until its own `release`."""
        if lease := self._by_holder.get(request):
            lease.holders += 1
            self._by_holder[holder] = lease

    def note_session(self, name: str, known: bool) -> None:
        """The actor keeps the names, so that the next router can say which sessions were lost."""
        self._sessions[name] = known
        self.sync_soon()

    async def store_sessions(self) -> None:
        """Wait until the actor has the names of the sessions that have begun."""
        async with self._syncing:  # one that is under way may have them
            pass
        if any(self._sessions.values()):
            await retrying(self.sync)

    def keep_for_return(self, call: Hashable, requests: Iterable[Hashable]) -> None:
        """Hold the versions of `requests` until `call_ended`, even once the requests have finished.

        If a link breaks, the caller comes back with every request whose end it has not heard of.
        """
        kept = self._by_call.setdefault(call, set())
        for lease in {self._by_holder[request] for request in requests} - kept:
            kept.add(lease)
            lease.holders += 1

    def call_ended(self, call: Hashable) -> None:
        if not (leases := self._by_call.pop(call, None)):
            return

        async def linger() -> None:
            if link_broke() or await reader_died():
                await asyncio.sleep(LEASE_S)
            for lease in leases:
                self._let_go(lease)

        self._lingering.add(task := asyncio.create_task(linger()))
        task.add_done_callback(self._lingering.discard)

    def sync_soon(self) -> None:
        self._due.set()

    async def sync(self) -> None:
        async with self._syncing:  # in order, or an older state could overwrite a newer
            state = self._rest_of_state()
            state.leases = {lease.id: frozenset(lease.bases) for lease in self._held}
            state.released = list(self._released)
            state.sessions, self._sessions = self._sessions, {}
            try:
                await self._weights.sync(state)
            except BaseException:
                self._sessions = state.sessions | self._sessions
                raise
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

    async def watch(
        self, changed: Callable[[Catalog], None], sessions: Callable[[], list[str]]
    ) -> None:
        while True:
            with contextlib.suppress(RollgraphError):
                async for catalog in self._weights.watch():
                    changed(catalog)
            # The actor has restarted, and knows no leases and no sessions.
            self._sessions |= dict.fromkeys(sessions(), True)
            self.sync_soon()
            await asyncio.sleep(0.2)

    async def _ask(self, lease: Lease, distinct: Wants) -> Answers:
        """Calls share a question only until it is sent, so none misses an earlier publish."""
        async with self._asking:
            del self._unsent[distinct]
            answers, lease.bases = await retrying(lambda: self._weights.lease(lease.id, distinct))
        self._held.add(lease)
        return list(answers)

    def _let_go(self, lease: Lease) -> None:
        lease.holders -= 1
        if not lease.holders:
            self._held.discard(lease)
            self._released.append(lease.id)
            self.sync_soon()
