"""Decides when to write to the weights actor, since each call costs milliseconds of CPU."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from rollgraph.process.log import get_logger
from weights.disk import uninterrupted

BURST = 5  # saves that may follow each other at once, after a quiet time
REST_S = 10.0  # after a save that failed

logger = get_logger()


class Saver:
    """Owns the time of the next save. With nothing to save, it does not even wake."""

    def __init__(self, save: Callable[[], Awaitable[bool]], every_s: float) -> None:
        """`save` returns False if it is to be tried again."""
        self._save = save
        self._every_s = every_s
        self._allowed_at = -math.inf
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf  # uvloop's handles do not all know their time.
        self._due = asyncio.Event()
        self._saving = asyncio.Lock()

    def soon(self) -> None:
        """At once, as a rule. If it is asked all the time, once in `every_s`."""
        self.within(max(0.0, self._allowed_at - asyncio.get_running_loop().time()))

    def within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        at = loop.time() + seconds
        if self._due.is_set() or (self._timer and self._timer_at <= at):
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_at(at, self._due.set)
        self._timer_at = at

    async def run(self) -> None:
        while True:
            await self._due.wait()
            if not await self.now():
                await asyncio.sleep(REST_S)

    @uninterrupted  # A write that was given up could arrive after a later one.
    async def now(self) -> bool:
        async with self._saving:
            self._due.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            now = asyncio.get_running_loop().time()
            credit = min(max(0.0, now - self._allowed_at), (BURST - 1) * self._every_s)
            self._allowed_at = now + self._every_s - credit
            try:
                is_done = await self._save()
            except Exception:  # Nothing that goes wrong with the record may stop the router.
                logger.exception("the record of the run could not be saved")
                is_done = False
            if not is_done:
                self.within(REST_S)
            return is_done
