"""The router's running totals, from which /metrics and the history work out rates."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from cachetools import LRUCache
from prometheus_client import Histogram

from deployments.protocol import Progress, ReplicaInfo
from deployments.router.request import ScoreSpec
from deployments.router.scheduling.replica_state import ReplicaState
from rollgraph.timings import Timings
from rollgraph.types import Rollout

WAIT_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
TOTAL_BOUNDS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
LENGTH_BOUNDS = tuple(2**power for power in range(3, 18))
ENGINE_COUNTERS = ("preemptions", "cached_tokens", "prompt_tokens", "computed_tokens")
REPLICAS = 4096  # whose last counts are remembered, in case they attach again


class Meter:
    """Owns the counts. They travel in the status, because it is the ingress that serves them."""

    def __init__(self) -> None:
        self.retries = 0  # rollouts taken back from a replica that was lost
        self.tokens = 0
        self._rollouts: Counter[str] = Counter()
        self._engines: Counter[str] = Counter()  # of the replicas that have left, too
        self._last_stats: LRUCache[str, dict[str, int]] = LRUCache(REPLICAS)
        self._first_token = _Distribution(WAIT_BOUNDS_S)
        self._queue = _Distribution(WAIT_BOUNDS_S)
        self._total = _Distribution(TOTAL_BOUNDS_S)
        self._length = _Distribution(LENGTH_BOUNDS)

    def note(self, replica: ReplicaState, reports: Iterable[Progress]) -> None:
        """Call this before the scheduler hears of them, while their samples are on the replica."""
        now = time.monotonic()
        for progress in reports:
            sample = replica.samples.get(progress.id)
            if sample is None or isinstance(sample.request.spec, ScoreSpec):
                continue
            request = sample.request
            delta = progress.delta
            self.tokens += len(delta.token_ids)
            if delta.finish_reason:
                self._rollouts[delta.finish_reason] += 1
            if delta.token_ids and request.accepted_at is not None:
                self._first_token.observe(max(0, now - progress.age_s - request.accepted_at))
                request.accepted_at = None

    def note_engine(self, info: ReplicaInfo) -> None:
        # What it counted under an earlier router would look like a sudden rise.
        last = self._last_stats.get(info.id, info.stats)
        now = {
            name: max(info.stats[name], last.get(name, 0))
            for name in ENGINE_COUNTERS
            if name in info.stats
        }
        self._engines.update({name: count - last.get(name, 0) for name, count in now.items()})
        self._last_stats[info.id] = last | now

    def note_group(self, timings: Timings, rollouts: Iterable[Rollout]) -> None:
        self._queue.observe(timings.queued_s)
        self._total.observe(timings.total_s)
        for rollout in rollouts:
            self._length.observe(len(rollout.token_ids))

    def totals(self) -> dict[str, Any]:
        first_token = self._first_token.counts()
        return {
            "tokens": self.tokens,
            "rollouts": dict(self._rollouts),
            "retries": self.retries,
            "engines": dict(self._engines),
            "first_token": first_token | {"seconds": first_token["sum"]},
            "queue": self._queue.counts(),
            "total": self._total.counts(),
            "length": self._length.counts(),
        }


class _Distribution:
    """A histogram of Prometheus's, as plain data."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._names = [*map(str, bounds), "+Inf"]
        self._histogram = Histogram("it", "", registry=None, buckets=bounds)
        self.observe = self._histogram.observe

    def counts(self) -> dict[str, Any]:
        [histogram] = self._histogram.collect()
        [total] = [one.value for one in histogram.samples if one.name == "it_sum"]
        counts = [int(one.value) for one in histogram.samples if one.name == "it_bucket"]
        return {"sum": total, "buckets": dict(zip(self._names, counts, strict=True))}
