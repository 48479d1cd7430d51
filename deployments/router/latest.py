"""Gives accepted requests the latest version of their policy.

Two kinds want it: those that waited at the gate, and those with `on_update="switch"`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from deployments.router.fleet.fleet import Fleet
from deployments.router.leases import Lease, Leases
from deployments.router.request import Request
from deployments.router.scheduling.scheduler import Scheduler
from rollgraph.errors import RollgraphError


class LatestVersions:
    """Owns the task that keeps those requests up to date."""

    def __init__(self, scheduler: Scheduler, fleet: Fleet, leases: Leases) -> None:
        self._scheduler = scheduler
        self._fleet = fleet
        self._leases = leases
        self._behind = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lease(self, requests: list[Request]) -> AsyncIterator[Lease]:
        """Asks again if the gate opened meanwhile: the answers may predate a publish behind it."""
        gate = self._scheduler.gate
        while True:
            times_opened = gate.times_opened
            async with self._leases.lease(one.spec.wanted_version for one in requests) as lease:
                if gate.times_opened == times_opened:
                    yield lease
                    return

    def check(self, requests: Iterable[Request]) -> None:
        """`requests` have just been given their versions, or there is a new catalog."""
        for request in filter(self._wants_latest, requests):
            if self._fleet.latest.get(request.version.policy, 0) > request.version.number:
                self._behind.set()

    async def keep_up(self) -> None:
        while await self._behind.wait():
            self._behind.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        requests = list(filter(self._wants_latest, self._scheduler.requests))
        try:
            async with self.lease(requests) as lease:
                for request in filter(self._wants_latest, requests):
                    self._switch(request, lease)
        except RollgraphError as error:
            for request in filter(self._wants_latest, requests):
                self._cannot_switch(request, error)
        self._fleet.dispatch()

    def _wants_latest(self, request: Request) -> bool:
        if request.has_version:
            return request.follows_updates and request.unfinished > 0
        return request.unfinished > 0 and not self._scheduler.gate.is_closed(request.version.policy)

    def _switch(self, request: Request, lease: Lease) -> None:
        answer = lease.answers[request.spec.wanted_version]
        if isinstance(answer, RollgraphError):
            self._cannot_switch(request, answer)
        elif answer.number > request.version.number:
            is_first = not request.has_version
            self._leases.hold(request, lease)
            self._scheduler.switch(request, answer, lease.bases[answer])
            if is_first:
                request.caller.accepted(request)
            self.check([request])  # a newer version may have come while the actor answered

    def _cannot_switch(self, request: Request, error: RollgraphError) -> None:
        """A request that has a version goes on with it, until the next catalog."""
        if not request.has_version:
            self._scheduler.fail(request, error)
