"""/metrics."""

import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.graphs import eventually, replicas_of
from tests.support.models import ids


def scrape(graph):
    text = httpx.get(f"{graph.url}/metrics", timeout=60).text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    totals = {}
    for sample in samples:
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return text, samples, totals


def test_metrics_count_what_happened(graph, tiny, policy):
    eventually(graph.is_idle)
    before, policy = scrape(graph)[2], f'{policy} "quoted\\'
    graph.client.publish(tiny.adapter(1), policy=policy)
    for _ in range(2):
        graph.client.generate([ids(40, 5)], n=2, max_tokens=5, ignore_eos=True, policy=policy)
    eventually(graph.is_idle)
    text, samples, after = scrape(graph)
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    assert gained["rollgraph_tokens_total"] == gained["vllm:generation_tokens_total"] == 20
    assert gained["rollgraph_rollouts_total"] == 4
    assert gained["rollgraph_time_to_first_token_seconds_count"] == 2
    assert gained["rollgraph_time_to_first_token_seconds_sum"] > 0
    assert gained["rollgraph_queue_seconds_count"] == gained["rollgraph_group_seconds_count"] == 2
    assert gained["rollgraph_group_seconds_sum"] > gained["rollgraph_queue_seconds_sum"] >= 0
    assert gained["rollgraph_rollout_length_tokens_count"] == 4
    assert gained["rollgraph_rollout_length_tokens_sum"] == 20
    assert gained["rollgraph_publish_seconds_count"] == 1
    assert (gained["vllm:prefix_cache_hits_total"], gained["vllm:prefix_cache_queries_total"]) == (
        64,
        160,
    )
    lags = [
        s.value
        for s in samples
        if s.name == "rollgraph_version_lag" and s.labels["policy"] == policy
    ]
    assert lags == [0, 0]
    assert "# HELP rollgraph_computed_tokens_total Run through the model\n" in text
    # As TRL finds them.
    assert re.search(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="[1-9]\d*"', text, re.M)
    for name in (
        "kv_cache_usage_perc",
        "num_requests_waiting",
        "num_requests_running",
        "num_preemptions_total",
    ):
        assert re.findall(rf"^vllm:{name}\{{.*\}} (\S+)", text, re.M) == ["0.0"]


def test_counters_do_not_fall_when_a_replica_leaves(graph):
    for _ in range(2):
        [group] = graph.client.generate([ids(40, 6)], max_tokens=2)
    eventually(graph.is_idle)
    before = scrape(graph)[2]
    assert before["vllm:prefix_cache_hits_total"] > 0
    [leaving] = [replica for replica in graph.replicas() if replica["id"] in replicas_of(group)]
    graph.kill(leaving)
    eventually(lambda: leaving["id"] not in [replica["id"] for replica in graph.replicas()])
    graph.wait_for_replicas(2)
    after = scrape(graph)[2]
    counters = [name for name in before if name.startswith("vllm:") and name.endswith("_total")]
    assert len(counters) == 4
    assert [name for name in counters if after[name] < before[name]] == []


def test_a_new_router_does_not_count_the_replicas_past_again(graph):
    graph.client.generate([ids(40, 7)], max_tokens=2)
    eventually(graph.is_idle)
    graph.kill("router")
    graph.wait_for_replicas(2)
    graph.client.generate([ids(30, 8)], max_tokens=2)
    eventually(graph.is_idle)
    assert scrape(graph)[2]["vllm:prefix_cache_queries_total"] == 30
