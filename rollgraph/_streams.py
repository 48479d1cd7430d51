"""Streams between the graph's processes, carried by long polls.

Ray's own streams will not do. A generator that ends blocks its whole actor until its reader has
acknowledged it, so one frozen trainer or replica would stop the router. Nor does Ray cancel a
stream whose reader was killed.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from rollgraph._wire import Disconnected
from rollgraph.errors import RollgraphError

PULSE_S = 1.0


@dataclass(frozen=True)
class Opening:
    """`pulse` is an object of the reader's. It dies with its owner, and so tells us."""

    method: str
    args: tuple[Any, ...]
    pulse: "ray.ObjectRef[None]"


@dataclass
class _Stream:
    pulse: "ray.ObjectRef[None]"
    unread: asyncio.Queue[Any] = field(default_factory=lambda: asyncio.Queue(1))
    pump: asyncio.Task[None] = field(init=False)
    reader_died: bool = False


_current: ContextVar[_Stream | None] = ContextVar("stream", default=None)


def reader_died() -> bool:
    """For a generator that is being closed: whether its reader died, and did not hang up."""
    return bool((stream := _current.get()) and stream.reader_died)


class Streaming:
    """A base for deployments. `Remote.stream` reads any of their async generator methods."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._watchers: dict[ray.ObjectRef[None], asyncio.Task[None]] = {}
        self._hung_up: deque[str] = deque(maxlen=4096)  # a goodbye may overtake its opening

    async def poll(self, id: str, opening: Opening | None) -> tuple[list[Any], bool]:
        """The next item, if there is one, and whether the stream has ended."""
        if opening and id not in self._hung_up:
            self._open_stream(id, opening)
        if (stream := self._streams.get(id)) is None:
            return [Disconnected("a part of the graph restarted during the call")], True
        reading = asyncio.ensure_future(stream.unread.get())
        try:
            await asyncio.wait([reading, stream.pump], return_when=asyncio.FIRST_COMPLETED)
            items = [reading.result()] if reading.done() else []
        finally:
            reading.cancel()
        if ended := stream.pump.done() and stream.unread.empty():
            self._streams.pop(id, None)
            if not stream.pump.cancelled():
                stream.pump.result()
        return items, ended

    async def hang_up(self, id: str) -> None:
        if stream := self._streams.pop(id, None):
            stream.pump.cancel()
        else:
            self._hung_up.append(id)

    def _open_stream(self, id: str, opening: Opening) -> None:
        self._streams[id] = stream = _Stream(opening.pulse)
        items = getattr(self, opening.method)(*opening.args)
        stream.pump = asyncio.create_task(_pump(items, stream), context=Context())
        if opening.pulse not in self._watchers:
            self._watchers[opening.pulse] = asyncio.create_task(self._watch(opening.pulse))

    async def _watch(self, pulse: "ray.ObjectRef[None]") -> None:
        def its_streams() -> list[str]:
            return [id for id, stream in self._streams.items() if stream.pulse == pulse]

        with contextlib.suppress(RayError):
            while its_streams():
                await asyncio.sleep(PULSE_S)
                await pulse
        del self._watchers[pulse]
        for id in its_streams():
            self._streams[id].reader_died = True
            await self.hang_up(id)


async def _pump(items: AsyncGenerator[Any, None], stream: _Stream) -> None:
    """Runs one item ahead of the reader, so that news gathers into few messages."""
    _current.set(stream)
    try:
        async with contextlib.aclosing(items):
            async for item in items:
                await stream.unread.put(item)
    except RollgraphError as error:
        await stream.unread.put(error)
