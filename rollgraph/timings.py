"""Where a group's time went."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Moment:
    """A time on one router's clock, with that router's running totals of its replicas' time."""

    router: str  # Only moments of the same router may be compared.
    at: float  # in Unix seconds
    replica_s: float  # for which replicas were ready
    busy_s: float  # the part of that in which they had something to run
    filled_s: float  # the same, weighted by the share of their places that were in use


@dataclass(frozen=True, kw_only=True)
class Timings:
    """The life of a group's rollout that ended last, in seconds. The parts add up to `total_s`."""

    admission_s: float = 0.0  # Its call was tokenized and checked, and given its versions.
    paused_s: float = 0.0
    queued_s: float = 0.0  # behind other work, in the router or on a replica
    weights_s: float = 0.0  # It waited for an adapter or for full weights to load.
    prefill_s: float = 0.0
    decode_s: float = 0.0
    lost_s: float = 0.0  # what lost replicas cost it
    resent_s: float = 0.0  # before its call was sent again, since the router or the ingress died
    tokens: int = 0  # of this rollout
    cached_tokens: int | None = None  # of the prompt; None if no engine reported on it
    began: Moment
    ended: Moment

    @property
    def total_s(self) -> float:
        return self.ended.at - self.began.at
