"""Slow steps are staged, and the summary must say why each was slow.

No test waits: while the graph stands still, its clocks jump ahead by `STALL_S`.
"""

import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import rollgraph
from deployments.replica.weight_loader import WeightLoader
from rollgraph import InvalidRequest, summarize
from tests.support import memory
from tests.support.graphs import eventually, pool
from tests.support.models import ids

STALL_S = 100_000
SHORT = {"max_tokens": 3, "ignore_eos": True}
LONG = {"max_tokens": 40, "ignore_eos": True}
PARTS = ("admission", "paused", "queued", "weights", "prefill", "decode", "lost", "resent")


class Clocks:
    """The replicas' clock is far from the router's, as on another node."""

    ahead_s = 0

    def router(self):
        return time.monotonic() + self.ahead_s

    def replica(self):
        return self.router() + 50 * STALL_S

    def unix(self):
        return time.time() + self.ahead_s


class Watcher:
    def __init__(self):
        self.groups, self.calls, self.errors = [], [], []

    def group_ended(self, call_id, spec, group, version):
        self.groups.append((call_id, group, version))

    def call_ended(self, record):
        self.calls.append(record)

    def failed(self, error):
        self.errors.append(error)


@pytest.fixture(scope="module")
def staged(tiny):
    clocks, pools = Clocks(), [pool("cpu", replicas=2, max_sequences=4)]
    with (
        pytest.MonkeyPatch.context() as patch,
        memory.deploy(model=tiny.source, move_stragglers=False, pools=pools) as graph,
    ):
        for module in ("replica.outputs", "backends.pytorch.scheduler"):
            patch.setattr(f"deployments.{module}.time", SimpleNamespace(monotonic=clocks.replica))
        patch.setattr("deployments.router.account.time", SimpleNamespace(time=clocks.unix))
        graph.clocks = clocks
        yield graph


@pytest.fixture
def graph(staged):
    staged.wait_for_replicas(2)
    router = staged.instance("router")
    staged.scheduler = router._scheduler
    staged.scheduler.clock = staged.clocks.router
    staged.watcher = router._service.observer = Watcher()
    yield staged
    staged.steps_left, staged.intercept = math.inf, None


def stall(graph, when):
    eventually(when)
    graph.client.status()  # The router has now dealt with all that came before.
    graph.clocks.ahead_s += STALL_S


def has_tokens(graph, count):
    samples = [sample for one in list(graph.scheduler.requests) for sample in one.samples]
    return sum(len(sample.rollout.token_ids) for sample in samples) == count


def explained(groups, cause):
    summary = summarize(groups)
    assert summary.cause == cause, summary
    assert summary.seconds[cause] == pytest.approx(STALL_S, rel=0.01)
    assert sum(summary.seconds.values()) == pytest.approx(summary.wall_s, abs=1e-3)
    for timings in (group.timings for group in groups):
        parts = [getattr(timings, f"{name}_s") for name in PARTS]
        assert min(parts) > -1e-6
        assert sum(parts) == pytest.approx(timings.total_s, abs=1e-3)
    return summary


def long_spans(graph):
    [record] = eventually(lambda: graph.watcher.calls)
    return [span for span in record.spans if span.end_s - span.start_s > STALL_S / 2]


def test_a_straggler(graph):
    futures = [graph.client.submit(ids(5, seed), n=2, **SHORT) for seed in range(3)]
    groups = [future.result() for future in futures]
    graph.steps_left = 1
    straggler = graph.client.submit(ids(5, 9), **LONG)
    stall(graph, lambda: has_tokens(graph, 1))
    graph.steps_left = math.inf
    summary = explained([*groups, straggler.result()], "longest_rollout")
    assert (summary.idle_share, summary.fill) == pytest.approx((1 / 2, 1 / 8), abs=0.01)
    assert (summary.groups, summary.rollouts, summary.tokens) == (4, 7, 58)
    assert "went to the longest rollout (40 tokens, against a median of 3)" in str(summary)
    assert str(summary).endswith("the replicas were idle 50% of the time.")


def test_a_queue(graph):
    graph.steps_left = 0
    with ThreadPoolExecutor() as threads:
        call = threads.submit(graph.client.generate, [ids(5, i) for i in range(6)], n=4, **SHORT)
        stall(graph, lambda: graph.running() == 8)
        graph.steps_left = math.inf
        summary = explained(call.result(), "queue")
    assert (summary.idle_share, summary.fill) == pytest.approx((0, 1), abs=0.01)
    assert [span.kind for span in long_spans(graph) if not span.replica] == ["queue"] * 4
    assert graph.watcher.calls[0].summary.seconds == pytest.approx(summary.seconds)


