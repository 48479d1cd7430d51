"""A graph in bfloat16, which is what a GPU runs."""

import statistics

import pytest

from tests.support import models
from tests.support.engines import ALL, SMALL_VLLM, need
from tests.support.graphs import Stream, pool
from tests.support.models import ids

MEAN_GAP = 0.08  # each test shows that the wrong weights are further off than this


def mean_gap(model, group):
    gaps = []
    for rollout in group.rollouts:
        expected = models.logprobs(model, group.prompt_token_ids, rollout.token_ids)
        gaps += [abs(a - b) for a, b in zip(rollout.logprobs, expected, strict=True)]
    return statistics.mean(gaps)


@pytest.mark.parametrize("backends", [["torch"], pytest.param(ALL, marks=pytest.mark.extended)])
def test_adapters_full_weights_and_a_lost_router(cluster, tiny, backends):
    if "vllm" in backends:
        need("vllm", "mlx_lm")
    pools = [pool(b, backend=b, engine=SMALL_VLLM if b == "vllm" else {}) for b in backends]
    with cluster.deploy(model=tiny.source, dtype="bfloat16", pools=pools) as graph:
        graph.wait_for_replicas(len(pools))
        assert {replica["dtype"] for replica in graph.replicas()} == {"bfloat16"}
        for model in (tiny.adapter(1), tiny.retrained(1)):
            graph.client.publish(model)
            for name in backends:
                [group] = graph.client.generate([ids(40)], n=4, max_tokens=12, seed=0, pool=name)
                assert mean_gap(model, group) < MEAN_GAP < mean_gap(tiny.base, group)
            assert {report.verdict for report in graph.client.verify(against=model)} == {"ok"}
            assert not any(report.ok for report in graph.client.verify(against=tiny.base))
        with Stream(graph, prompt=ids(9), max_tokens=200, ignore_eos=True, pool="torch") as stream:
            stream.read(1)
            graph.kill("router")
            group = stream.finish()
        assert len(group.rollouts[0].token_ids) == 200
        assert mean_gap(model, group) < MEAN_GAP
