"""Placement and scaling, on a real cluster."""

import subprocess
import sys
from collections import Counter

from rollgraph import Prompt
from tests.support.graphs import ENDLESS, eventually, pool
from tests.support.models import assert_true_to, ids


def replicas_of(group):
    return {span.replica for rollout in group.rollouts for span in rollout.weight_versions}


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


def test_the_work_of_a_killed_caller_is_dropped(cluster, graph):
    code = (
        f"import rollgraph; rollgraph.connect({cluster.address!r}, app={graph.app!r})"
        f".generate(['a'] * 200, n=16, **{ENDLESS})"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as caller:
        try:
            eventually(graph.running)
        finally:
            caller.kill()
    eventually(graph.is_idle, 30)


def test_a_pool_scales_from_zero_on_its_backlog_and_back(cluster, tiny):
    scaling = {"min_replicas": 0, "max_replicas": 3, "upscale_delay_s": 0, "downscale_delay_s": 3}
    pools = [pool("elastic", max_sequences=4, **scaling)]
    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        client = graph.client
        assert (client.status()["pools"][0]["state"], graph.replicas()) == ("idle", [])
        client.publish(tiny.adapter(1))
        assert_true_to(tiny.adapter(1), client.generate([ids(5)], max_tokens=4)[0])
        assert len(client.status()["replicas"]) == 1

        backlog = [client.submit(ids(5, i), n=4, priority=1, **ENDLESS) for i in range(100)]
        graph.wait_for_replicas(3)
        assert [replica["versions"] for replica in graph.replicas()] == [["default@1"]] * 3
        for future in backlog:
            future.cancel()
        eventually(lambda: not graph.running())
        groups = client.generate([Prompt(ids(5), n=1)] * 3, max_tokens=4)
        assert max(Counter(r for group in groups for r in replicas_of(group)).values()) == 1
        for group in groups:  # the late ones have the version too
            assert_true_to(tiny.adapter(1), group, unlike=tiny.base)
        eventually(lambda: not client.status()["replicas"])
