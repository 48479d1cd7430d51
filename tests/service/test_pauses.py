"""What each kind of pause does to accepted work, and the order in which work starts."""

import concurrent.futures
import math

from tests.support.graphs import ENDLESS, eventually
from tests.support.models import assert_spans_true, ids, sampled


def finish_reasons(futures):
    return {rollout.finish_reason for future in futures for rollout in future.result(60).rollouts}


def test_pause_abort(graph):
    client = graph.client
    futures = [client.submit(ids(5, i), n=4, **ENDLESS) for i in range(10)]
    eventually(lambda: graph.running() + client.status()["queued"] == 40)
    client.pause("abort")
    assert graph.running() == 0
    assert finish_reasons(futures) == {"abort"}
    later = client.submit(ids(5), max_tokens=2, ignore_eos=True)
    eventually(lambda: client.status()["queued"] == 1)
    assert (client.status()["paused"], later.done()) == ([{"policy": None, "mode": "abort"}], False)
    client.resume()
    assert finish_reasons([later]) == {"length"}


def test_pause_wait(graph, accepted):
    client, graph.steps_left = graph.client, 0
    futures = [client.submit(ids(5, i), n=10, max_tokens=3, ignore_eos=True) for i in range(5)]
    eventually(lambda: len(accepted) == 5)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        pausing = threads.submit(client.pause, "wait")
        eventually(lambda: client.status()["paused"])
        waited, graph.steps_left = not pausing.done(), math.inf
    assert (waited, graph.running(), client.status()["queued"]) == (True, 0, 0)
    assert finish_reasons(futures) == {"length"}


def test_pause_keep_one_policy_and_publish_meanwhile(graph, tiny, policy):
    client, options = graph.client, {"policy": policy, **ENDLESS}
    client.publish(tiny.adapter(1), policy=policy)
    futures = [client.submit(ids(5), on_update=how, **options) for how in ("finish", "switch")]
    eventually(lambda: graph.running() == 2)
    samples = [request.samples[0] for request in list(graph.instance("router")._scheduler.requests)]

    def wait_for_more_tokens():
        before = {sample: len(sample.rollout.token_ids) for sample in samples}
        client.resume(policy)
        eventually(
            lambda: all(len(sample.rollout.token_ids) > before[sample] for sample in samples)
        )

    wait_for_more_tokens()
    client.pause("keep", policy)
    assert (graph.running(), client.status()["queued"]) == (0, 2)
    sampled(client.generate([ids(5)], max_tokens=2))  # another policy goes on
    client.publish(tiny.adapter(2), policy=policy)
    wait_for_more_tokens()
    groups = [future.abort() for future in futures]
    assert [{s.version for s in g.rollouts[0].weight_versions} for g in groups] == [{1}, {1, 2}]
    for group in groups:
        assert_spans_true({1: tiny.adapter(1), 2: tiny.adapter(2)}, group)


def test_lower_priority_numbers_run_first(graph):
    client, graph.steps_left = graph.client, 0
    filler = client.submit(ids(5), n=32, priority=-9, **ENDLESS)
    eventually(lambda: graph.running() == 32)
    futures = {p: client.submit(ids(5), n=32, priority=p, **ENDLESS) for p in (5, -1, 2)}
    eventually(lambda: client.status()["queued"] == 96)
    scheduler, order = graph.instance("router")._scheduler, []

    def running():
        samples = [
            sample
            for replica in scheduler.replicas.values()
            for sample in list(replica.samples.values())
        ]
        return len(samples) == 32 and {sample.request.spec.options.priority for sample in samples}

    for _ in range(3):
        filler.abort()
        order += eventually(running)
        filler = futures[order[-1]]
    filler.abort()
    assert order == [-1, 2, 5]
