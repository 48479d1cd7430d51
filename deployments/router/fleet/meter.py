"""The router's running totals, from which /metrics and the dashboard work out rates."""

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from deployments.protocol import Progress
from deployments.router.request import ScoreSpec
from deployments.router.scheduling.replica_state import ReplicaState

FIRST_TOKEN_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Meter:
    def __init__(self) -> None:
        self.retries = 0  # rollouts taken back from a replica that was lost
        self._tokens = 0
        self._rollouts: Counter[str] = Counter()
        self._first_tokens = [0] * (len(FIRST_TOKEN_BOUNDS_S) + 1)
        self._first_token_s = 0.0

    def note(self, replica: ReplicaState, reports: Iterable[Progress]) -> None:
        """Before the scheduler hears of them, while their samples are still on the replica."""
        now = time.monotonic()
        for progress in reports:
            if (sample := replica.samples.get(progress.id)) is None or isinstance(
                sample.request.spec, ScoreSpec
            ):
                continue
            request, gained = sample.request, progress.gained
            self._tokens += len(gained.token_ids)
            if gained.finish_reason:
                self._rollouts[gained.finish_reason] += 1
            if gained.token_ids and request.accepted_at is not None:
                waited_s, request.accepted_at = (
                    max(0, now - progress.age_s - request.accepted_at),
                    None,
                )
                self._first_tokens[bisect.bisect_left(FIRST_TOKEN_BOUNDS_S, waited_s)] += 1
                self._first_token_s += waited_s

    def totals(self) -> dict[str, Any]:
        bounds = [*map(str, FIRST_TOKEN_BOUNDS_S), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self._first_tokens), strict=True))
        return {
            "tokens": self._tokens,
            "rollouts": dict(self._rollouts),
            "retries": self.retries,
            "first_token": {"seconds": self._first_token_s, "buckets": buckets},
        }
