"""Calls over links, on real sockets and with no cluster."""

import asyncio
import dataclasses
import gc
import pickle
import sys

import numpy as np
import pytest
import ray

from rollgraph import InvalidRequest, RollgraphError
from rollgraph.protocol.wire import Disconnected
from rollgraph.transport import links, serve
from rollgraph.transport.links import Link, NeedsRay
from rollgraph.transport.streams import Endpoint

LIVENESS = ray.ObjectRef.from_random()


class Vanishing:
    """Its sender can pickle it, and its receiver cannot find its class."""

    def __reduce__(self):
        return getattr, (sys.float_info.max, "no_such_class")


class Deployment(Endpoint):
    def __init__(self):
        self.calls, self.waiting, self.cancelled = [], asyncio.Event(), asyncio.Event()

    async def echo(self, value):
        self.calls.append(value)
        return value

    async def fail(self, error):
        raise error

    async def reference(self):
        return [LIVENESS]

    async def wait(self):
        self.waiting.set()
        try:
            await asyncio.Future()
        finally:
            self.cancelled.set()


@pytest.fixture
def linked(monkeypatch):
    """Runs a test's coroutine with a deployment, a link to it, and a way to call over that."""
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")

    async def run(test):
        deployment = Deployment()
        link = await Link.open(await deployment.open_link([LIVENESS]), LIVENESS, "router")

        def call(method, *args):
            return link.call(method, args, lambda kept: deployment.collect(*kept))

        await test(deployment, link, call)

    return lambda test: asyncio.run(run(test))


def test_each_call_gets_its_own_reply_or_error(linked):
    async def test(deployment, link, call):
        values = [bytes([size % 256]) * size for size in (0, 1, 9_000_000, 70_000, 2)]
        assert await asyncio.gather(*(call("echo", value) for value in values)) == values
        with pytest.raises(InvalidRequest, match="no"):
            await call("fail", InvalidRequest("no"))
        with pytest.raises(RollgraphError, match="KeyError"):
            await call("fail", KeyError("bug"))

    linked(test)


@pytest.mark.parametrize(
    "value",
    [[ray.ObjectRef.from_random()], np.zeros(links.LARGE_BUFFER, "u1"), lambda: 0, Vanishing()],
    ids=["reference", "buffer", "function", "class"],
)
def test_a_call_that_only_ray_can_carry_has_not_run(linked, value):
    async def test(deployment, link, call):
        with pytest.raises(NeedsRay):
            await call("echo", value)
        assert await call("echo", 1) == 1
        assert deployment.calls == [1]

    linked(test)


def test_references_are_never_pickled(linked):
    async def test(deployment, link, call):
        assert (await call("reference"))[0] is LIVENESS
        assert await call("echo", LIVENESS) is LIVENESS
        assert not any(deployment._listener._kept.values())

    linked(test)


def test_a_cancelled_call_is_cancelled_at_the_other_end(linked):
    async def test(deployment, link, call):
        waiting = asyncio.create_task(call("wait"))
        await deployment.waiting.wait()
        waiting.cancel()
        await deployment.cancelled.wait()
        assert await call("echo", 1) == 1

    linked(test)


def test_a_closed_link_ends_its_calls_with_the_cause(linked):
    async def test(deployment, link, call):
        waiting = asyncio.create_task(call("wait"))
        await deployment.waiting.wait()
        await link.close()
        for pending in (waiting, call("echo", 1)):
            with pytest.raises(Disconnected, match="router went away"):
                await pending

    linked(test)


def test_a_link_that_nobody_closes_logs_nothing(linked, caplog):
    async def test(deployment, link, call):
        await Link.open(await deployment.open_link([LIVENESS]), LIVENESS, "router")
        await call("echo", 1)
        gc.collect()
        assert not caplog.records

    linked(test)


def test_nothing_is_read_from_a_caller_without_an_unused_ticket(linked):
    async def test(deployment, link, call):
        used = await deployment.open_link([LIVENESS])
        await Link.open(used, LIVENESS, "router")
        message = pickle.dumps(("echo", "unasked"))
        for greeting in (bytes(links.SECRET_BYTES), used.greeting):
            reader, writer = await asyncio.open_connection(used.host, used.port)
            writer.write(greeting + links._HEAD.pack(1, 1, len(message)) + message)
            assert await reader.read() == b""
            writer.close()
        assert deployment.calls == []

    linked(test)


def test_a_caller_refuses_a_port_that_does_not_know_its_ticket(linked):
    async def test(deployment, link, call):
        ticket = await deployment.open_link([LIVENESS])
        other = dataclasses.replace(ticket, answer=bytes(links.SECRET_BYTES))
        assert await serve.try_link(other, LIVENESS, "router") is None

    linked(test)


def test_with_rays_tls_a_link_stays_on_its_node(linked, monkeypatch):
    async def test(deployment, link, call):
        monkeypatch.setenv("RAY_USE_TLS", "1")
        near, far = [await deployment.open_link([LIVENESS]) for _ in range(2)]
        assert await serve.try_link(near, LIVENESS, "router")
        monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.2")
        assert await serve.try_link(far, LIVENESS, "router") is None

    linked(test)
