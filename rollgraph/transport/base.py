"""What a way of reaching the graph must offer, and how long a lost graph is waited for."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol, TypeVar

from rollgraph.errors import Unavailable
from rollgraph.protocol.wire import HEALTH, Disconnected, Rep, Req, Route

RECONNECT_S = 60.0
MAX_SENDS = 4  # of one request to a router that answers, with no progress in between

T = TypeVar("T")


class Transport(Protocol):
    """Raises `Disconnected` when the other side goes away, and only rollgraph's errors."""

    url: str | None

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep: ...

    def stream(self, route: Route[Req, Rep], request: Req) -> AsyncGenerator[Rep, None]:
        """Closing the generator cancels the call."""

    def to(self, listed: str) -> "Transport":
        """The way to one of the config's `models`. It closes with this one."""

    async def close(self) -> None: ...


class Resends:
    """Says when a request that the router lost may be sent again, and when it may not."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lost = 0

    def note_progress(self) -> None:
        self._lost = 0

    async def wait(self, cause: Disconnected) -> None:
        """Returns once the router answers again. So an outage of any length costs one send."""
        self._lost += 1
        if self._lost == MAX_SENDS:
            raise Unavailable(
                f"the request was lost {MAX_SENDS} times with no progress. It may be what stops "
                f"the router, or a proxy may be cutting it. The last time: {cause}"
            ) from None
        await _reconnect(lambda: self._transport.call(HEALTH, None), cause)


async def resending(transport: Transport, attempt: Callable[[], Awaitable[T]]) -> T:
    """Like `retrying`, for a request to the router that a user wrote."""
    resends = Resends(transport)
    while True:
        try:
            return await attempt()
        except Disconnected as cause:
            await resends.wait(cause)


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Run `attempt` again while a part of the graph restarts. It must be safe to repeat."""
    try:
        return await attempt()
    except Disconnected as cause:
        return await _reconnect(attempt, cause)


async def _reconnect(attempt: Callable[[], Awaitable[T]], cause: Disconnected) -> T:
    give_up_at = time.monotonic() + RECONNECT_S - cause.silent_s
    pause_s = 0.05
    while True:
        await asyncio.sleep(pause_s)
        pause_s = min(1.0, pause_s * 2)
        try:
            return await attempt()
        except Disconnected as error:
            if time.monotonic() > give_up_at:
                raise Unavailable(f"{error} (tried for {RECONNECT_S:.0f} s)") from None
