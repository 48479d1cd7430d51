"""The runtime on Ray Serve: calls go through its handles or over links, and objects through Ray."""

import asyncio
import contextlib
import contextvars
import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from rollgraph.errors import RollgraphError, Unavailable
from rollgraph.protocol.wire import ROUTER, WEIGHTS, Disconnected
from rollgraph.transport import private_api
from rollgraph.transport.links import Kept, Link, NeedsRay, Ticket
from rollgraph.transport.runtime import Remote

APP_CHECK_S = 10.0
RETRY_LINK_S = 60.0

T = TypeVar("T")


class ServeRuntime:
    """With no `app`, it is that of the Serve replica which it is passed to."""

    def __init__(self, app: str | None = None) -> None:
        self._app = app

    @property
    def app(self) -> str:
        return self._app or serve.get_replica_context().app_name

    @property
    def replica_id(self) -> str:
        return str(serve.get_replica_context().replica_tag)

    @property
    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def remote(self, deployment: str) -> Remote:
        # A pool's calls are there for Serve's autoscaler to count, and it cannot see a link.
        is_pool = not deployment.startswith((ROUTER, WEIGHTS))
        return (_ServeRemote if is_pool else _LinkedRemote)(self, deployment)

    def put(self, value: T) -> Awaitable[T]:
        reference: Awaitable[T] = ray.put(value)
        return reference

    async def run_apart(self, function: Callable[..., T], *args: Any) -> T:
        here = {"ray.io/node-id": self.node_id}
        task: Any = ray.remote(num_cpus=0, max_calls=1, label_selector=here)(function)
        result: T = await task.remote(*args)
        return result

    def nodes(self) -> list[dict[str, Any]]:
        return list(ray.nodes())

    def url(self) -> str | None:
        try:
            details = private_api.serve_details()
            http = details["http_options"]
            prefix = details["applications"][self.app]["route_prefix"]
            scheme = "https" if http.get("ssl_certfile") else "http"
            return f"{scheme}://{http['host']}:{http['port']}{prefix.rstrip('/')}"
        except Exception:
            return None


class _ServeRemote(Remote):
    def __init__(self, runtime: ServeRuntime, deployment: str) -> None:
        super().__init__(runtime)
        self._deployment, self._app = deployment, runtime.app
        self._handle: DeploymentHandle[Any] | None = None

    def tell(self, method: str, *args: Any) -> None:
        # With no handle yet, nothing has been sent that would need a follow-up.
        if self._handle and ray.is_initialized():
            # Outside this request: if it was cancelled, Serve cancels the calls that it makes.
            contextvars.Context().run(self._handle.remote, method, *args)

    async def call(self, method: str, *args: Any) -> Any:
        return await self._reply(self._send(await self._connect(), (method, *args)))

    async def start_failure(self) -> str | None:
        try:
            application = (await asyncio.to_thread(serve.status)).applications[self._app]
            message = application.deployments[self._deployment].message
        except (KeyError, RayError, RayServeException):
            return None
        return message.strip() if private_api.START_FAILURE in message else None

    async def _send(self, handle: DeploymentHandle[Any], args: tuple[Any, ...]) -> Any:
        # Not `handle.remote`: that is one of Ray's streams underneath (see `streams.py`).
        response: Any = None
        try:
            async with handle.choose_replica() as replica:
                response = handle.dispatch(replica, *args)
                return await response
        except asyncio.CancelledError:
            if response is not None:
                response.cancel()
            raise

    async def _connect(self) -> DeploymentHandle[Any]:
        if self._handle is None:
            try:
                handle = await asyncio.to_thread(
                    serve.get_deployment_handle, self._deployment, self._app
                )
            except (KeyError, RayServeException, RayError):
                raise Disconnected(f"no application {self._app!r} runs on this cluster") from None
            self._handle = handle.options(method_name="invoke")
        return self._handle

    async def _reply(self, pending: Awaitable[Any]) -> Any:
        reply = asyncio.ensure_future(self._translated(pending))
        try:
            # Serve queues a call for ever if the application is deleted under it.
            while not (await asyncio.wait([reply], timeout=APP_CHECK_S))[0]:
                if not await asyncio.to_thread(self._app_exists):
                    raise Unavailable(f"the application {self._app!r} was shut down")
        except BaseException:
            reply.cancel()
            raise
        if reply.cancelled():
            raise Disconnected(f"rollgraph's {self._deployment} cancelled the call")
        return reply.result()

    async def _translated(self, pending: Awaitable[Any]) -> Any:
        try:
            reply = await pending
        except (RayError, RayServeException) as error:
            if isinstance(error, RayTaskError) and not isinstance(error, RayActorError):
                raise RollgraphError(f"rollgraph's {self._deployment}: {error.cause!r}") from None
            kind = type(error).__name__
            raise Disconnected(f"rollgraph's {self._deployment} went away ({kind})") from None
        if isinstance(reply, RollgraphError):
            raise reply
        return reply

    def _app_exists(self) -> bool:
        try:
            return self._app in serve.status().applications
        except (RayError, RayServeException):
            return True  # the controller is restarting


