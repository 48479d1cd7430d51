"""`submit`: futures of single groups, sent together when they come close in time."""

import asyncio
import concurrent.futures
import contextlib
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollgraph.client.call import Call
from rollgraph.errors import Unavailable
from rollgraph.process.forks import check_same_process
from rollgraph.protocol.wire import PromptRequest
from rollgraph.transport.base import Transport
from rollgraph.types import Group

GATHER_S = 0.003
MAX_PROMPTS_PER_CALL = 256


class AsyncGroupFuture(asyncio.Future[Group]):
    """A future of one group. Cancelling it drops the work."""

    def __init__(self) -> None:
        super().__init__()
        self._aborting: asyncio.Future[None] = self.get_loop().create_future()
        self.add_done_callback(lambda _: self._ask_to_abort() if self.cancelled() else None)

    async def abort(self) -> Group:
        """Stop now, and return the group as far as it got."""
        self._ask_to_abort()
        return await self

    def _ask_to_abort(self) -> None:
        if not self._aborting.done():
            self._aborting.set_result(None)


class GroupFuture(concurrent.futures.Future[Group]):
    """A future of one group. Cancelling it drops the work."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self._owner = os.getpid()

    def result(self, timeout: float | None = None) -> Group:
        if not self.done():
            check_same_process(self._owner, "this future")
        return super().result(timeout)

    def abort(self) -> Group:
        """Stop now, and return the group as far as it got."""
        if not self.done():
            self._loop.call_soon_threadsafe(lambda: self._inner._ask_to_abort())
        return self.result()

    def _follow(self, inner: AsyncGroupFuture) -> None:
        self._inner = inner
        inner.add_done_callback(self._settle)
        self.add_done_callback(self._pass_on_cancel)

    def _pass_on_cancel(self, _: object) -> None:
        if self.cancelled():
            self._loop.call_soon_threadsafe(self._inner.cancel)

    def _settle(self, inner: asyncio.Future[Group]) -> None:
        error = None if inner.cancelled() else inner.exception()
        if not self.set_running_or_notify_cancel():
            return
        if error:
            self.set_exception(error)
        else:
            self.set_result(inner.result())


@dataclass
class _Submission:
    request: PromptRequest
    metadata: Any
    future: AsyncGroupFuture = field(default_factory=AsyncGroupFuture)


class Submitter:
    """Owns the calls that carry submissions. Each keeps its own seed, and a bad one fails alone."""

    def __init__(self) -> None:
        self._gathered: dict[Transport, list[_Submission]] = {}
        self._tasks: dict[asyncio.Task[None], list[_Submission]] = {}

    def submit(
        self, transport: Transport, request: PromptRequest, metadata: Any
    ) -> AsyncGroupFuture:
        if not (batch := self._gathered.get(transport)) or len(batch) == MAX_PROMPTS_PER_CALL:
            batch = self._gathered[transport] = []
            self._tasks[task := asyncio.create_task(self._send(transport, batch))] = batch
            task.add_done_callback(self._tasks.pop)
        request.index = len(batch)
        batch.append(_Submission(request, metadata))
        return batch[-1].future

    async def close(self) -> None:
        for task, batch in self._tasks.items():
            task.cancel()
            _fail(batch, Unavailable("the client was closed"))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _send(self, transport: Transport, batch: list[_Submission]) -> None:
        await asyncio.sleep(GATHER_S)
        if batch is self._gathered.get(transport):
            del self._gathered[transport]
        call = Call(transport, [item.request for item in batch], independent=True)
        for index, item in enumerate(batch):
            item.future._aborting.add_done_callback(partial(_abort, call, index))
        try:
            async with contextlib.aclosing(call.updates()) as updates:
                async for update in updates:
                    for group in update.groups:
                        item = batch[group.index]
                        group.index, group.metadata = 0, item.metadata
                        if not item.future.done():
                            item.future.set_result(group)
                    for index, failure in update.failures.items():
                        _fail([batch[index]], failure.error())
        except Exception as error:
            _fail(batch, error)


def _abort(call: Call, index: int, _: object) -> None:
    call.abort(index)


def _fail(batch: list[_Submission], error: Exception) -> None:
    for item in batch:
        if not item.future.done():
            item.future.set_exception(error)
