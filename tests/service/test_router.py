"""Where and when the router places work."""

from tests.support.graphs import ENDLESS, eventually, replicas_of
from tests.support.models import assert_true_to, ids


def test_a_group_stays_on_one_replica_unless_another_would_idle(graph):
    eventually(graph.is_idle)
    groups = graph.client.generate([ids(8, i) for i in range(6)], n=8, max_tokens=8)
    assert [len(replicas_of(group)) for group in groups] == [1] * 6
    assert len(set().union(*map(replicas_of, groups))) == 2
    [alone] = graph.client.generate([ids(8)], n=8, max_tokens=8)
    assert len(replicas_of(alone)) == 2
    assert len({tuple(rollout.token_ids) for rollout in alone.rollouts}) == 8  # unseeded


def test_work_is_handed_out_late(graph):
    futures = [graph.client.submit(ids(4, i), n=4, **ENDLESS) for i in range(20)]
    eventually(lambda: graph.client.status()["queued"] == 80 - 32)
    assert [replica["running"] for replica in graph.replicas()] == [16, 16]
    for future in futures:
        future.cancel()
    eventually(graph.is_idle)


def test_a_group_larger_than_a_replica_is_whole_in_the_end(graph, tiny):
    [group] = graph.client.generate([ids(8)], n=70, max_tokens=3)
    assert len(group.rollouts) == 70
    assert_true_to(tiny.base, group)
