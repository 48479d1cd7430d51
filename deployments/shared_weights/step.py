"""Holds generation while a trainer steps the weights that it shares with a replica.

New calls wait before they pick a version, so that they get the new one. Accepted work ends first,
unless it follows updates: that is held, and goes on under the new version.
"""

import asyncio

from deployments.protocol import ASLEEP, LENT, ReplicaInfo
from deployments.router.fleet.fleet import Fleet
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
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
        replica, info = await retrying(lambda: self._find(request.replica))
        if request.mode is None:
            await self._settled(replica, may_be_lent=True)
        else:
            if request.id != self._step_id:  # else it has come twice
                await self._settled(replica, may_be_lent=False)
                self._step = asyncio.create_task(self._hold(replica, request.mode == "abort"))
                self._step_id = request.id
            while replica.base != LENT and self._in_step:
                await asyncio.sleep(POLL_S)
            if replica.base != LENT or not replica.tags:
                raise Unavailable(f"{replica.id} was lost before the step began")
        _, info = await retrying(lambda: self._find(info.id))
        version = info.base if self._sharing == "announced" else None
        return Loan(info.id, str(info.bridge_file), version)

    async def _find(self, replica_id: str | None) -> tuple[ReplicaState, ReplicaInfo]:
        replicas = {
            replica.id: replica for replica in self._scheduler.replicas.values() if replica.tags
        }
        for info in self._fleet.ready_replicas():
            if info.bridge_file and replica_id in (None, info.id):
                return replicas[info.id], info
            if info.bridge_file:
                raise Unavailable(f"{replica_id} was lost: attach again, for the latest version")
        raise Disconnected("the replica with shared_weights is not ready")

    @property
    def _in_step(self) -> bool:
        return bool(self._step and not self._step.done())

    async def _settled(self, replica: ReplicaState, may_be_lent: bool) -> None:
        weight_sync = self._fleet.weight_sync
        while replica.tags and (
            self._in_step or replica.changing or replica.base not in (weight_sync.latest, ASLEEP)
        ):
            if replica.failed_base == weight_sync.latest:
                raise Unavailable(f"{replica.id} could not load the latest version")
            if (
                replica.base == LENT and not may_be_lent
            ):  # it waits for the lock that the caller has
                raise Unavailable("an earlier step was interrupted, and is being undone: try again")
            await asyncio.sleep(POLL_S)

    async def _hold(self, replica: ReplicaState, abort: bool) -> None:
        scheduler, rollouts = self._scheduler, self._rollouts
        async with rollouts.held(abort):
            while replica.tags and (
                replica.samples
                or replica.changing
                or not all(map(scheduler.is_paused, scheduler.requests))
            ):
                await asyncio.sleep(POLL_S)
            self._fleet.weight_sync.order(replica, LENT)
            self._fleet.dispatch()
            while replica.tags and (replica.changing or replica.base == LENT):
                await asyncio.sleep(POLL_S)
