"""Streams between the graph's processes, carried by long polls.

Ray's own streams will not do. A generator that ends blocks its whole actor until its reader has
acknowledged it, so one frozen trainer or replica would stop the router. Nor does Ray cancel a
stream whose reader was killed. And one poll serves many streams, so that busy ones share calls.
"""

import asyncio
import contextlib
import copy
import functools
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from rollgraph.errors import RollgraphError
from rollgraph.protocol.wire import Disconnected
from rollgraph.transport.links import Listener, Ticket

LIVENESS_CHECK_S = 1.0
MAX_ASKS = 256  # in one poll
GATHER_S, MAX_GATHER_S = 0.0001, 0.005  # before a poll, for each stream that is waiting

PollRequest = dict[str, "Opening | None"]
"""Streams whose next item is wanted, by id."""
PollResult = tuple[list[Any], bool]
"""A stream's next item, if there is one, and whether it has ended."""


@dataclass(frozen=True)
class Opening:
    """`liveness_ref` is an object of the reader's. It dies with its owner, and so tells us."""

    method: str
    args: tuple[Any, ...]
    liveness_ref: Awaitable[None]


@dataclass
class _Stream:
    liveness_ref: Awaitable[None]
    unread: asyncio.Queue[Any] = field(default_factory=lambda: asyncio.Queue(1))
    pump: asyncio.Task[None] = field(init=False)
    stirred: asyncio.Event = field(default_factory=asyncio.Event)  # that of its latest poll
    broken: bool = False  # a poll failed, and its reader is alive


_current: ContextVar[_Stream | None] = ContextVar("stream", default=None)


def link_broke() -> bool:
    """For a generator that has ended: whether it was closed because a poll of it failed."""
    stream = _current.get()
    return bool(stream and stream.broken)


async def reader_died() -> bool:
    """For a generator that has ended: whether its reader is dead, so that items may be lost."""
    if stream := _current.get():
        await asyncio.sleep(2 * LIVENESS_CHECK_S)  # for the news of a death to arrive
        try:
            await stream.liveness_ref
        except RayError:
            return True
    return False


class Endpoint:
    """A base for deployments. Every call from another process comes in through `invoke`."""

    async def invoke(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self, method)(*args)
        except RollgraphError as error:
            return error  # The caller raises it. Serve would log a traceback for a raised one.

    async def open_link(self, liveness_ref: list[Awaitable[None]]) -> Ticket:
        """The reference is in a list, so that Ray passes it and not its value."""
        return await self._listener.ticket(*liveness_ref)

    async def collect(self, link: bytes, call: int) -> Any:
        return self._listener.collect(link, call)

    @functools.cached_property
    def _listener(self) -> Listener:
        return Listener(self._invoke_by_link, ray.util.get_node_ip_address())

    async def _invoke_by_link(self, method: str, *args: Any) -> Any:
        try:
            return await self.invoke(method, *args)
        except Exception as error:
            logging.getLogger("rollgraph").exception("a call failed")
            return RollgraphError(f"rollgraph failed: {error!r}")


