"""The graph's status, as Prometheus's series: our own, and the `vllm:` ones that trainers read."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)

from rollgraph.protocol.status import Status

# By their keys in the status's totals.
_HISTOGRAMS = {
    "queue": ("rollgraph_queue_seconds", "The time that a group waited for a replica"),
    "first_token": (
        "rollgraph_time_to_first_token_seconds",
        "From a prompt's arrival to its first token",
    ),
    "total": ("rollgraph_group_seconds", "From a prompt's arrival to the end of its group"),
    "length": ("rollgraph_rollout_length_tokens", "The sampled tokens of a rollout"),
}


class Collector:
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from _of_the_graph(self._status)
        yield from _of_each_replica(self._status)
        yield from _as_vllm(self._status)


def _of_the_graph(status: Status) -> Iterator[Metric]:
    totals = status["totals"]
    yield CounterMetricFamily("rollgraph_tokens", "Sampled tokens", totals["tokens"])
    yield CounterMetricFamily("rollgraph_moves", "Stragglers moved", totals["moves"])
    yield CounterMetricFamily(
        "rollgraph_retries", "Rollouts moved off a lost replica", totals["retries"]
    )
    yield GaugeMetricFamily("rollgraph_queued", "Rollouts that wait", status["queued"])
    yield GaugeMetricFamily("rollgraph_sessions", "Open sessions", status["sessions"])
    for key, (name, meaning) in _HISTOGRAMS.items():
        buckets = list(totals[key]["buckets"].items())
        yield HistogramMetricFamily(name, meaning, buckets=buckets, sum_value=totals[key]["sum"])
    rollouts = CounterMetricFamily(
        "rollgraph_rollouts", "Rollouts that an engine ended", labels=["finish_reason"]
    )
    for reason, count in totals["rollouts"].items():
        rollouts.add_metric([reason], count)
    yield rollouts
    latest = GaugeMetricFamily("rollgraph_latest_version", "Of each policy", labels=["policy"])
    for policy, number in status["policies"].items():
        latest.add_metric([policy], number)
    yield latest
    if weights := status["weights"]:
        yield SummaryMetricFamily(
            "rollgraph_publish_seconds",
            "To check and store a version",
            weights["publishes"],
            weights["publish_s"],
        )


def _of_each_replica(status: Status) -> Iterator[Metric]:
    labels = ["pool", "replica"]
    running = GaugeMetricFamily("rollgraph_running", "Sequences on a replica", labels=labels)
    cached = CounterMetricFamily(
        "rollgraph_cached_tokens", "Taken from the prefix cache", labels=labels
    )
    computed = CounterMetricFamily(
        "rollgraph_computed_tokens", "Run through the model", labels=labels
    )
    lag = GaugeMetricFamily(
        "rollgraph_version_lag",
        "How far a replica's newest version of a policy is behind the latest",
        labels=[*labels, "policy"],
    )
    for replica in status["replicas"]:
        own = [replica["pool"], replica["id"]]
        running.add_metric(own, replica["running"])
        cached.add_metric(own, replica["stats"].get("cached_tokens", 0))
        computed.add_metric(own, replica["stats"].get("computed_tokens", 0))
        newest: dict[str, int] = {}
        for policy, _, number in (version.rpartition("@") for version in replica["versions"]):
            newest[policy] = max(newest.get(policy, 0), int(number))
        for policy in newest.keys() & status["policies"].keys():
            lag.add_metric([*own, policy], max(0, status["policies"][policy] - newest[policy]))
    yield from (running, cached, computed, lag)


def _as_vllm(status: Status) -> Iterator[Metric]:
    """The graph as one engine. The cache's gauges are left out unless every replica can tell."""
    replicas = [replica for replica in status["replicas"] if replica["state"] == "ready"]
    labels = {"model_name": status["model"], "engine": "0"}

    def total(key: str) -> int | None:
        known = replicas and all(key in replica["stats"] for replica in replicas)
        return sum(replica["stats"][key] for replica in replicas) if known else None

    capacity, used = total("cache_tokens"), total("cache_tokens_used")
    gauges = {
        "num_requests_running": sum(replica["running"] for replica in replicas),
        "num_requests_waiting": status["queued"],
        "kv_cache_usage_perc": used / capacity if capacity and used is not None else None,
    }
    # These include the replicas that have left, since Prometheus takes any fall for a reset.
    engines = status["totals"]["engines"]
    counters = {
        "generation_tokens": status["totals"]["tokens"],
        "num_preemptions": engines.get("preemptions"),
        "prefix_cache_hits": engines.get("cached_tokens"),
        "prefix_cache_queries": engines.get("prompt_tokens"),
    }
    for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for name, value in values.items():
            if value is not None:
                family = kind(f"vllm:{name}", "Over all replicas", labels=list(labels))
                family.add_metric(list(labels.values()), value)
                yield family
    if capacity:
        info = GaugeMetricFamily(
            "vllm:cache_config_info", "Over all replicas", labels=["engine", "kv_cache_size_tokens"]
        )
        info.add_metric(["0", str(capacity)], 1)
        yield info
