"""Partial rollouts, and versions that change in flight. Each backend's part is in conformance."""

import asyncio
import pickle

from deployments.router.service import RolloutService
from rollgraph import Prompt
from tests.support.graphs import ENDLESS, Stream, eventually
from tests.support.models import EOS, assert_spans_true, assert_true_to, ids


def test_a_deadline_returns_what_exists_and_it_can_be_continued(graph, tiny, policy, monkeypatch):
    client, expire, waits = graph.client, RolloutService._expire, []
    client.publish(tiny.adapter(1), policy=policy)

    async def expire_after_some_tokens(rollouts, at, requests):
        waits.append(at - asyncio.get_running_loop().time())
        while not all(
            sample.rollout.token_ids for request in requests for sample in request.samples
        ):
            await asyncio.sleep(0.001)
        await expire(rollouts, 0, requests)

    monkeypatch.setattr(RolloutService, "_expire", expire_after_some_tokens)
    options = {"n": 2, "policy": policy, "top_logprobs": 2, **ENDLESS}
    groups = client.generate([Prompt(ids(5), "note")], deadline_s=1000, **options)
    [cut] = pickle.loads(pickle.dumps(groups))
    assert 500 < waits[0] <= 1000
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


def test_a_deadline_ends_work_that_makes_no_progress(graph):
    graph.steps_left = 0
    [group] = graph.client.generate([ids(5)], deadline_s=0.01)
    assert (group.rollouts[0].finish_reason, group.rollouts[0].token_ids) == ("deadline", [])


def test_first_ends_a_group_early(graph):
    options = {"n": 8, "first": 2, "logit_bias": {EOS: 8}, "seed": 1, "max_tokens": 1000}
    [group] = graph.client.generate([ids(5)], **options)
    reasons = [rollout.finish_reason for rollout in group.rollouts]
    assert set(reasons) == {"stop", "abort"}
    assert reasons.count("stop") >= 2  # more may end before the others are called back


def test_switching_versions_in_flight(graph, tiny, policy, accepted):
    client, options = graph.client, {"policy": policy, **ENDLESS}
    client.publish(tiny.adapter(1), policy=policy)
    keeps = client.submit(ids(5), **options)
    eventually(lambda: accepted)
    with Stream(graph, prompt=ids(5), on_update="switch", **options) as stream:
        stream.read(1)
        requests = list(graph.instance("router")._scheduler.requests)
        [request] = [request for request in requests if request.follows_updates]
        spans = request.samples[0].rollout.weight_versions
        for seed in (2, 3):
            client.publish(tiny.adapter(seed), policy=policy)
            eventually(lambda seed=seed: spans[-1].version == seed)
        client.pause("abort", policy)
        group = stream.finish()
    assert [span.version for span in group.rollouts[0].weight_versions] == [1, 2, 3]
    assert_spans_true({seed: tiny.adapter(seed) for seed in (1, 2, 3)}, group)
    assert_true_to(tiny.adapter(1), keeps.result())
