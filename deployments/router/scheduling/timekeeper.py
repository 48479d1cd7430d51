"""What the replicas do with their time, and so what queued work is really waiting for.

While one of four replicas is lost or loads weights, a quarter of each wait is put down to that.
"""

import itertools
import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from deployments.protocol import Load
from deployments.router.request import Request, Tags
from deployments.router.scheduling.queue import Lane
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.stopwatch import DelayMeter, Delays
from rollgraph.timings import Moment
from weights.adapter import Base

MISSED_S = 900.0  # after this, a lost replica is taken not to be coming back
MAX_OUTAGES = 1024


class Outage(NamedTuple):
    """A time in which a replica could run nothing."""

    replica: str
    kind: Literal["weights", "lost"]
    began_at: float
    ended_at: float


class _Loss(NamedTuple):
    replica: str
    tags: Tags
    at: float


class Timekeeper:
    """Owns the totals of the replicas' time, their outages, and a meter for each kind of wait."""

    def __init__(self, replicas: Mapping[str, ReplicaState], now: float) -> None:
        self.paused = DelayMeter(Delays(paused=1.0))
        self._replicas = replicas
        self._name = uuid.uuid4().hex[:8]
        self._meters: dict[tuple[Base, Tags], DelayMeter] = {}
        self._ready: set[ReplicaState] = set()
        self._loading_since: dict[str, float] = {}  # by replica
        self._losses: list[_Loss] = []  # that have not been made good
        self._outages: deque[Outage] = deque(maxlen=MAX_OUTAGES)  # in the order of their ends
        self._reviewed_at = now
        self._totals = (0.0, 0.0, 0.0)  # as in `Moment`
        self._rates = (0.0, 0.0, 0.0)

    def meter(self, request: Request) -> DelayMeter:
        """For a request that is in the queue."""
        need = request.base, request.eligible_tags
        return self._meters.get(need) or self._meters.setdefault(need, DelayMeter())

    def review(self, lanes: Iterable[Lane], now: float) -> None:
        """Called after anything has changed. All is taken to stay so until the next call."""
        ready = {replica for replica in self._replicas.values() if replica.ready}
        self._note_losses_made_good(ready - self._ready, now)
        self._note_loads(ready, now)
        self._ready = ready
        self._totals = self._totals_until(now)
        self._reviewed_at = now
        busy = filled = 0.0
        for replica in ready:
            if replica.samples:
                busy += replica.loading_share < 1
                filled += min(1.0, replica.fill * (1 - replica.loading_share))
        self._rates = len(ready), busy, filled
        needs = {(lane.base, lane.eligible_tags) for lane in lanes}
        self._meters = {need: self._meters[need] for need in needs}
        for need, meter in self._meters.items():
            meter.divide(self._shares(*need), now)

    def note_loss(self, replica: ReplicaState, now: float) -> None:
        """While it still has its tags and its samples. One that hung was lost some time ago."""
        laps = [sample.laps[-1] for sample in replica.samples.values()]
        lost_at = max((lap.ended_at for lap in laps), default=now)
        for (_, tags), meter in self._meters.items():
            if replica.tags & tags:
                count = sum(bool(one.tags & tags) for one in self._replicas.values())
                count += sum(bool(loss.tags & tags) for loss in self._losses)
                meter.add(Delays(lost=(now - lost_at) / count))
        self._losses.append(_Loss(replica.id, replica.tags, lost_at))

    def moment(self, now: float, unix_time: float) -> Moment:
        return Moment(self._name, unix_time, *self._totals_until(now))

    def outages(self, since: float, now: float) -> list[Outage]:
        ended = itertools.takewhile(lambda one: one.ended_at > since, reversed(self._outages))
        return [
            *ended,
            *(Outage(replica, "weights", at, now) for replica, at in self._loading_since.items()),
            *(Outage(loss.replica, "lost", loss.at, now) for loss in self._losses),
        ]

    def _totals_until(self, now: float) -> tuple[float, float, float]:
        replica_s, busy_s, filled_s = self._totals
        ready, busy, filled = self._rates
        seconds = now - self._reviewed_at
        return replica_s + ready * seconds, busy_s + busy * seconds, filled_s + filled * seconds

    def _shares(self, base: Base, tags: Tags) -> Delays:
        """Of the replicas that could be running this work, the shares that load and are lost."""
        suited = [replica for replica in self._ready if replica.tags & tags]
        # One that serves other weights counts only if the work has to wait for it to change.
        own = [one for one in suited if one.base == base or one.changing or one.closed] or suited
        loading = sum(
            1.0 if one.changing or one.closed or one.base != base else one.loading_share
            for one in own
        )
        lost = sum(bool(loss.tags & tags) for loss in self._losses)
        count = len(own) + lost or 1
        return Delays(weights=loading / count, lost=lost / count)

    def _note_losses_made_good(self, newcomers: set[ReplicaState], now: float) -> None:
        for loss in list(self._losses):
            successor = next((one for one in newcomers if one.tags & loss.tags), None)
            if successor or now - loss.at > MISSED_S:
                newcomers = newcomers - {successor}
                self._losses.remove(loss)
                self._outages.append(Outage(loss.replica, "lost", loss.at, now))

    def _note_loads(self, ready: set[ReplicaState], now: float) -> None:
        before = self._loading_since
        self._loading_since = {
            one.id: before.get(one.id, now) for one in ready if isinstance(one.changing, Load)
        }
        for replica in before.keys() - self._loading_since.keys():
            self._outages.append(Outage(replica, "weights", before[replica], now))
