"""Where one request's time goes, on the router's clock. Replicas report only durations.

Little is noted while it runs. The sums are made once, for the sample that ends last.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from deployments.protocol import Progress, Start


class Delays(NamedTuple):
    """Seconds of a wait, or shares of it, that have some other cause than the work ahead."""

    paused: float = 0.0
    weights: float = 0.0
    lost: float = 0.0

    def plus(self, other: "Delays", times: float = 1.0) -> "Delays":
        return Delays(
            self.paused + other.paused * times,
            self.weights + other.weights * times,
            self.lost + other.lost * times,
        )


NO_DELAYS = Delays()


class DelayMeter:
    """Running totals for all the requests that wait for the same thing."""

    def __init__(self, shares: Delays = NO_DELAYS) -> None:
        self._shares = shares  # of each second that passes
        self._totals = NO_DELAYS
        self._since = 0.0

    def read(self, now: float) -> Delays:
        if self._shares == NO_DELAYS:
            return self._totals
        return self._totals.plus(self._shares, now - self._since)

    def divide(self, shares: Delays, now: float) -> None:
        """Share the time out in this way from now on."""
        self._totals = self.read(now)
        self._shares = shares
        self._since = now

    def add(self, seconds: Delays) -> None:
        """For time whose cause has only now come to light."""
        self._totals = self._totals.plus(seconds)


@dataclass(slots=True)
class Stint:
    """Samples of a request that went to one replica together."""

    replica: str
    rollouts: int
    placed_at: float
    delays: Delays  # the request's, until then
    ended_at: float  # or when it last made progress
    start: Start | None = None  # of the first sample to report
    first_token_at: float | None = None


@dataclass(slots=True)
class Lap:
    """One sample's part in a stint."""

    stint: Stint
    ended_at: float  # or when it last made progress
    start: Start | None = None
    first_token_at: float | None = None
    returned_at: float | None = None  # if it went back to wait
    delays: Delays = NO_DELAYS  # the request's, when it returned
    lost: bool = False  # with its replica


class Stopwatch:
    """Owns a request's stints, and the causes of its waits between them."""

    def __init__(self, rollouts: int) -> None:
        self.rollouts = rollouts  # that are to be run
        self.submitted_at = 0.0
        self.stints: list[Stint] = []
        self.cached_tokens: int | None = None  # the fewest that any of its prefills found
        self._meter: DelayMeter | None = None
        self._reading = NO_DELAYS
        self._delays = NO_DELAYS

    def wait_on(self, meter: DelayMeter | None, now: float) -> None:
        """With None, none of its samples is waiting."""
        if meter is not self._meter:
            self._delays = self._delays_until(now)
            self._meter = meter
            self._reading = meter.read(now) if meter else NO_DELAYS

    def placed(self, replica: str, rollouts: int, now: float) -> Stint:
        self.stints.append(Stint(replica, rollouts, now, self._delays_until(now), ended_at=now))
        return self.stints[-1]

    def progressed(self, lap: Lap, progress: Progress, now: float) -> None:
        stint = lap.stint
        lap.ended_at = stint.ended_at = now
        if progress.delta.token_ids and lap.first_token_at is None:
            lap.first_token_at = max(stint.placed_at, now - progress.age_s)
        if start := progress.start:
            lap.start = start
            if stint.start is None:
                stint.start = start
                stint.first_token_at = lap.first_token_at
            if (cached := start.cached_tokens) is not None:
                known = self.cached_tokens
                self.cached_tokens = cached if known is None else min(known, cached)

    def returned(self, lap: Lap, now: float) -> None:
        lap.returned_at = now
        lap.delays = self._delays_until(now)

    def seconds(self, laps: list[Lap], now: float) -> dict[str, float]:
        """The life of a sample that has just ended, under the names of `Timings`.

        A lost replica is charged with all the time from the sample's last progress on it until its
        next token, but for pauses.
        """
        spent: dict[str, float] = defaultdict(float)
        waiting_since: float | None = self.submitted_at
        before = NO_DELAYS
        recovering = False
        for lap in laps:
            stint = lap.stint
            if waiting_since is not None:
                waited_s = stint.placed_at - waiting_since
                _add_wait(spent, waited_s, stint.delays.plus(before, -1), recovering)
            # One that was cut off, and never handed back, has run until now.
            _add_lap(spent, lap, now if lap.returned_at is None else lap.returned_at, recovering)
            recovering = lap.lost or (recovering and lap.first_token_at is None)
            waiting_since, before = lap.returned_at, lap.delays
        if waiting_since is not None:
            delays = self._delays_until(now).plus(before, -1)
            _add_wait(spent, now - waiting_since, delays, recovering)
        return spent

    def _delays_until(self, now: float) -> Delays:
        if self._meter is None or (reading := self._meter.read(now)) is self._reading:
            return self._delays
        return self._delays.plus(reading).plus(self._reading, -1)


def _add_wait(spent: dict[str, float], seconds: float, delays: Delays, recovering: bool) -> None:
    if recovering:
        _share_out(spent, seconds, "lost_s", paused_s=delays.paused)
    else:
        causes = {"paused_s": delays.paused, "weights_s": delays.weights, "lost_s": delays.lost}
        _share_out(spent, seconds, "queued_s", **causes)


def _add_lap(spent: dict[str, float], lap: Lap, until: float, recovering: bool) -> None:
    worked_until = lap.ended_at if lap.lost else until
    first_token_at = worked_until if lap.first_token_at is None else lap.first_token_at
    lead_s = first_token_at - lap.stint.placed_at
    if recovering:
        spent["lost_s"] += lead_s
    else:
        weights_s, prefill_s, _ = lap.start or (0.0, 0.0, None)
        _share_out(spent, lead_s, "queued_s", weights_s=weights_s, prefill_s=prefill_s)
    spent["decode_s"] += worked_until - first_token_at
    spent["lost_s"] += until - worked_until


def _share_out(spent: dict[str, float], seconds: float, rest: str, **claims: float) -> None:
    """Each claim is met as far as the seconds go, and `rest` gets what is left."""
    for name, claim in claims.items():
        part = max(0.0, min(claim, seconds))
        spent[name] += part
        seconds -= part
    spent[rest] += seconds
