"""A call that is sent again draws the same, replaces the first send, and is not sent for ever."""

import asyncio
import math

import httpx
import pytest

from deployments.backends.base import Generation
from deployments.replica.deployment import Replica
from rollgraph import Client, Unavailable
from rollgraph.client.connect import ready_client
from rollgraph.protocol import wire
from rollgraph.transport import base
from rollgraph.transport.runtime import HandleTransport
from tests.support import memory
from tests.support.graphs import eventually
from tests.support.models import assert_true_to, ids, sampled

SHORT = {"max_tokens": 6, "ignore_eos": True}

tasks = []  # every generation that an engine of this module was given


class _Watched:
    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def add(self, task):
        if isinstance(task, Generation):
            tasks.append(task)
        self._backend.add(task)


class WatchedReplica(Replica):
    def wrap_backend(self, backend):
        return _Watched(backend)


@pytest.fixture(scope="module")
def watched(tiny):
    with memory.deploy(WatchedReplica, model=tiny.source, keep_versions=1) as graph:
        yield graph


@pytest.fixture
def graph(watched):
    watched.wait_for_replicas(1)
    tasks.clear()
    yield watched
    watched.steps_left, watched.intercept = math.inf, None


def seeds(task):
    return tuple(sample.seed for sample in task.samples)


def test_an_unseeded_call_draws_the_same_after_the_router_dies(graph):
    graph.steps_left = 0
    futures = [graph.client.submit(ids(5), n=2, **SHORT) for _ in range(2)]
    eventually(lambda: len(tasks) == 2)
    graph.kill("router")
    eventually(lambda: len(tasks) == 4)
    graph.steps_left = math.inf
    groups = sampled([future.result() for future in futures])
    assert sorted(map(seeds, tasks[:2])) == sorted(map(seeds, tasks[2:]))
    assert all(task.sampling.seeded for task in tasks)  # else vLLM would draw for itself
    groups += sampled(graph.client.generate([ids(5)] * 2, n=2, **SHORT))
    assert len({tuple(r.token_ids) for group in groups for r in group.rollouts}) == 8


@pytest.mark.parametrize("goodbye", ["arrives", "is lost"])
def test_after_a_failed_poll_only_the_second_send_runs(graph, tiny, policy, goodbye, monkeypatch):
    graph.client.publish(tiny.adapter(1), policy=policy)
    graph.steps_left, polls = 0, []
    transport = HandleTransport(memory.Runtime(graph))
    with Client(ready_client(transport, None, "default", None)) as client:
        router = transport.remote("router")
        poll = router._poller._poll

        async def fail_the_second(asks):
            polls.append(asks)
            if len(polls) == 2:
                await asyncio.to_thread(eventually, lambda: tasks)
                await asyncio.to_thread(graph.client.publish, tiny.adapter(2), policy=policy)
                raise wire.Disconnected("injected")
            return await poll(asks)

        monkeypatch.setattr(router._poller, "_poll", fail_the_second)
        if goodbye == "is lost":
            monkeypatch.setattr(router, "tell", lambda *_: None)
        future = client.submit(ids(5), n=3, policy=policy, **SHORT)
        eventually(lambda: len(tasks) == 2)
        assert graph.running() == 3
        graph.steps_left = math.inf
        assert_true_to(tiny.adapter(1), future.result(), unlike=tiny.adapter(2))


def test_a_request_that_kills_the_router_once_it_is_accepted_ends_by_name(
    graph, accepted, monkeypatch
):
    monkeypatch.setattr(base, "MAX_SENDS", 2)  # each router takes a while to start
    graph.steps_left = 0
    future = graph.client.submit(ids(5), **SHORT)
    for send in (1, 2):
        eventually(lambda send=send: len(accepted) == send)
        graph.kill("router")
    with pytest.raises(Unavailable, match="lost 2 times with no progress"):
        future.result(60)


@pytest.mark.parametrize("way", ["handle", "http", "openai"])
def test_a_request_that_is_always_lost_is_sent_four_times(graph, way):
    sends = []

    async def lose(deployment, method, args):
        openings = args[0].values() if method == "poll" else ()
        opens_a_call = any(opening and opening.method != "attach" for opening in openings)
        if deployment == "router" and (opens_a_call or method == "tokenize"):
            sends.append(method)
            raise wire.Disconnected("the router went away")

    graph.intercept, message = lose, "lost 4 times with no progress"
    if way == "openai":
        reply = httpx.post(f"{graph.url}/v1/completions", json={"prompt": "a"})
        assert (reply.status_code, message in reply.text, len(sends)) == (503, True, 4)
        return
    with graph.connect(way) as client:
        for call, given in [
            (client.generate, ["a"]),
            (client.score, [ids(3)]),
            (client.tokenize, "a"),
        ]:
            with pytest.raises(Unavailable, match=message):
                call(given)
    assert len(sends) == 3 * 4
