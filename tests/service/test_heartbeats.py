"""Over HTTP, a call waits for as long as the graph is there, and no longer."""

import asyncio
import concurrent.futures
import math

import pytest

import rollgraph
from rollgraph import Unavailable, UnknownVersion
from rollgraph.transport import base, http
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import assert_true_to, ids
from tests.support.proxy import Proxy

SHORT = {"max_tokens": 4, "ignore_eos": True}
HEARTBEAT_S = 0.01


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(http, "HEARTBEAT_S", HEARTBEAT_S)


def test_calls_that_wait_outlast_every_limit_on_silence(graph, tiny, monkeypatch):
    limit_s = 1.5
    monkeypatch.setattr(http, "SILENCE_S", limit_s)
    monkeypatch.setattr(base, "RECONNECT_S", limit_s)
    monkeypatch.setattr(base, "MAX_SENDS", 1)  # so that any cut is an error
    graph.steps_left = 0
    with (
        Proxy(graph.url, limit_s) as proxy,
        concurrent.futures.ThreadPoolExecutor() as threads,
        rollgraph.connect(proxy.url) as client,
    ):
        future = client.submit(ids(5), **SHORT)
        eventually(graph.running)
        pausing = threads.submit(client.pause, "wait")
        eventually(lambda: proxy.heartbeats > 2.2 * limit_s / HEARTBEAT_S)  # of the two calls
        graph.steps_left = math.inf
        pausing.result()
        assert_true_to(tiny.base, future.result())


def test_a_reply_or_an_error_may_follow_heartbeats(graph, tiny, policy):
    with Proxy(graph.url) as proxy, rollgraph.connect(proxy.url, policy=policy) as client:

        async def delay(deployment, method, args):
            before = proxy.heartbeats
            if method in ("publish", "pin"):
                await asyncio.to_thread(eventually, lambda: proxy.heartbeats > before)

        graph.intercept = delay
        assert client.publish(tiny.adapter(1)) == 1
        with pytest.raises(UnknownVersion, match="no version 7"):
            client.pin(7)


def test_a_host_that_falls_silent_is_given_up(graph, monkeypatch):
    monkeypatch.setattr(http, "SILENCE_S", 0.3)
    monkeypatch.setattr(base, "RECONNECT_S", 0.6)
    graph.steps_left = 0
    with Proxy(graph.url) as proxy, rollgraph.connect(proxy.url) as client:
        future = client.submit(ids(5), **ENDLESS)
        eventually(graph.running)
        proxy.dead = True
        with pytest.raises(Unavailable, match="was silent"):
            future.result(60)
        with pytest.raises(Unavailable, match="was silent"):
            client.versions()
    eventually(lambda: not graph.running())
