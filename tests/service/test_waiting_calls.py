"""A call that comes during a pause takes its version when it is let in."""

import asyncio
import concurrent.futures
import threading

import httpx
import pytest

from deployments.router.leases import Leases
from rollgraph import InvalidRequest, UnknownVersion
from tests.support import memory
from tests.support.graphs import Stream, eventually
from tests.support.models import assert_true_to, gap, ids, logprobs

SHORT = {"max_tokens": 4, "ignore_eos": True}


def versions(group):
    return {span.version for rollout in group.rollouts for span in rollout.weight_versions}


def wait_for_queued(client, count):
    eventually(lambda: client.status()["queued"] == count)


@pytest.mark.parametrize("how", ["abort", "wait", "keep", "policy", "sleep"])
def test_a_waiting_call_runs_on_what_was_published_meanwhile(graph, tiny, policy, how):
    client = graph.client
    client.publish(tiny.adapter(1), policy=policy)
    if how == "sleep":
        client.sleep()
    elif how == "policy":
        client.pause("keep", policy)
    else:
        client.pause(how)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        newest = client.submit(ids(5), policy=policy, **SHORT)
        named = client.submit(ids(5), policy=policy, version=1, **SHORT)
        scoring = threads.submit(client.score, [ids(6)], policy=policy)
        wait_for_queued(client, 3)
        client.publish(tiny.adapter(2), policy=policy)
        client.wake() if how == "sleep" else client.resume(policy if how == "policy" else None)
    assert (versions(newest.result()), versions(named.result())) == ({2}, {1})
    assert_true_to(tiny.adapter(2), newest.result(), unlike=tiny.adapter(1))
    [score] = scoring.result()
    assert score.version == 2
    assert gap(score.logprobs, logprobs(tiny.adapter(2), ids(6)[:1], ids(6)[1:])) < 1e-3


def test_a_waiting_stream_opens_at_once_and_gets_the_new_version(graph, tiny, policy):
    graph.client.publish(tiny.adapter(1), policy=policy)
    graph.client.pause("keep")
    with Stream(graph, prompt=ids(5), policy=policy, **SHORT) as stream:
        graph.client.publish(tiny.adapter(2), policy=policy)
        graph.client.resume()
        assert versions(stream.finish()) == {2}


def test_a_waiting_call_can_be_aborted_or_expire_and_a_bad_one_does_not_wait(graph, policy):
    client = graph.client
    client.pause("wait")
    waiting = client.submit(ids(5), n=2, **SHORT)
    wait_for_queued(client, 2)
    client.pause("wait")  # it does not become accepted work, to be finished first
    assert [rollout.finish_reason for rollout in waiting.abort().rollouts] == ["abort"] * 2
    [late] = client.generate([ids(5)], deadline_s=0.01)
    assert (late.rollouts[0].finish_reason, late.rollouts[0].token_ids) == ("deadline", [])
    with pytest.raises(InvalidRequest, match="empty"):
        client.generate([[]])
    with pytest.raises(UnknownVersion, match="no policy"):
        client.generate([ids(5)], policy=policy)
    assert httpx.get(f"{graph.url}/v1/status").json()["queued"] == 0


def test_a_waiting_call_fails_by_name_if_its_policy_is_deleted(graph, tiny, policy):
    client = graph.client
    client.publish(tiny.adapter(1), policy=policy)
    client.pause("keep")
    doomed, other = (client.submit(ids(5), policy=name, **SHORT) for name in (policy, "default"))
    wait_for_queued(client, 2)
    client.delete_policy(policy)
    client.resume()
    with pytest.raises(UnknownVersion, match="no policy"):
        doomed.result()
    assert_true_to(tiny.base, other.result())


def test_across_restarts_of_the_router_a_call_keeps_the_version_it_was_let_in_with(tiny, accepted):
    with memory.deploy(model=tiny.source, dtype="float32") as graph:
        client = graph.client
        client.publish(tiny.adapter(1))
        graph.steps_left = 0
        early = client.submit(ids(5), **SHORT)
        eventually(lambda: accepted)
        client.pause("keep")
        waiting = client.submit(ids(5), **SHORT)
        wait_for_queued(client, 2)
        graph.kill("router")
        wait_for_queued(client, 2)
        client.publish(tiny.adapter(2))
        client.resume()
        eventually(lambda: 2 in [prompt.version for prompt in accepted])
        client.publish(tiny.adapter(3))
        graph.kill("router")
        graph.steps_left = float("inf")
        assert (versions(early.result()), versions(waiting.result())) == ({1}, {2})


def test_a_call_that_waits_through_a_sleep_runs_on_the_new_full_weights(tiny):
    with memory.deploy(model=tiny.source, dtype="float32") as graph:
        client = graph.client
        client.sleep()
        waiting = client.submit(ids(5), **SHORT)
        wait_for_queued(client, 1)
        client.publish(tiny.retrained(1))
        client.wake()
        assert_true_to(tiny.retrained(1), waiting.result(), unlike=tiny.base)


def test_a_version_that_was_found_behind_the_gate_is_not_used_once_it_opens(
    graph, tiny, policy, monkeypatch
):
    client, ask = graph.client, Leases._ask
    answered, resumed = threading.Event(), threading.Event()

    async def answer_late(*args):
        await ask(*args)
        answered.set()
        await asyncio.to_thread(resumed.wait, 60)

    client.publish(tiny.adapter(1), policy=policy)
    client.pause("keep")
    monkeypatch.setattr(Leases, "_ask", answer_late)
    late = client.submit(ids(5), policy=policy, **SHORT)
    assert answered.wait(60)
    client.publish(tiny.adapter(2), policy=policy)
    client.resume()
    resumed.set()
    assert versions(late.result()) == {2}


def test_a_call_that_is_paused_again_as_it_is_let_in_takes_the_later_version(
    graph, tiny, policy, monkeypatch
):
    client, ask, in_order = graph.client, Leases._ask, asyncio.Lock()
    answered, resumed = threading.Event(), threading.Event()

    async def answer_late(*args):
        async with in_order:
            await ask(*args)
            answered.set()
            await asyncio.to_thread(resumed.wait, 60)

    client.publish(tiny.adapter(1), policy=policy)
    client.pause("keep")
    waiting = client.submit(ids(5), policy=policy, **SHORT)
    wait_for_queued(client, 1)
    monkeypatch.setattr(Leases, "_ask", answer_late)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(client.resume)
        assert answered.wait(60)
        client.pause("keep")
        client.publish(tiny.adapter(2), policy=policy)
        threads.submit(client.resume)
        eventually(lambda: not client.status()["paused"])
        resumed.set()
    assert versions(waiting.result()) == {2}
