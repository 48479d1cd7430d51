"""One MLX replica over several Ray nodes."""

import psutil
import pytest

from tests.support import models
from tests.support.engines import need
from tests.support.faults import FaultyReplica
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to, ids


@pytest.mark.extended
def test_shards_on_two_nodes_take_weights_and_fail_as_one(cluster, tmp_path):
    need("mlx_lm")
    model = models.Model(models.build(tmp_path, "llama", num_hidden_layers=5))
    nodes = [
        cluster.ray.add_node(num_cpus=cpus, labels={"kind": "mac"}, object_store_memory=1 << 27)
        for cpus in (2, 1)
    ]
    pools = [pool("split", backend="mlx", shards=3, label_selector={"kind": "mac"}), pool("spare")]
    try:
        with cluster.deploy(
            FaultyReplica, model=model.source, pools=pools, move_stragglers=False
        ) as graph:
            graph.wait_for_replicas(2)
            client, [first] = graph.client, graph.replicas("split")
            members = [first, *first["shards"]]
            assert {member["node"] for member in members} == {node.node_id for node in nodes}
            assert len({member["pid"] for member in members}) == 3
            for weights in (model.adapter(1), model.retrained(1)):
                client.publish(weights)
                for group in client.generate([ids(30), ids(5)], n=3, max_tokens=4, pool="split"):
                    assert_true_to(weights, group, unlike=model.base)
            client.sleep()
            client.wake()

            futures = [
                client.submit(ids(9, seed), max_tokens=300, ignore_eos=True) for seed in (0, 1)
            ]
            before = client.status()["totals"]["tokens"]
            eventually(
                lambda: graph.running() == 2 and client.status()["totals"]["tokens"] > before
            )
            assert graph.replicas("split")[0]["running"] == 1
            graph.kill(first["shards"][1])
            for group in (future.result(200) for future in futures):
                assert len(group.rollouts[0].token_ids) == 300
                assert_true_to(model.retrained(1), group)
            eventually(lambda: not any(psutil.pid_exists(member["pid"]) for member in members))
            graph.wait_for_replicas(2)
            [group] = client.generate([ids(9)], max_tokens=4, pool="split")
            assert_true_to(model.retrained(1), group, unlike=model.base)
    finally:
        for node in nodes:
            cluster.ray.remove_node(node)
