"""The router's running totals, from which /metrics and the dashboard work out rates."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from prometheus_client import Histogram

from deployments.protocol import Progress
from deployments.router.request import ScoreSpec
from deployments.router.scheduling.replica_state import ReplicaState

FIRST_TOKEN_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Meter:
    """Owns the counts. They travel in the status, because it is the ingress that serves them."""

    def __init__(self) -> None:
        self.retries = 0  # rollouts taken back from a replica that was lost
        self._tokens = 0
        self._rollouts: Counter[str] = Counter()
        self._first_token = Histogram("wait", "", registry=None, buckets=FIRST_TOKEN_BOUNDS_S)

    def note(self, replica: ReplicaState, reports: Iterable[Progress]) -> None:
        """Call this before the scheduler hears of them, while their samples are on the replica."""
        now = time.monotonic()
        for progress in reports:
            sample = replica.samples.get(progress.id)
            if sample is None or isinstance(sample.request.spec, ScoreSpec):
                continue
            request = sample.request
            delta = progress.delta
            self._tokens += len(delta.token_ids)
            if delta.finish_reason:
                self._rollouts[delta.finish_reason] += 1
            if delta.token_ids and request.accepted_at is not None:
                self._first_token.observe(max(0, now - progress.age_s - request.accepted_at))
                request.accepted_at = None

    def totals(self) -> dict[str, Any]:
        [histogram] = self._first_token.collect()
        [seconds] = [one.value for one in histogram.samples if one.name == "wait_sum"]
        counts = [int(one.value) for one in histogram.samples if one.name == "wait_bucket"]
        buckets = dict(zip([*map(str, FIRST_TOKEN_BOUNDS_S), "+Inf"], counts, strict=True))
        return {
            "tokens": self._tokens,
            "rollouts": dict(self._rollouts),
            "retries": self.retries,
            "first_token": {"seconds": seconds, "buckets": buckets},
        }
