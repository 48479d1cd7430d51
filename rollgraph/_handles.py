"""Reaches the graph through Serve handles. Its deployments call each other the same way."""

import asyncio
import contextvars
import functools
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from rollgraph._streams import Opening, Poller
from rollgraph._wire import Disconnected, Rep, Req, Route, suffix
from rollgraph.errors import RollgraphError, Unavailable

APP_CHECK_S = 10.0

P = ParamSpec("P")
T = TypeVar("T")


def endpoint(
    method: Callable[P, Awaitable[T]],
) -> Callable[P, Coroutine[Any, Any, T | RollgraphError]]:
    """Return a method's RollgraphError as a value: Serve logs a traceback for a raised one."""

    @functools.wraps(method)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | RollgraphError:
        try:
            return await method(*args, **kwargs)
        except RollgraphError as error:
            return error

    return wrapper


class Remote:
    """One deployment of the graph. Raises only rollgraph's errors."""

    def __init__(self, deployment: str, app: str) -> None:
        self._deployment, self._app = deployment, app
        self._methods: dict[str, DeploymentHandle[Any]] = {}
        self._poller = Poller(functools.partial(self.call, "poll"))

    async def call(self, method: str, *args: Any) -> Any:
        return await self._reply(self._send(await self._handle(method), args))

    async def _send(self, handle: DeploymentHandle[Any], args: tuple[Any, ...]) -> Any:
        # Not `handle.remote`: that is one of Ray's streams underneath (see `_streams`).
        response: Any = None
        try:
            async with handle.choose_replica() as replica:
                response = handle.dispatch(replica, *args)
                return await response
        except asyncio.CancelledError:
            if response is not None:
                response.cancel()
            raise

    async def stream(self, method: str, *args: Any) -> AsyncGenerator[Any, None]:
        """Read an async generator method of a `Streaming` deployment. Closing this cancels it."""
        id, ended, hang_up = uuid.uuid4().hex, False, await self._handle("hang_up")
        opening: Opening | None = Opening(method, args, self._pulse)
        try:
            while not ended:
                (items, ended), opening = await self._poller.next(id, opening), None
                for item in items:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            if not ended and ray.is_initialized():
                # Outside this request: if it was cancelled, Serve cancels the calls that it makes.
                contextvars.Context().run(hang_up.remote, id)

    @functools.cached_property
    def _pulse(self) -> "ray.ObjectRef[None]":
        return ray.put(None)

    async def _handle(self, method: str) -> DeploymentHandle[Any]:
        if method not in self._methods:
            try:
                handle = await asyncio.to_thread(
                    serve.get_deployment_handle, self._deployment, self._app
                )
            except (KeyError, RayServeException, RayError):
                raise Disconnected(f"no application {self._app!r} runs on this cluster") from None
            self._methods[method] = handle.options(method_name=method)
        return self._methods[method]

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


class HandleTransport:
    url: str | None = None

    def __init__(self, app: str, listed: str | None = None) -> None:
        self._app = app
        self.remote = functools.cache(lambda deployment: Remote(deployment + suffix(listed), app))

    def to(self, listed: str) -> "HandleTransport":
        return HandleTransport(self._app, listed)

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep:
        reply: Rep = await self.remote(route.deployment).call(route.method, request)
        return reply

    def stream(self, route: Route[Req, Rep], request: Req) -> AsyncGenerator[Rep, None]:
        return self.remote(route.deployment).stream(route.method, request)

    async def close(self) -> None:
        self.remote.cache_clear()
