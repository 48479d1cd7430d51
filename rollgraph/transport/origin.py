"""Tells the graph who sends a request, without each caller having to say so."""

from collections.abc import AsyncGenerator

from rollgraph.protocol.wire import Rep, Req, Route, WithOrigin
from rollgraph.transport.base import Transport


class FromRun:
    """A transport whose requests name the run of the graph that the client connected to.

    After a restart, the graph can then go on with the weights that this client had.
    """

    def __init__(self, transport: Transport, run: str) -> None:
        self.url = transport.url
        self._transport = transport
        self._run = run

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep:
        return await self._transport.call(route, self._stamped(request))

    def stream(self, route: Route[Req, Rep], request: Req) -> AsyncGenerator[Rep, None]:
        return self._transport.stream(route, self._stamped(request))

    def to(self, listed: str) -> "FromRun":
        return FromRun(self._transport.to(listed), self._run)

    async def close(self) -> None:
        await self._transport.close()

    def _stamped(self, request: Req) -> Req:
        if isinstance(request, WithOrigin):
            request.run = self._run
        return request
