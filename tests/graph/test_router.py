"""Scaling, and callers that leave or stall, on a real cluster."""

import concurrent.futures
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from rollgraph import Prompt
from tests.support.graphs import ENDLESS, Stream, eventually, pool, replicas_of
from tests.support.models import assert_true_to, ids, sampled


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


@pytest.mark.extended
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


@pytest.mark.extended
def test_an_ordinary_step_is_accepted_and_starves_no_small_call(graph):
    prompts = [ids(4, i) for i in range(1024)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        huge = threads.submit(graph.client.generate, prompts, n=16, max_tokens=1)
        eventually(lambda: graph.client.status()["queued"] > 8000)
        sampled(graph.client.generate(["small"], max_tokens=1))
        assert graph.client.status()["queued"] > 4000
        assert sum(len(group.rollouts) for group in huge.result()) == 1024 * 16


def test_a_stalled_reader_holds_nothing_in_the_graph(graph):
    router = psutil.Process(graph.client.status()["router"]["pid"])
    with Stream(graph, prompt=ids(4), n=8, **{**ENDLESS, "max_tokens": 500}) as stream:
        stream.read(1)
        before = router.memory_info().rss
        eventually(graph.is_idle, 200)  # its work ends, and frees its seats and its lease
        assert router.memory_info().rss - before < 50 << 20
        assert [len(rollout.token_ids) for rollout in stream.finish().rollouts] == [500] * 8
