"""Finds a running graph and waits until it is ready."""

import asyncio
import logging
import os
import time
from collections.abc import Callable

from rollgraph.client.async_client import AsyncClient
from rollgraph.client.blocking import Client
from rollgraph.errors import Unavailable
from rollgraph.process.forks import check_ray_is_usable
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.status import Health
from rollgraph.transport.base import Transport
from rollgraph.transport.http import API_KEY, HttpTransport
from rollgraph.transport.origin import FromRun

# How long each state is waited out when the caller names no timeout.
WAIT_S = {"unreachable": 60.0, "waiting": 15.0, "starting": 1800.0}
POLL_S = 0.25

logger = logging.getLogger("rollgraph")


def connect(
    address: str | None = None,
    *,
    app: str = "rollgraph",
    model: str | None = None,
    policy: str = DEFAULT_POLICY,
    api_key: str | None = None,
    timeout_s: float | None = None,
) -> Client:
    """Wait until the graph is ready and return a client, or raise `Unavailable` with the cause.

    `address` is a URL, or a Ray cluster's address; by default the cluster that this process is
    in or beside. No cluster is ever started. `model` and `policy` are defaults for every call.
    `api_key` is for a URL, and is ROLLGRAPH_API_KEY by default.
    """
    transport = _transport(address, app, api_key)
    return Client(ready_client(transport, model, policy, timeout_s))


async def connect_async(
    address: str | None = None,
    *,
    app: str = "rollgraph",
    model: str | None = None,
    policy: str = DEFAULT_POLICY,
    api_key: str | None = None,
    timeout_s: float | None = None,
) -> AsyncClient:
    """`connect`, for a client whose methods are coroutines."""
    return await ready_client(_transport(address, app, api_key), model, policy, timeout_s)


def _transport(address: str | None, app: str, api_key: str | None) -> Transport:
    if address and address.startswith(("http://", "https://")):
        return HttpTransport(address, api_key or os.environ.get(API_KEY))
    check_ray_is_usable()
    # Imported here, so that a client over HTTP does not pay for Ray.
    import ray

    from rollgraph.transport.runtime import HandleTransport
    from rollgraph.transport.serve import ServeRuntime

    if not ray.is_initialized():
        try:
            if address == "local":
                raise ValueError("connect never starts a cluster; rollgraph.start does")
            ray.init(address or "auto", log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise Unavailable(
                f"cannot join a Ray cluster: {error} Start the graph with "
                "`serve run serve_config.yaml`, or pass its URL, such as http://127.0.0.1:8000"
            ) from None
    return HandleTransport(ServeRuntime(app))


async def ready_client(
    transport: Transport,
    model: str | None,
    policy: str,
    timeout_s: float | None,
    check: Callable[[str, str], None] = lambda state, message: None,
) -> AsyncClient:
    """Wait for the graph. `check` sees each state that is not ready, and may raise."""
    try:
        health = await _wait(transport, timeout_s, check)
        default = FromRun(transport, health["run"])
        transports = {health["model"]: default} | {
            name: default.to(name) for name in health["models"]
        }
        if model is not None:
            if (name := wire.named_model(model, transports)) is None:
                raise wire.unknown_model(model, transports)
            health = await _wait(transports[name], timeout_s, check)
    except BaseException:
        await transport.close()
        raise
    return AsyncClient(transports, {"model": model, "policy": policy}, health["max_model_len"])


async def _wait(
    transport: Transport, timeout_s: float | None, check: Callable[[str, str], None]
) -> Health:
    began = changed = time.monotonic()
    previous = None
    steps = set()
    while True:
        try:
            async with asyncio.timeout(min(10.0, max(2.0, timeout_s or 10.0))):
                health = await transport.call(wire.HEALTH, None)
            state, message = health["state"], health["message"]
        except wire.Disconnected as error:
            state, message = "unreachable", str(error)
        except TimeoutError:
            state, message = "starting", "the router has not answered yet"
        if state == "ready":
            return health
        check(state, message)
        now = time.monotonic()
        if state == "starting" and message not in steps:  # A download may go on for hours.
            steps.add(message)
            changed = now
        if state != previous:
            previous, changed = state, now
            if state == "waiting":
                logger.warning("rollgraph is waiting: %s", message)
        if state == "failed":
            raise Unavailable(message)
        if now > (changed + WAIT_S[state] if timeout_s is None else began + timeout_s):
            raise Unavailable(f"rollgraph is not ready after {now - began:.0f} s: {message}")
        await asyncio.sleep(POLL_S)
