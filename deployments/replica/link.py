"""A replica's link to the router: commands come in on one stream, and reports go out as calls.

Serve cannot address one replica, so the replica opens the stream. One that loses its router drops
its work and attaches again.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable

from deployments.protocol import (
    Ack,
    Command,
    ReplicaInfo,
    Report,
    ResetPrefixCache,
    RouterApi,
    WeightsCommand,
)
from deployments.replica.engine_loop import EngineLoop
from rollgraph.errors import RollgraphError
from weights.api import Catalog

REPORT_GAP_S = 0.03  # a call costs far more than a token, so reports are coalesced
BUSY_REPORT_S = 1.5
MAX_UNSENT_S = 2.0  # the most generation that a crash loses; it must exceed `outputs.QUIET_S`
IDLE_REPORT_S = 5.0
REATTACH_S = 0.2


class RouterLink:
    """Owns the connection, the timing of reports, and the commands that are being carried out."""

    def __init__(
        self, router: RouterApi, info: Callable[[], ReplicaInfo], hang_timeout_s: float
    ) -> None:
        self.pool_keeps_failing = asyncio.Event()
        self.on_catalog: Callable[[Catalog], None] | None = None
        self._router = router
        self._info = info
        self._idle_s = min(IDLE_REPORT_S, hang_timeout_s / 4)
        self._loop = asyncio.get_running_loop()
        self._report_due = asyncio.Event()
        self._engine_loop: EngineLoop | None = None
        self._serving = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._changing_weights = asyncio.Lock()

    def serve(
        self, engine_loop: EngineLoop, change_weights: Callable[[WeightsCommand], Awaitable[Ack]]
    ) -> None:
        """Begin to pass commands on. Until now the link has only reported on the start."""
        self._engine_loop = engine_loop
        self._change_weights = change_weights
        self._serving.set()

    def report_soon(self) -> None:
        """Any thread may call this."""
        if not self._report_due.is_set():
            self._loop.call_soon_threadsafe(self._report_due.set)

    async def run(self) -> None:
        """Stay attached until the replica drains."""
        while self._info().state != "draining":
            with contextlib.suppress(RollgraphError):
                await self._attach(uuid.uuid4().hex)
            if self._engine_loop:  # the router has given this work to others by now
                self._engine_loop.preempt_all()
            await asyncio.sleep(REATTACH_S)

    async def _attach(self, connection_id: str) -> None:
        attached = asyncio.Event()
        acks: dict[int, Ack] = {}  # unsent; command ids mean nothing on another connection
        tasks = [
            asyncio.create_task(self._read_commands(connection_id, attached, acks)),
            asyncio.create_task(self._send_reports(connection_id, attached, acks)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(_retrieve_error)

    async def _read_commands(
        self, connection_id: str, attached: asyncio.Event, acks: dict[int, Ack]
    ) -> None:
        async with contextlib.aclosing(self._router.attach(connection_id, self._info())) as stream:
            async for commands in stream:
                attached.set()
                await self._serving.wait()
                assert self._engine_loop
                self._engine_loop.obey(commands)
                if commands.catalog and self.on_catalog:
                    self.on_catalog(commands.catalog)
                for id, command in commands.acknowledged.items():
                    task = asyncio.create_task(self._carry_out(id, command, acks))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

    async def _carry_out(self, id: int, command: Command, acks: dict[int, Ack]) -> None:
        """This outlives its connection, so that weights are never left half changed."""
        assert self._engine_loop
        if isinstance(command, ResetPrefixCache):
            emptied = await asyncio.wrap_future(self._engine_loop.reset_prefix_cache())
            ack = Ack() if emptied else Ack("running work uses the cache")
        else:
            async with self._changing_weights:
                ack = await self._change_weights(command)
        acks[id] = ack
        self.report_soon()

    async def _send_reports(
        self, connection_id: str, attached: asyncio.Event, acks: dict[int, Ack]
    ) -> None:
        await attached.wait()
        while True:
            self._report_due.clear()
            began = time.monotonic()
            info = self._info()
            progress, loading_share = [], 0.0
            if self._engine_loop:
                progress = self._engine_loop.outputs.take()
                loading_share = self._engine_loop.outputs.loading_share()
            report = Report(connection_id, info, progress, dict(acks), loading_share)
            acks.clear()
            if await self._router.report(report):
                self.pool_keeps_failing.set()
            if info.state == "draining":
                return
            await self._wait_after_report(began)

    async def _wait_after_report(self, began: float) -> None:
        """The next one goes when it is asked for, or else on a beat that is faster under load."""
        await asyncio.sleep(began + REPORT_GAP_S - time.monotonic())
        while time.monotonic() - began < self._idle_s:
            unsent_s = self._engine_loop.outputs.unsent_s() if self._engine_loop else 0.0
            with contextlib.suppress(TimeoutError):
                # Not `wait_for`, which loses a cancellation that comes together with the event.
                async with asyncio.timeout(
                    min(self._idle_s, BUSY_REPORT_S, MAX_UNSENT_S - unsent_s)
                ):
                    await self._report_due.wait()
            if self._report_due.is_set() or (self._engine_loop and self._engine_loop.outputs):
                return


def _retrieve_error(task: asyncio.Task[None]) -> None:
    """A call to a dead router may fail while it is being cancelled, and asyncio would log that."""
    if not task.cancelled():
        task.exception()
