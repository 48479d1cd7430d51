"""Calls over a plain connection between two of the cluster's processes.

A call through Serve costs about fifty times the CPU of one on a link. So a caller makes one such
call, for a `Ticket`, and then connects. Only those whom Ray lets call the deployment can have a
ticket, and neither end unpickles anything until the other has shown its half of the secret.
"""

import asyncio
import contextlib
import copyreg
import enum
import hmac
import io
import itertools
import pickle
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from rollgraph.errors import RollgraphError
from rollgraph.protocol.wire import Disconnected

CONNECT_S = 5.0
GREETING_S = 30.0  # the other end's event loop may be busy
KEEPALIVE_S = 10
SECRET_BYTES = 32
LARGE_BUFFER = 4 << 20  # from here on, Ray's object store is faster, and blocks no event loop
READ_AHEAD = 1 << 22

_HEAD = struct.Struct("!BQQ")  # a frame's kind, the number of its call, and the size of its body

_callers_liveness: ContextVar[Awaitable[None]] = ContextVar("callers_liveness")


class _Kind(enum.IntEnum):
    CALL = 1
    CANCEL = 2
    REPLY = 3
    UNREADABLE = 4  # the call has not run
    KEPT = 5  # the call has run, and its reply must be collected through Ray


class NeedsRay(Exception):
    """Only Ray can carry this: it has a reference, a large buffer or what plain pickle refuses."""


class Kept(NamedTuple):
    """In place of a reply that needs Ray. The arguments of `Listener.collect`."""

    link: bytes
    call: int


@dataclass(frozen=True)
class Ticket:
    """Good for one connection."""

    host: str
    port: int
    greeting: bytes = field(repr=False)
    answer: bytes = field(repr=False)