class _LinkedRemote(_ServeRemote):
    """A deployment with one replica. The handle finds it, and carries what a link cannot."""

    def __init__(self, runtime: ServeRuntime, deployment: str) -> None:
        super().__init__(runtime, deployment)
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}
        self._opening: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}
        self._refused_at: float | None = None  # if the last link did not open

    def tell(self, method: str, *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the collector may close a stream on any thread
            if link := self._open_link():
                return link.tell(method, args)
        super().tell(method, *args)

    async def call(self, method: str, *args: Any) -> Any:
        if link := self._open_link() or await self._new_link():
            with contextlib.suppress(NeedsRay):
                return await link.call(method, args, self._collect)
        return await super().call(method, *args)

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        if opening := self._opening.get(loop):
            opening.cancel()
            await asyncio.wait([opening])
        if link := self._links.pop(loop, None):
            await link.close()

    async def _collect(self, kept: Kept) -> Any:
        return await super().call("collect", *kept)

    def _open_link(self) -> Link | None:
        link = self._links.get(asyncio.get_running_loop())
        return link if link and link.is_open else None

    async def _new_link(self) -> Link | None:
        """Once a link has failed to open, as behind a firewall, no call waits for another try."""
        if self._refused_at and time.monotonic() - self._refused_at < RETRY_LINK_S:
            return None
        loop = asyncio.get_running_loop()

        def ended(task: asyncio.Task[None]) -> None:
            del self._opening[loop]
            if not task.cancelled():
                task.exception()  # Its callers may all have left.

        if loop not in self._opening:
            # Outside this request: if that is cancelled, Serve cancels the calls that it made.
            self._opening[loop] = loop.create_task(self._open(), context=contextvars.Context())
            self._opening[loop].add_done_callback(ended)
        if not self._refused_at:
            await asyncio.shield(self._opening[loop])
        return self._open_link()

    async def _open(self) -> None:
        ticket = await super().call("open_link", [self._liveness_ref])
        link = await try_link(ticket, self._liveness_ref, self._deployment)
        self._refused_at = None if link else time.monotonic()
        if link:
            self._links = {loop: one for loop, one in self._links.items() if one.is_open}
            self._links[asyncio.get_running_loop()] = link


async def try_link(ticket: Ticket, liveness_ref: Awaitable[None], deployment: str) -> Link | None:
    """A link is not encrypted, so on a cluster that has Ray's TLS it never leaves its node."""
    has_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    if has_tls and ticket.host != ray.util.get_node_ip_address():
        return None
    try:
        return await Link.open(ticket, liveness_ref, deployment)
    except OSError as error:
        logging.getLogger("rollgraph").debug("no link to the %s: %r", deployment, error)
        return None
