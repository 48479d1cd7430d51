"""Holds generation while a trainer steps the weights that it shares with a replica.

New calls wait before they pick a version, so that they get the new one. Accepted work ends first,
unless it follows updates: that is held, and goes on under the new version.
"""

import asyncio

from deployments.protocol import ASLEEP, LENT, ReplicaInfo
from deployments.router.fleet.fleet import Fleet
from deployments.router.scheduling.scheduler import ReplicaState, Scheduler
from deployments.router.service import RolloutService
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, Unavailable
from rollgraph.protocol.wire import Disconnected, LendRequest, Loan
from rollgraph.transport.base import retrying

POLL_S = 0.005


class SharedStep:
    def __init__(
        self, settings: GraphSettings, scheduler: Scheduler, fleet: Fleet, rollouts: RolloutService
    ) -> None:
        self._sharing = settings.sharing
        self._scheduler, self._fleet, self._rollouts = scheduler, fleet, rollouts
        self._step: asyncio.Task[None] | None = None
        self._step_id: str | None = None

    async def lend(self, request: LendRequest) -> Loan:
        if not self._sharing:
            raise InvalidRequest("no pool has shared_weights")
        if request.mode and self._sharing == "unannounced":
            raise InvalidRequest("step needs shared_weights: announced")
        seat, info = await retrying(lambda: self._find(request.replica))
        if request.mode is None:
            await self._settled(seat, may_be_lent=True)
        else:
            if request.id != self._step_id:  # else it has come twice
                await self._settled(seat, may_be_lent=False)
                self._step = asyncio.create_task(self._hold(seat, request.mode == "abort"))
                self._step_id = request.id
            while seat.base != LENT and self._in_step:
                await asyncio.sleep(POLL_S)
            if seat.base != LENT or not seat.tags:
                raise Unavailable(f"{seat.replica} was lost before the step began")
        _, info = await retrying(lambda: self._find(info.id))
        version = info.base if self._sharing == "announced" else None
        return Loan(info.id, str(info.bridge_file), version)

    async def _find(self, replica: str | None) -> tuple[ReplicaState, ReplicaInfo]:
        seats = {seat.replica: seat for seat in self._scheduler.seats.values() if seat.tags}
        for info in self._fleet.ready_replicas():
            if info.bridge_file and replica in (None, info.id):
                return seats[info.id], info
            if info.bridge_file:
                raise Unavailable(f"{replica} was lost: attach again, for the latest version")
        raise Disconnected("the replica with shared_weights is not ready")

    @property
    def _in_step(self) -> bool:
        return bool(self._step and not self._step.done())

    async def _settled(self, seat: ReplicaState, may_be_lent: bool) -> None:
        weight_sync = self._fleet.weight_sync
        while seat.tags and (
            self._in_step or seat.changing or seat.base not in (weight_sync.latest, ASLEEP)
        ):
            if seat.failed_base == weight_sync.latest:
                raise Unavailable(f"{seat.replica} could not load the latest version")
            if seat.base == LENT and not may_be_lent:  # it waits for the lock that the caller has
                raise Unavailable("an earlier step was interrupted, and is being undone: try again")
            await asyncio.sleep(POLL_S)

    async def _hold(self, seat: ReplicaState, abort: bool) -> None:
        scheduler, rollouts = self._scheduler, self._rollouts
        async with rollouts.held(abort):
            while seat.tags and (
                seat.units or seat.changing or not all(map(scheduler.is_paused, scheduler.jobs))
            ):
                await asyncio.sleep(POLL_S)
            self._fleet.weight_sync.order(seat, LENT)
            self._fleet.dispatch()
            while seat.tags and (seat.changing or seat.base == LENT):
                await asyncio.sleep(POLL_S)