class _Connection:
    """Frames on a socket. Writing never waits, so a frozen peer holds up nobody."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        liveness_ref: Awaitable[None] | None = None,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._liveness_ref = liveness_ref
        self._reducers = {**copyreg.dispatch_table, ray.ObjectRef: self._reduce_reference}
        # A host that vanishes does not close its connections.
        raw = writer.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # the second is macOS's
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEPALIVE_S)

    def pickled(self, message: Any) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5, buffer_callback=_small_buffer)
        pickler.dispatch_table = self._reducers
        try:
            pickler.dump(message)
        except Exception as error:
            raise NeedsRay from error
        return file.getvalue()

    def send(self, kind: _Kind, call: int, body: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(_HEAD.pack(kind, call, len(body)) + body)

    async def frames(self) -> AsyncIterator[tuple[int, int, bytes]]:
        """Until the connection ends."""
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                kind, call, size = _HEAD.unpack(await self._reader.readexactly(_HEAD.size))
                yield kind, call, await self._reader.readexactly(size)

    def close(self) -> None:
        self._writer.close()

    def _reduce_reference(self, reference: Any) -> tuple[Any, ...]:
        """Ray must know who holds a reference. It has been told of this one, with the ticket."""
        if reference is not self._liveness_ref:
            raise NeedsRay
        return _liveness_of_caller, ()


def _liveness_of_caller() -> Awaitable[None]:
    return _callers_liveness.get()


def _small_buffer(buffer: pickle.PickleBuffer) -> bool:
    if memoryview(buffer).nbytes >= LARGE_BUFFER:
        raise NeedsRay
    return True


class _Anchored(asyncio.StreamReaderProtocol):
    """Holds its reader. Else the collector takes a link that nobody closed, and asyncio logs it."""

    def __init__(self) -> None:
        self.reader = asyncio.StreamReader(READ_AHEAD)
        super().__init__(self.reader)


class Link:
    """The caller's end. It belongs to one event loop, and ends with it."""

    def __init__(self, connection: _Connection, deployment: str) -> None:
        self.is_open = True
        self._connection = connection
        self._deployment = deployment
        self._numbers = itertools.count(1)  # 0 is for calls that want no reply
        self._waiting: dict[int, asyncio.Future[tuple[int, bytes]]] = {}
        self._reading = asyncio.create_task(self._read(), context=Context())
        self._reading.add_done_callback(lambda _: self._end())

    @classmethod
    async def open(cls, ticket: Ticket, liveness_ref: Awaitable[None], deployment: str) -> "Link":
        """`liveness_ref` is the one that the ticket was asked for with. Raises `OSError`."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(CONNECT_S):
            transport, protocol = await loop.create_connection(_Anchored, ticket.host, ticket.port)
        reader = protocol.reader
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        try:
            writer.write(ticket.greeting)
            if not hmac.compare_digest(await _read_secret(reader), ticket.answer):
                raise ConnectionError("the ticket was not honoured")
            return cls(_Connection(reader, writer, liveness_ref), deployment)
        except BaseException:
            writer.close()
            raise

    async def call(
        self, method: str, args: tuple[Any, ...], collect: Callable[[Kept], Awaitable[Any]]
    ) -> Any:
        """Raises `NeedsRay` if the call did not run for that reason."""
        if not self.is_open:
            raise self._gone()
        number = next(self._numbers)
        self._connection.send(_Kind.CALL, number, self._connection.pickled((method, *args)))
        self._waiting[number] = future = asyncio.get_running_loop().create_future()
        try:
            kind, body = await future
            if kind == _Kind.KEPT:
                return await collect(Kept(body, number))
        except BaseException:
            self._connection.send(_Kind.CANCEL, number)
            raise
        finally:
            del self._waiting[number]
        if kind == _Kind.UNREADABLE:
            raise NeedsRay
        if isinstance(reply := pickle.loads(body), RollgraphError):
            raise reply
        return reply

    def tell(self, method: str, args: tuple[Any, ...]) -> None:
        self._connection.send(_Kind.CALL, 0, self._connection.pickled((method, *args)))

    async def close(self) -> None:
        self._reading.cancel()
        await asyncio.wait([self._reading])

    async def _read(self) -> None:
        async for kind, number, body in self._connection.frames():
            if (future := self._waiting.get(number)) and not future.done():
                future.set_result((kind, body))

    def _end(self) -> None:
        self.is_open = False
        self._connection.close()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(self._gone())

    def _gone(self) -> Disconnected:
        return Disconnected(f"rollgraph's {self._deployment} went away (its connection closed)")


class Listener:
    """The deployment's end: owns a port on the node's address, and the calls that came by it."""

    def __init__(self, invoke: Callable[..., Awaitable[Any]], host: str) -> None:
        self._invoke = invoke
        self._host = host
        self._server = asyncio.ensure_future(
            asyncio.start_server(self._serve, host, 0, limit=READ_AHEAD)
        )
        self._tickets: dict[bytes, tuple[Ticket, Awaitable[None]]] = {}  # unused, by greeting
        self._kept: dict[bytes, dict[int, Any]] = {}  # by open link, and then by call
        self._tasks: set[asyncio.Task[None]] = set()

    async def ticket(self, liveness_ref: Awaitable[None]) -> Ticket:
        port = (await asyncio.shield(self._server)).sockets[0].getsockname()[1]
        greeting, answer = secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES)
        ticket = Ticket(self._host, port, greeting, answer)
        self._tickets[greeting] = ticket, liveness_ref
        asyncio.get_running_loop().call_later(2 * GREETING_S, self._tickets.pop, greeting, None)
        return ticket

    def collect(self, link: bytes, call: int) -> Any:
        try:
            return self._kept[link].pop(call)
        except KeyError:
            raise Disconnected("a part of the graph restarted during the call") from None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if found := self._tickets.pop(await _read_secret(reader), None):
                ticket, liveness_ref = found
                _callers_liveness.set(liveness_ref)
                writer.write(ticket.answer)
                self._kept[ticket.greeting] = {}
                try:
                    await self._take_calls(_Connection(reader, writer), ticket.greeting)
                finally:
                    del self._kept[ticket.greeting]

    async def _take_calls(self, connection: _Connection, link: bytes) -> None:
        """As on Ray, a call runs to its end if its caller dies."""
        running: dict[int, asyncio.Task[None]] = {}
        kept = self._kept[link]

        async def answer(number: int, message: tuple[Any, ...]) -> None:
            try:
                reply = await self._invoke(*message)
            except asyncio.CancelledError:
                reply = Disconnected("a part of the graph cancelled the call")
            finally:
                running.pop(number, None)
            try:
                connection.send(_Kind.REPLY, number, connection.pickled(reply))
            except NeedsRay:
                kept[number] = reply
                connection.send(_Kind.KEPT, number, link)

        async for kind, number, body in connection.frames():
            if kind == _Kind.CANCEL:
                kept.pop(number, None)
                if task := running.pop(number, None):
                    task.cancel()
                continue
            try:
                message = pickle.loads(body)
            except Exception:  # such as a class from the caller's own script, which Ray can send
                connection.send(_Kind.UNREADABLE, number)
                continue
            running[number] = task = asyncio.create_task(answer(number, message), context=Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            del message, body  # or an idle link would keep its last call in memory


async def _read_secret(reader: asyncio.StreamReader) -> bytes:
    try:
        async with asyncio.timeout(GREETING_S):
            return await reader.readexactly(SECRET_BYTES)
    except asyncio.IncompleteReadError:
        return b""
