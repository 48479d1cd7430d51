"""Closes and opens the gate: pauses, sleep, and the hold for an update of the weights in place."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from deployments.router.request import GenerateSpec
from deployments.router.scheduling.gate import Hold, Reason
from deployments.router.service import RolloutService
from rollgraph.transport.base import retrying
from rollgraph.types import PauseMode


class Gatekeeper:
    """Owns the steps round a hold: work drains after it begins, and is let in when it ends."""

    def __init__(self, service: RolloutService) -> None:
        self._service = service
        self._scheduler = service.scheduler
        self._gate = service.scheduler.gate
        self._fleet = service.fleet
        self._leases = service.leases

    async def pause(self, policy: str | None, mode: PauseMode, reason: Reason = "pause") -> None:
        """Returns once nothing of `policy` runs. A graph that is asleep stays asleep."""
        if policy is None and self._gate.asleep:
            reason = "sleep"
        earlier = self._gate.pauses.get(policy)  # the new pause takes its place
        self._scheduler.hold(reason, policy, mode)
        self._scheduler.lift(lambda hold: hold is earlier)
        self._fleet.dispatch()
        await retrying(self._leases.sync)  # a restarted router learns of the pause from there
        await self._fleet.until(
            lambda: self._scheduler.is_idle(policy) or policy not in self._gate.pauses
        )

    async def resume(self, policy: str | None) -> None:
        """Resuming the graph resumes each policy too."""
        await self._lift(lambda hold: hold.reason != "update" and policy in (None, hold.policy))
        await retrying(self._leases.sync)

    async def sleep(self, mode: PauseMode) -> None:
        await self.pause(None, mode, "sleep")
        await self._fleet.until(self._fleet.weight_sync.settled)

    async def wake(self) -> None:
        if self._gate.asleep:
            await self._lift(lambda hold: hold.reason == "sleep")
            await retrying(self._leases.sync)
        await self._fleet.until(self._fleet.weight_sync.settled)

    @contextlib.asynccontextmanager
    async def closed_for_update(self, abort: bool) -> AsyncIterator[Callable[[], bool]]:
        """Accepted work runs to its end or is aborted, unless it follows updates: that is kept.

        It yields a test of whether the work has drained.
        """
        own = self._scheduler.hold("update", None, "wait")
        if abort:
            requests = [one for one in self._scheduler.requests if not one.follows_updates]
            generations = [one for one in requests if isinstance(one.spec, GenerateSpec)]
            self._service.end(generations, "abort")
        self._fleet.dispatch()
        try:
            yield self._scheduler.is_idle
        finally:
            await self._lift(lambda hold: hold is own)

    async def _lift(self, which: Callable[[Hold], bool]) -> None:
        latest = self._service.latest
        await latest.catch_up()  # kept work goes on under what was published meanwhile
        self._scheduler.lift(which)
        await asyncio.shield(latest.catch_up())  # the hold is over even if this caller leaves
