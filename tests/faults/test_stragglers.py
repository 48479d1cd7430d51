"""A rollout that would end last moves to a quicker replica."""

import pytest

from tests.support import memory
from tests.support.faults import FaultyReplica
from tests.support.graphs import eventually, pool


def test_a_straggler_leaves_a_slow_replica_and_comes_out_the_same(micro):
    options = {"n": 2, "max_tokens": 300, "ignore_eos": True, "seed": 0, "frequency_penalty": 0.5}
    with memory.deploy(
        FaultyReplica, model=micro.source, pools=[pool("fast"), pool("slow")]
    ) as graph:
        graph.wait_for_replicas(2)
        [calm] = graph.client.generate(["Once"], pool="fast", **options)
        eventually(graph.is_idle)
        [group] = graph.client.generate(["Once"], **options)
        assert graph.client.status()["totals"]["moves"] == 1
    paths = [[span.replica[:4] for span in r.weight_versions] for r in group.rollouts]
    assert sorted(paths) == [["fast"], ["slow", "fast"]]
    assert [(r.token_ids, r.text) for r in group.rollouts] == [
        (r.token_ids, r.text) for r in calm.rollouts
    ]
    for own, unmoved in zip(group.rollouts, calm.rollouts, strict=True):
        assert own.logprobs == pytest.approx(unmoved.logprobs, abs=1e-3)