class Streaming(Endpoint):
    """A deployment whose async generator methods `Remote.stream` can read."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._watchers: dict[Awaitable[None], asyncio.Task[None]] = {}
        self._hung_up: deque[str] = deque(maxlen=4096)  # a goodbye may overtake its opening

    async def poll(self, asks: PollRequest) -> dict[str, PollResult]:
        """Waits until any of the streams has news."""
        stirred = asyncio.Event()
        for id, opening in asks.items():
            if opening and id not in self._hung_up:
                self._open_stream(id, opening)
            if id in self._streams:
                self._streams[id].stirred = stirred
        while not (found := {id: news for id in asks if (news := self._take(id))}):
            await stirred.wait()
            stirred.clear()
        return found

    async def hang_up(self, id: str, broken: bool = False) -> None:
        if stream := self._streams.pop(id, None):
            stream.broken = broken
            stream.pump.cancel()
        else:
            self._hung_up.append(id)

    def _take(self, id: str) -> PollResult | None:
        if (stream := self._streams.get(id)) is None:
            return [Disconnected("a part of the graph restarted during the call")], True
        items = [] if stream.unread.empty() else [stream.unread.get_nowait()]
        if ended := stream.pump.done():
            del self._streams[id]
        return (items, ended) if items or ended else None

    def _open_stream(self, id: str, opening: Opening) -> None:
        self._streams[id] = stream = _Stream(opening.liveness_ref)
        items = getattr(self, opening.method)(*opening.args)
        stream.pump = asyncio.create_task(_pump(items, stream), context=Context())
        stream.pump.add_done_callback(lambda _: stream.stirred.set())
        if opening.liveness_ref not in self._watchers:
            self._watchers[opening.liveness_ref] = asyncio.create_task(
                self._watch(opening.liveness_ref)
            )

    async def _watch(self, liveness_ref: Awaitable[None]) -> None:
        def its_streams() -> list[str]:
            return [
                id for id, stream in self._streams.items() if stream.liveness_ref == liveness_ref
            ]

        with contextlib.suppress(RayError):
            while its_streams():
                await asyncio.sleep(LIVENESS_CHECK_S)
                await liveness_ref
        del self._watchers[liveness_ref]
        for id in its_streams():
            await self.hang_up(id)


async def _pump(items: AsyncGenerator[Any, None], stream: _Stream) -> None:
    """Runs one item ahead of the reader, so that news gathers into few messages."""
    _current.set(stream)
    try:
        async with contextlib.aclosing(items):
            async for item in items:
                await stream.unread.put(item)
                stream.stirred.set()
    except RollgraphError as error:
        await stream.unread.put(error)
    except Exception as error:  # a bug, which must not end the other streams of its poll
        logging.getLogger("rollgraph").exception("a stream failed")
        await stream.unread.put(RollgraphError(f"rollgraph failed: {error!r}"))


class Poller:
    """The reading side, for all of one process's streams from one deployment."""

    def __init__(self, poll: Callable[[PollRequest], Awaitable[dict[str, PollResult]]]) -> None:
        self._poll = poll
        self._waiting: dict[str, asyncio.Future[PollResult]] = {}
        self._gathered: PollRequest = {}
        self._tasks: dict[asyncio.Task[None], PollRequest] = {}

    async def next(self, id: str, opening: Opening | None) -> PollResult:
        """Raises if the poll fails. The other side may then still have the stream open."""
        future: asyncio.Future[PollResult] = asyncio.get_running_loop().create_future()
        self._waiting[id] = future
        self._ask(id, opening)
        try:
            return await future
        finally:
            del self._waiting[id]
            for task, asks in self._tasks.items() if future.cancelled() else ():
                if asks is self._gathered:
                    asks.pop(id, None)
                if self._waiting.keys().isdisjoint(asks):
                    task.cancel()

    def _ask(self, id: str, opening: Opening | None) -> None:
        if not 0 < len(self._gathered) < MAX_ASKS:
            self._gathered = {}
            # Outside this request: if that is cancelled, Serve cancels the calls that it made.
            task = asyncio.create_task(self._send(self._gathered), context=Context())
            self._tasks[task] = self._gathered
            task.add_done_callback(self._tasks.pop)
        self._gathered[id] = opening

    async def _send(self, asks: PollRequest) -> None:
        found: dict[str, PollResult] = {}
        failure = None
        await asyncio.sleep(min(MAX_GATHER_S, GATHER_S * (len(self._waiting) - 1)))
        if asks is self._gathered:
            self._gathered = {}
        try:
            found = await self._poll(asks)
        except Exception as error:
            failure = error
        for id in asks:
            if (future := self._waiting.get(id)) is None or future.done():
                continue
            if failure:
                future.set_exception(copy.copy(failure))
            elif id in found:
                future.set_result(found[id])
            else:
                self._ask(id, None)
