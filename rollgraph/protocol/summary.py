"""What decided the wall time of some groups.

They took as long as the rollout that ended last, so its timings are their critical path.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from rollgraph.errors import InvalidRequest
from rollgraph.timings import Timings
from rollgraph.types import Group

Cause = Literal[
    "longest_rollout",
    "queue",
    "weights",
    "lost_replica",
    "pause",
    "admission",
    "restart",
    "late_submit",
]
ActivityKind = Literal["queue", "weights", "prefill", "decode", "lost"]

NAMES: dict[Cause, str] = {
    "longest_rollout": "the longest rollout",
    "queue": "the queue",
    "weights": "a weight load",
    "lost_replica": "a lost replica",
    "pause": "a pause",
    "admission": "admitting the prompts",
    "restart": "a restart of the router or the ingress",
    "late_submit": "the wait for the last prompt to be submitted",
}
WORTH_NAMING = 0.1  # of the wall time: the sentence names a second cause that has this much


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Why some groups took as long as they did. `seconds` adds up to `wall_s`."""

    cause: Cause  # the one with the most seconds
    sentence: str
    began_at: float  # in Unix seconds, on the router's clock
    wall_s: float
    seconds: dict[Cause, float]
    idle_share: float  # of the ready replicas' time, in which they ran nothing for anyone
    fill: float  # the mean share of their `max_sequences` that was in use
    groups: int
    rollouts: int
    tokens: int
    longest_tokens: int
    median_tokens: int
    cached_share: float | None  # of the prompts' tokens

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class Activity:
    """One bar of a call's timeline, in seconds from the call's start."""

    replica: str | None  # None for the router's queue
    kind: ActivityKind
    start_s: float
    end_s: float
    rollouts: int  # 0 for what befell a whole replica: a load of full weights, or its loss


@dataclass(frozen=True)
class CallRecord:
    """What the router knows of a call that has ended. It has no text of the caller's."""

    id: str
    summary: Summary
    versions: list[tuple[str, int]]  # each a policy and a number
    spans: list[Activity]


def summarize(groups: Iterable[Group]) -> Summary:
    """Say what decided the time from the first of these groups' calls until the last one ended."""
    if isinstance(groups, Group):
        raise InvalidRequest("groups must be a list; for one group, pass [group]", "groups")
    tally = Tally()
    for index, group in enumerate(groups):
        if not isinstance(group, Group) or group.timings is None:
            raise InvalidRequest(f"groups[{index}] is not a Group that a graph made", "groups")
        tally.add(group)
    if not tally.timings:
        raise InvalidRequest("there are no groups to summarize", "groups")
    return tally.summary()


@dataclass
class Tally:
    """Keeps the little that a summary needs of each group, so that its tokens can be freed."""

    timings: list[Timings] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    prompt_tokens: int = 0  # of the groups for which it is known how many were cached
    cached_tokens: int = 0

    def add(self, group: Group) -> None:
        assert group.timings
        self.timings.append(group.timings)
        self.lengths += [len(rollout.token_ids) for rollout in group.rollouts]
        if group.timings.cached_tokens is not None:
            self.prompt_tokens += len(group.prompt_token_ids)
            self.cached_tokens += group.timings.cached_tokens

    def summary(self) -> Summary:
        first, last = _first_and_last(self.timings)
        began, ended = first.began, last.ended
        seconds: dict[Cause, float] = {
            "longest_rollout": last.prefill_s + last.decode_s,
            "queue": last.queued_s,
            "weights": last.weights_s,
            "lost_replica": last.lost_s,
            "pause": last.paused_s,
            "admission": last.admission_s,
            "restart": last.resent_s,
            "late_submit": last.began.at - began.at,
        }
        idle_share = fill = 0.0
        if (replica_s := ended.replica_s - began.replica_s) > 0:
            idle_share = _share(1 - (ended.busy_s - began.busy_s) / replica_s)
            fill = _share((ended.filled_s - began.filled_s) / replica_s)
        causes = sorted(seconds, key=seconds.__getitem__, reverse=True)
        median, longest = statistics.median_low(self.lengths), max(self.lengths)
        wall_s = ended.at - began.at
        parts = [
            f"{_duration(seconds[cause])} went to {_name(cause, last.tokens, median, longest)}"
            for cause in causes[:2]
            if cause == causes[0] or seconds[cause] > WORTH_NAMING * wall_s
        ]
        return Summary(
            cause=causes[0],
            sentence=f"Of {_duration(wall_s)}, {' and '.join(parts)}; "
            f"the replicas were idle {idle_share:.0%} of the time.",
            began_at=began.at,
            wall_s=wall_s,
            seconds=seconds,
            idle_share=idle_share,
            fill=fill,
            groups=len(self.timings),
            rollouts=len(self.lengths),
            tokens=sum(self.lengths),
            longest_tokens=longest,
            median_tokens=median,
            cached_share=self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None,
        )


def _first_and_last(timings: list[Timings]) -> tuple[Timings, Timings]:
    """The group that began first and the one that ended last, by a single router's clock.

    Of several routers, the one that saw the longest time counts. After a restart that is the new
    one, since a prompt that is sent again says how old it is.
    """
    by_router: dict[str, list[Timings]] = defaultdict(list)
    for one in timings:
        by_router[one.ended.router].append(one)
    pairs = [
        (min(own, key=lambda one: one.began.at), max(own, key=lambda one: one.ended.at))
        for own in by_router.values()
    ]
    return max(pairs, key=lambda pair: pair[1].ended.at - pair[0].began.at)


def _name(cause: Cause, tokens: int, median: int, longest: int) -> str:
    if cause == "longest_rollout":
        name = NAMES[cause] if tokens == longest else "the rollout that ended last"
        return f"{name} ({tokens:,} tokens, against a median of {median:,})"
    return NAMES[cause]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _share(value: float) -> float:
    """Differences of large sums may be a little out of range."""
    return min(1.0, max(0.0, value))