def test_a_lost_replica(graph):
    graph.steps_left = 1
    with graph.connect("http") as client, ThreadPoolExecutor() as threads:
        call = threads.submit(client.generate, [ids(5)], **LONG)
        stall(graph, lambda: has_tokens(graph, 1))  # It hangs before it dies.
        [victim] = [replica for replica in graph.replicas() if replica["running"]]
        graph.kill(victim)
        graph.steps_left = math.inf
        summary = explained(call.result(), "lost_replica")
    assert "went to a lost replica" in summary.sentence
    assert [(span.replica, span.kind) for span in long_spans(graph)] == [(victim["id"], "lost")]


def test_an_adapter_that_is_slow_to_load_also_explains_the_queue_behind_it(graph, tiny, policy):
    released = threading.Event()

    async def hold_the_fetch(deployment, method, args):
        while method == "fetch" and not released.is_set():
            await asyncio.sleep(0.005)

    graph.intercept = hold_the_fetch
    graph.client.publish(tiny.adapter(1), policy=policy)
    prompts, replicas = [ids(5, i) for i in range(6)], graph.scheduler.replicas.values()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(list, graph.client.as_completed(prompts, n=4, policy=policy, **SHORT))
        stall(graph, lambda: all(replica.loading_share == 1 for replica in list(replicas)))
        released.set()
        summary = explained(call.result(), "weights")
    assert all(group.timings.weights_s > 0.99 * STALL_S for group in call.result())
    assert summary.idle_share == pytest.approx(1, abs=0.01)
    assert [span.kind for span in long_spans(graph) if span.replica] == ["weights"] * 2
    assert graph.watcher.calls[0].versions == [(policy, 1)]


def test_a_pause(graph):
    graph.client.pause()
    future = graph.client.submit(ids(5), **SHORT)
    stall(graph, lambda: graph.scheduler.held)
    graph.client.resume()
    explained([future.result()], "pause")


def test_a_group_says_how_much_of_its_prompt_was_cached(graph):
    first, second = (graph.client.generate([ids(70, 77)], **SHORT)[0] for _ in range(2))
    assert first.timings.cached_tokens == 0
    assert 48 <= second.timings.cached_tokens < 70
    assert min(first.timings.prefill_s, first.timings.decode_s) > 0
    assert summarize([first, second]).cached_share == second.timings.cached_tokens / 140


def test_the_observer_hears_of_groups_calls_and_refusals_but_not_of_verify(graph, tiny):
    client, watcher = graph.client, graph.watcher
    client.verify(against=tiny.base)
    groups = client.generate([ids(5), ids(6)], **SHORT)
    [record] = eventually(lambda: watcher.calls)
    heard = sorted(watcher.groups, key=lambda one: one[1].index)
    assert heard == [(record.id, group, ("default", 0)) for group in groups]
    with pytest.raises(InvalidRequest):
        client.generate([[10**9]])
    with pytest.raises(InvalidRequest):
        client.submit([10**9]).result()
    assert [type(error) for error in watcher.errors] == [InvalidRequest] * 2
    assert len(watcher.calls) == 1


def test_an_observer_that_raises_fails_no_rollout(graph):
    graph.watcher.group_ended = graph.watcher.call_ended = lambda *_: 1 / 0
    [group] = graph.client.generate([ids(5)], **SHORT)
    assert group.rollouts[0].finish_reason == "length"


def test_what_cannot_be_summarized_is_refused(graph):
    [group] = graph.client.generate([ids(5)], **SHORT)
    for given, cause in [([], "no groups"), (group, r"pass \[group\]"), ([group, 1], r"\[1\]")]:
        with pytest.raises(InvalidRequest, match=cause):
            rollgraph.summarize(given)


def test_full_weights_that_are_slow_to_load(graph, tiny, policy, monkeypatch):
    load, released = WeightLoader._load, threading.Event()

    async def slowly(loader, base):
        while not released.is_set():
            await asyncio.sleep(0.005)
        return await load(loader, base)

    monkeypatch.setattr(WeightLoader, "_load", slowly)
    graph.client.publish(tiny.base, policy=policy)
    future = graph.client.submit(ids(5), policy=policy, **SHORT)
    replicas = graph.scheduler.replicas.values()
    stall(graph, lambda: graph.scheduler.queue and any(one.changing for one in list(replicas)))
    released.set()
    explained([future.result()], "weights")
    assert ("weights", 0) in {(span.kind, span.rollouts) for span in long_spans(graph)}


def test_a_call_that_outlives_its_router_is_summarized_whole(graph, monkeypatch):
    clock = SimpleNamespace(monotonic=graph.clocks.router)
    monkeypatch.setattr("rollgraph.client.call.time", clock)
    early = graph.client.generate([ids(5)], **SHORT)
    graph.steps_left = 0
    future = graph.client.submit(ids(6), **SHORT)
    stall(graph, graph.running)
    graph.kill("router")
    graph.steps_left = math.inf
    assert explained([*early, future.result()], "restart").groups == 2
