"""Partial rollouts, in-flight updates and pausing, on every backend."""

import pickle
import time

import pytest

from rollgraph import InvalidRequest, Prompt
from tests.support import models
from tests.support.engines import ALL
from tests.support.graphs import ENDLESS, Stream, eventually
from tests.support.models import EOS, assert_spans_true, assert_true_to, ids


@pytest.fixture(params=ALL)
def pool(request):
    return request.param


@pytest.fixture
def client(mixed):
    yield mixed.client
    mixed.client.resume()
    eventually(mixed.is_idle)


def computed(graph, pool):
    return graph.replicas(pool)[0]["stats"]["computed_tokens"]


def under_way(graph, pool, start):
    """The result of `start`, once its rollouts have some tokens."""
    before = computed(graph, pool)
    result = start()
    eventually(lambda: computed(graph, pool) > before + 30)
    return result


def test_a_deadline_returns_what_exists_and_it_can_be_continued(client, pool, tiny, policy):
    client.publish(tiny.adapter(1), policy=policy)
    options = {"n": 2, "pool": pool, "policy": policy, "top_logprobs": 2, **ENDLESS}
    client.generate([ids(5)], **{**options, "max_tokens": 1})  # so that the version is loaded
    [cut] = pickle.loads(
        pickle.dumps(client.generate([Prompt(ids(5), "note")], deadline_s=1.5, **options))
    )
    assert {rollout.finish_reason for rollout in cut.rollouts} == {"deadline"}
    assert_true_to(tiny.adapter(1), cut)
    budget = max(len(rollout.token_ids) for rollout in cut.rollouts) + 4
    client.publish(tiny.adapter(2), policy=policy)
    [whole] = client.continue_rollouts([cut], max_tokens=budget)
    assert whole.metadata == "note"
    for before, after in zip(cut.rollouts, whole.rollouts, strict=True):
        seam = len(before.token_ids)
        assert (after.token_ids[:seam], after.finish_reason) == (before.token_ids, "length")
        assert len(after.token_ids) == len(after.top_logprobs) == budget  # no fresh budget
        assert [(s.version, s.end) for s in after.weight_versions] == [(1, seam), (2, budget)]
        assert after.text == tiny.tokenizer.decode(after.token_ids, skip_special_tokens=True)
    assert_spans_true({1: tiny.adapter(1), 2: tiny.adapter(2)}, whole)
    assert client.continue_rollouts([whole])[0].rollouts == whole.rollouts


def interrupted(group, count):
    """`group` as it was after `count` tokens."""
    group = pickle.loads(pickle.dumps(group))
    for rollout in group.rollouts:
        del rollout.token_ids[count:], rollout.logprobs[count:]
        rollout.finish_reason, rollout.stop_reason, rollout.weight_versions = "abort", None, []
    return group


def test_stop_strings_min_tokens_and_penalties_hold_across_the_seam(client, pool, tiny):
    def same_when_interrupted(count, **options):
        [whole] = client.generate([ids(6)], pool=pool, temperature=0, max_tokens=10, **options)
        [again] = client.continue_rollouts([interrupted(whole, count)])
        a, b = whole.rollouts[0], again.rollouts[0]
        assert (a.token_ids, a.text, a.stop_reason) == (b.token_ids, b.text, b.stop_reason)
        assert models.gap(a.logprobs, b.logprobs) < models.TOLERANCE
        return a

    free = same_when_interrupted(6)
    seam = len(tiny.tokenizer.decode(free.token_ids[:5]))
    assert len(same_when_interrupted(5, stop=free.text[seam - 3 : seam + 1]).token_ids) == 6
    assert len(same_when_interrupted(3, min_tokens=5, logit_bias={EOS: 100}).token_ids) == 6
    same_when_interrupted(2, repetition_penalty=1.3, logit_bias={100: 14})
    counted = {"frequency_penalty": 2, "logit_bias": {100: 14}}
    if pool == "vllm":
        with pytest.raises(InvalidRequest, match="frequency_penalty across a continuation"):
            same_when_interrupted(2, **counted)
    else:
        same_when_interrupted(2, **counted)


def test_a_continuation_does_not_replay_its_noise(client, pool):
    flat = {"temperature": 2, "logit_bias": dict.fromkeys(range(100, 1100), 100), "seed": 0}
    [whole] = client.generate([ids(6)], pool=pool, max_tokens=16, **flat)
    [again] = client.continue_rollouts([interrupted(whole, 8)])
    tokens = again.rollouts[0].token_ids
    assert sum(a == b for a, b in zip(tokens[:8], tokens[8:], strict=True)) < 2
    assert pool == "vllm" or tokens == whole.rollouts[0].token_ids


