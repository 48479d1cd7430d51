"""What a way of reaching the graph must offer, and how long a lost graph is waited for."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol, TypeVar

from rollgraph._wire import Disconnected, Rep, Req, Route
from rollgraph.errors import Unavailable

RECONNECT_S = 60.0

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


class Patience:
    """Paces the attempts to reach a graph that has gone away, and ends them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._give_up_at: float | None = None
        self._pause_s = 0.05

    async def wait(self, cause: Disconnected) -> None:
        self._give_up_at = self._give_up_at or time.monotonic() + RECONNECT_S
        if time.monotonic() > self._give_up_at:
            raise Unavailable(f"{cause} (tried for {RECONNECT_S:.0f} s)") from None
        await asyncio.sleep(self._pause_s)
        self._pause_s = min(1.0, self._pause_s * 2)


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Run `attempt` again while a part of the graph restarts. It must be safe to repeat."""
    patience = Patience()
    while True:
        try:
            return await attempt()
        except Disconnected as cause:
            await patience.wait(cause)
