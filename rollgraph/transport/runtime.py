"""What the graph's parts need from the cluster: calls to each other, and shared objects.

Ray Serve provides that in production (`serve.py`). The tests also have a runtime in one process.
"""

import functools
import inspect
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, cast

from rollgraph.process.forks import check_same_process
from rollgraph.protocol.wire import Disconnected, Rep, Req, Route, suffix
from rollgraph.transport.streams import Opening, Poller

T = TypeVar("T")


class Runtime(Protocol):
    """One process's view of the cluster and of its own application."""

    @property
    def replica_id(self) -> str:
        """Tells this process from the others of its deployment."""

    @property
    def node_id(self) -> str: ...

    def remote(self, deployment: str) -> "Remote": ...

    def put(self, value: T) -> Awaitable[T]:
        """A reference that any process can await. It is lost when this process dies."""

    async def run_apart(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function` on this node, in a process that gives its memory back afterwards."""

    def nodes(self) -> list[dict[str, Any]]:
        """As `ray.nodes` describes them."""

    def url(self) -> str | None:
        """Where the application answers HTTP, if that can be found out."""


class Remote(ABC):
    """One deployment of the graph. It raises only rollgraph's errors."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._poller = Poller(functools.partial(self.call, "poll"))

    @abstractmethod
    async def call(self, method: str, *args: Any) -> Any: ...

    @abstractmethod
    def tell(self, method: str, *args: Any) -> None:
        """Send a call that nobody waits for. It goes out even if the caller is being cancelled."""

    def typed(self, api: Callable[..., T]) -> T:
        """This deployment with the methods of `api`, a Protocol, so that mypy checks each call."""
        methods = {
            name: functools.partial(
                self.call if inspect.iscoroutinefunction(method) else self.stream, name
            )
            for name, method in inspect.getmembers(api, inspect.isfunction)
        }
        return cast(T, SimpleNamespace(**methods))

    async def start_failure(self) -> str | None:
        """Why its processes fail to start, if whatever starts them has seen that."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Give back the connections that calls have opened."""

    async def stream(self, method: str, *args: Any) -> AsyncGenerator[Any, None]:
        """Read an async generator method of a `Streaming` deployment. Closing this cancels it."""
        id = uuid.uuid4().hex
        ended = broken = False
        opening: Opening | None = Opening(method, args, self._liveness_ref)
        try:
            while not ended:
                (items, ended), opening = await self._poller.next(id, opening), None
                for item in items:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        except Disconnected:
            broken = True
            raise
        finally:
            if not ended:
                self.tell("hang_up", id, broken)

    @functools.cached_property
    def _liveness_ref(self) -> Awaitable[None]:
        return self._runtime.put(None)


class HandleTransport:
    """A client's way to the graph from inside the cluster."""

    url: str | None = None

    def __init__(self, runtime: Runtime, listed: str | None = None) -> None:
        self._runtime = runtime
        self._owner = os.getpid()
        self._suffix = suffix(listed)
        self._remotes: dict[str, Remote] = {}

    def remote(self, deployment: str) -> Remote:
        check_same_process(self._owner, "a client that was not connected by URL")
        name = deployment + self._suffix
        if name not in self._remotes:
            self._remotes[name] = self._runtime.remote(name)
        return self._remotes[name]

    def to(self, listed: str) -> "HandleTransport":
        other = HandleTransport(self._runtime, listed)
        other._remotes = self._remotes
        return other

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep:
        reply: Rep = await self.remote(route.deployment).call(route.method, request)
        return reply

    def stream(self, route: Route[Req, Rep], request: Req) -> AsyncGenerator[Rep, None]:
        return self.remote(route.deployment).stream(route.method, request)

    async def close(self) -> None:
        if os.getpid() == self._owner:
            while self._remotes:
                await self._remotes.popitem()[1].close()