def test_first_ends_a_group_early(client, pool):
    options = {"n": 8, "first": 2, "logit_bias": {EOS: 8}, "seed": 1, "max_tokens": 1000}
    [group] = client.generate([ids(5)], pool=pool, **options)
    reasons = [rollout.finish_reason for rollout in group.rollouts]
    assert set(reasons) == {"stop", "abort"}
    assert 2 <= reasons.count("stop") <= 4  # more than two may end in one step


def test_switching_versions_in_flight(client, mixed, pool, tiny, policy, accepted):
    client.publish(tiny.adapter(1), policy=policy)
    options = {"pool": pool, "policy": policy, **ENDLESS}
    keeps = client.submit(ids(5), **options)
    eventually(lambda: accepted)
    with Stream(mixed, prompt=ids(5), on_update="switch", **options) as stream:
        stream.read(5)
        for seed in (2, 3):
            client.publish(tiny.adapter(seed), policy=policy)
            client.generate([ids(5)], **{**options, "max_tokens": 2})  # the version is loaded
            time.sleep(1)
        client.pause("abort", policy)
        group = stream.finish()
    assert [span.version for span in group.rollouts[0].weight_versions] == [1, 2, 3]
    assert_spans_true({seed: tiny.adapter(seed) for seed in (1, 2, 3)}, group)
    assert_true_to(tiny.adapter(1), keeps.result())


def test_pause_abort(client, mixed, pool):
    futures = under_way(
        mixed, pool, lambda: [client.submit(ids(5, i), n=4, pool=pool, **ENDLESS) for i in range(6)]
    )
    client.pause("abort")
    assert mixed.running() == 0
    assert {r.finish_reason for future in futures for r in future.result(30).rollouts} == {"abort"}
    later = client.submit(ids(5), pool=pool, max_tokens=2)
    eventually(lambda: client.status()["queued"] == 1)
    assert (client.status()["paused"], later.done()) == ([{"policy": None, "mode": "abort"}], False)
    client.resume()
    assert later.result(60).rollouts[0].finish_reason == "length"


def test_pause_wait(client, mixed, pool, accepted):
    options = {"n": 6, "pool": pool, "max_tokens": 20, "ignore_eos": True}
    futures = [client.submit(ids(5, i), **options) for i in range(4)]
    eventually(lambda: len(accepted) == 4)
    client.pause("wait")
    assert (mixed.running(), client.status()["queued"]) == (0, 0)
    assert {r.finish_reason for future in futures for r in future.result(30).rollouts} == {"length"}


def test_pause_keep_one_policy_and_publish_meanwhile(client, mixed, pool, tiny, policy):
    client.publish(tiny.adapter(1), policy=policy)
    options = {"pool": pool, "policy": policy, **ENDLESS}
    futures = under_way(
        mixed,
        pool,
        lambda: [client.submit(ids(5), on_update=how, **options) for how in ("finish", "switch")],
    )
    client.pause("keep", policy)
    assert (mixed.running(), client.status()["queued"]) == (0, 2)
    assert client.generate([ids(5)], pool=pool, max_tokens=2)  # another policy goes on
    client.publish(tiny.adapter(2), policy=policy)
    under_way(mixed, pool, lambda: client.resume(policy))
    client.generate([ids(5)], **{**options, "max_tokens": 20})  # both have new tokens by now
    groups = [future.abort() for future in futures]
    assert [[s.version for s in g.rollouts[0].weight_versions] for g in groups] == [[1], [1, 2]]
    for group in groups:
        assert_spans_true({1: tiny.adapter(1), 2: tiny.adapter(2)}, group)


def test_lower_priority_numbers_run_first(client, pool):
    client.pause("keep")
    order = []
    for priority in (5, -1, 2):
        future = client.submit(
            ids(5), n=16, pool=pool, priority=priority, max_tokens=4, ignore_eos=True
        )
        future.add_done_callback(lambda _, priority=priority: order.append(priority))
    eventually(lambda: client.status()["queued"] == 48)
    client.resume()
    eventually(lambda: len(order) == 3)
    assert order == [-1, 2, 5]


def test_a_killed_replicas_rollouts_go_on_on_another_backend(client, mixed, pool, tiny, policy):
    client.publish(tiny.adapter(1), policy=policy)
    options = {"n": 3, "policy": policy, "max_tokens": 300, "ignore_eos": True}
    [victim] = mixed.replicas(pool)
    with Stream(mixed, prompt=ids(5), **options) as stream:  # one sample on each backend
        stream.read(1)
        mixed.kill(victim)
        group = stream.finish()
    assert [len(rollout.token_ids) for rollout in group.rollouts] == [300] * 3
    assert_true_to(tiny.adapter(1), group)
    eventually(lambda: victim["id"] not in [replica["id"] for replica in mixed.replicas()])
    mixed.wait_for_replicas(3)
