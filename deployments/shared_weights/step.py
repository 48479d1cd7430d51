"""The router's side of shared weights: it holds generation while a trainer takes a step.

New calls wait before they pick a version, so that they get the new one. Accepted work ends first,
unless it follows updates: that is held, and goes on under the new version.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from deployments.backends.base import Sharing
from deployments.protocol import Asleep, Command, Lend, Lent, Serving, WeightsCommand, WeightsState
from rollgraph.errors import InvalidRequest, Unavailable
from rollgraph.protocol.wire import Disconnected, Loan, StepRequest
from rollgraph.transport.base import retrying
from weights.adapter import Base

Hold = Callable[[bool], AbstractAsyncContextManager[Callable[[], bool]]]
"""Holds work back, and aborts accepted work if told to. It yields a test of whether all is held."""


class Replica(Protocol):
    """The part of the router's `ReplicaState` that a step uses."""

    id: str
    weights: WeightsState
    changing: WeightsCommand | None
    failed_base: Base | None
    bridge_file: str | None

    @property
    def ready(self) -> bool: ...

    @property
    def idle(self) -> bool: ...

    def send(self, command: Command) -> Awaitable[object]: ...


class Fleet(Protocol):
    """The part of the router's `Fleet` that a step uses."""

    @property
    def default_base(self) -> Base: ...

    @property
    def replicas(self) -> Sequence[Replica]: ...

    def dispatch(self) -> None: ...

    async def until(self, condition: Callable[[], object]) -> None: ...


class SharedStep:
    """Owns the step that is under way, which goes on even if its caller leaves."""

    def __init__(self, sharing: Sharing | None, fleet: Fleet, hold: Hold) -> None:
        self._sharing = sharing
        self._fleet = fleet
        self._hold = hold
        self._step: asyncio.Task[None] | None = None
        self._step_id: str | None = None

    async def loan(self, replica_id: str | None) -> Loan:
        """Say where the weights are, once any step has ended and they are the latest version."""
        replica = await self._find(replica_id)
        await self._settle(replica, may_be_lent=True)
        replica = await self._find(replica.id)
        version = None
        if self._sharing == "announced" and isinstance(replica.weights, Serving | Asleep):
            # Several versions may have the same weights.
            base = self._fleet.default_base
            version = (base if base == replica.weights.base else replica.weights.base).key.number
        return Loan(replica.id, str(replica.bridge_file), version)

    async def begin(self, request: StepRequest) -> None:
        """Returns once the trainer may change the weights."""
        if self._sharing == "unannounced":
            raise InvalidRequest("step needs shared_weights: announced")
        replica = await self._find(request.replica)
        if request.id != self._step_id:  # otherwise the request has come twice
            await self._settle(replica, may_be_lent=False)
            self._step_id = request.id
            self._step = asyncio.create_task(self._run_step(replica, request.mode == "abort"))
            self._step.add_done_callback(lambda _: self._fleet.dispatch())
        await self._fleet.until(lambda: _is_lent(replica) or not self._in_step)
        if not _is_lent(replica):
            raise Unavailable(f"{replica.id} was lost before the step began")

    @property
    def _in_step(self) -> bool:
        return bool(self._step and not self._step.done())

    async def _run_step(self, replica: Replica, abort: bool) -> None:
        fleet = self._fleet
        async with self._hold(abort) as all_held:
            await fleet.until(lambda: not replica.ready or (replica.idle and all_held()))
            acknowledged = replica.send(Lend())
            fleet.dispatch()
            await acknowledged
            await fleet.until(lambda: not _is_lent(replica))

    async def _settle(self, replica: Replica, may_be_lent: bool) -> None:
        def is_settled() -> bool:
            latest = self._fleet.default_base
            current = replica.weights == Serving(latest) or isinstance(replica.weights, Asleep)
            if not replica.ready or (current and not replica.changing and not self._in_step):
                return True
            if replica.failed_base == latest:
                raise Unavailable(f"{replica.id} could not load the latest version")
            if _is_lent(replica) and not may_be_lent:  # it waits for the lock that the caller has
                raise Unavailable("an earlier step was interrupted, and is being undone: try again")
            return False

        await self._fleet.until(is_settled)

    async def _find(self, replica_id: str | None) -> Replica:
        async def attempt() -> Replica:
            for replica in self._fleet.replicas:
                if replica.ready and replica.bridge_file:
                    if replica_id not in (None, replica.id):
                        raise Unavailable(
                            f"{replica_id} was lost: attach again, for the latest version"
                        )
                    return replica
            raise Disconnected("the replica with shared_weights is not ready")

        if not self._sharing:
            raise InvalidRequest("no pool has shared_weights")
        return await retrying(attempt)


def _is_lent(replica: Replica) -> bool:
    return replica.ready and isinstance(replica.weights, Lent)
