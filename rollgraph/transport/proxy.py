"""Runs in Serve's proxy, and passes small HTTP requests to the ingress over links.

Serve's own way takes a stream and two more actor calls for each request, which is more CPU than
the rest of the graph needs. The proxy calls `middlewares` if its environment has `PROXY_ENV`.
Without that, the graph works the same, at the higher cost.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Awaitable
from contextvars import Context
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rollgraph.errors import RollgraphError
from rollgraph.process.memory import keep_freed_memory
from rollgraph.transport import private_api
from rollgraph.transport.links import GREETING_S, Kept, Link, Ticket
from rollgraph.transport.runtime import Remote
from rollgraph.transport.serve import ServeRuntime, try_link

INGRESS = "ingress"
OUR_ROUTE = "/rpc/{method}"  # with that name, it tells a graph from Serve's other applications
MAX_BODY = 1 << 20  # a larger one goes Serve's way, where the ingress can refuse it unread
LOOK_AGAIN_S = 10.0  # for ingress replicas, while there are requests
LOOK_SOON_S = 1.0  # the same, when no link is open


def middlewares() -> list[Middleware]:
    keep_freed_memory()  # Serve copies an upload several times on its way through the proxy.
    return [Middleware(private_api.around_proxy, Relay)]


class Relay:
    """Leaves to Serve whatever is not for a rollgraph ingress, or cannot go over a link."""

    def __init__(self, proxy: private_api.Proxy) -> None:
        self._proxy = proxy
        self._by_app: dict[str, _Replicas] = defaultdict(_Replicas)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_small = scope["type"] == "http" and _has_small_body(scope)
        if is_small and (route := self._proxy.route(scope)):
            root_path, handle, patterns = route
            is_ours = handle.deployment_name == INGRESS and OUR_ROUTE in patterns
            if is_ours and (ingress := self._by_app[handle.app_name].least_busy(handle)):
                with self._proxy.ongoing_request():
                    return await ingress.relay({**scope, "root_path": root_path}, receive, send)
        app: ASGIApp = self._proxy.app
        await app(scope, receive, send)


def _has_small_body(scope: Scope) -> bool:
    headers = dict(scope["headers"])
    length = headers.get(b"content-length", b"0")
    return b"transfer-encoding" not in headers and length.isdigit() and int(length) <= MAX_BODY


class _Ingress(Remote):
    """One replica of the ingress. A request stays with it from start to end."""

    def __init__(self, link: Link, liveness_ref: Awaitable[None]) -> None:
        super().__init__(ServeRuntime())
        self.link = link
        self.open_requests = 0
        self.last_used = 0.0
        self._liveness_ref = liveness_ref
        self._untold: list[tuple[str, tuple[Any, ...]]] = []
        self._is_retired = False

    async def retire(self) -> None:
        """It gets no more requests. Its link closes when those that it has are answered."""
        self._is_retired = True
        if not self.open_requests:
            await self.link.close()

    def relink(self, link: Link) -> None:
        """The replica has outlived its link, and must learn which requests ended with that."""
        self.link = link
        while self._untold:
            link.tell(*self._untold.pop())

    async def call(self, method: str, *args: Any) -> Any:
        return await self.link.call(method, args, _nothing_is_kept)

    def tell(self, method: str, *args: Any) -> None:
        if self.link.is_open:
            self.link.tell(method, args)
        else:
            self._untold.append((method, args))

    async def relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.open_requests += 1
        self.last_used = time.monotonic()
        try:
            if (body := await _read_body(receive)) is None:
                return
            answering = asyncio.create_task(self._answer(scope, body, receive, send))
            leaving = asyncio.ensure_future(receive())  # after the body, that is all it can say
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await asyncio.wait([answering])
            finally:
                leaving.cancel()
            if not answering.cancelled():
                answering.result()
        finally:
            self.open_requests -= 1
            if self._is_retired:
                await self.retire()

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        has_begun = False
        try:
            async with contextlib.aclosing(self.stream("answer_http", scope, body)) as batches:
                async for messages in batches:
                    has_begun = True
                    for message in messages:
                        await send(message)
        except RollgraphError:
            if not has_begun:  # else the server breaks the connection, since the reply is not whole
                await PlainTextResponse("Internal Server Error", 500)(scope, receive, send)


async def _nothing_is_kept(kept: Kept) -> None:
    raise RollgraphError("the ingress's reply is not plain HTTP")


async def _read_body(receive: Receive) -> bytes | None:
    """None if the caller has left."""
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


class _Replicas:
    """Owns the links to one application's ingress replicas. No request waits for one to open."""

    def __init__(self) -> None:
        self._liveness_ref = ServeRuntime().put(None)
        self._by_address: dict[tuple[str, int], _Ingress] = {}
        self._looking: asyncio.Task[None] | None = None
        self._looked_at = -math.inf

    def least_busy(self, handle: DeploymentHandle[Any]) -> _Ingress | None:
        linked = [one for one in self._by_address.values() if one.link.is_open]
        is_due = time.monotonic() - self._looked_at > (LOOK_AGAIN_S if linked else LOOK_SOON_S)
        if is_due and (self._looking is None or self._looking.done()):
            self._looking = asyncio.create_task(self._look(handle), context=Context())
        return min(linked, key=lambda one: (one.open_requests, one.last_used), default=None)

    async def _look(self, handle: DeploymentHandle[Any]) -> None:
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            asked = handle.broadcast("invoke", "open_link", [self._liveness_ref])
            answers = await asked.results_async(timeout_s=GREETING_S, return_exceptions=True)
            tickets = {(one.host, one.port): one for one in answers if isinstance(one, Ticket)}
            for address, ticket in tickets.items():
                await self._link_to(address, ticket)
            for address in self._by_address.keys() - tickets:
                await self._by_address.pop(address).retire()
        self._looked_at = time.monotonic()

    async def _link_to(self, address: tuple[str, int], ticket: Ticket) -> None:
        known = self._by_address.get(address)
        if known and known.link.is_open:
            return
        link = await try_link(ticket, self._liveness_ref, INGRESS)
        if link and known:
            known.relink(link)
        elif link:
            self._by_address[address] = _Ingress(link, self._liveness_ref)
