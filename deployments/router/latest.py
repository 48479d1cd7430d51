"""Moves the requests with `on_update="switch"` on to each new version of their policy."""

import asyncio
import contextlib
from collections.abc import Iterable

from deployments.router.fleet.fleet import Fleet
from deployments.router.leases import Leases
from deployments.router.request import Request
from deployments.router.scheduling.scheduler import Scheduler
from rollgraph.errors import Unavailable
from weights.adapter import VersionKey


class Followers:
    """Owns the task that keeps those requests up to date."""

    def __init__(self, scheduler: Scheduler, fleet: Fleet, leases: Leases) -> None:
        self._scheduler = scheduler
        self._fleet = fleet
        self._leases = leases
        self._maybe_behind = asyncio.Event()

    def note(self, requests: Iterable[Request]) -> None:
        """`requests` have just been given their versions, or there is a new catalog."""
        latest = self._fleet.latest
        for request in filter(self._follows, requests):
            if latest.get(request.version.policy, 0) > request.version.number:
                self._maybe_behind.set()

    async def keep_following(self) -> None:
        while await self._maybe_behind.wait():
            self._maybe_behind.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        def is_newer(request: Request, version: VersionKey) -> bool:
            return self._follows(request) and version.number > request.version.number

        followers = filter(self._follows, self._scheduler.requests)
        wants = {request: request.spec.wanted_version for request in followers}
        with contextlib.suppress(Unavailable):  # the actor's next catalog brings us back here
            for request, answer in (await self._leases.resolve(wants, is_newer)).items():
                if isinstance(answer, VersionKey) and is_newer(request, answer):
                    self._scheduler.switch(request, answer, self._leases.base_of(request, answer))
        self._fleet.dispatch()

    def _follows(self, request: Request) -> bool:
        return request.follows_updates and request.has_version and request.unfinished > 0
