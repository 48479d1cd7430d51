"""Moves the rollouts that would end last to replicas on which they would end sooner."""

import heapq
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from deployments.protocol import Progress
from deployments.router.request import GenerateSpec, SampleState
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler

# Forecasts are rough, and a move costs a prefill. It must save this share of the time, and:
MIN_SHARE_SAVED, MIN_SAVED_S = 0.2, 1.0
CAUTION = 0.5  # a rollout is judged by how long it might be: this much over its forecast
MAX_WAVES = 4  # with more work than this queued, nothing is last yet
GUESTS = 0.25  # of its capacity: how many may wait on a full replica for its next free places
PACE_TOKENS = 64  # of each sequence, that a measured pace remembers


@dataclass(frozen=True)
class Pace:
    """Seconds for one step of a replica, as a line in its batch size."""

    fixed_s: float
    per_sequence_s: float

    def at(self, sequences: int) -> float:
        return self.fixed_s + self.per_sequence_s * sequences


class _Timings:
    """One replica's time per token, for batches of each order of size."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[float, float, float]] = {}  # tokens, seconds, batch sizes

    def note(self, batch: int, tokens: int, seconds: float) -> None:
        count, total_s, sizes = self._sums.get(batch.bit_length(), (0, 0, 0))
        kept = min(1, PACE_TOKENS * batch / (count or 1))
        sums = count * kept + tokens, total_s * kept + seconds, sizes * kept + batch * tokens
        self._sums[batch.bit_length()] = sums

    def pace(self, capacity: int) -> Pace | None:
        points = sorted(
            (sizes / n, total_s / n) for n, total_s, sizes in self._sums.values() if n > 8
        )
        if not points:
            return None
        (few, quick_s), (many, slow_s) = points[0], points[-1]
        slope = slow_s / (capacity + many)  # until two sizes are known: a full batch takes double
        if many - few >= capacity / 4:
            slope = min(max(0, (slow_s - quick_s) / (many - few)), slow_s / many)
        return Pace(slow_s - slope * many, slope)


@dataclass
class _Outlook:
    """A replica as it will be after the moves so far."""

    replica: ReplicaState
    pace: Pace
    load: int
    longest: float  # the most tokens that any of its rollouts may have left

    def step_s(self, more: int = 0) -> float:
        return self.pace.at(min(self.load + more, self.replica.capacity))

    def can_host(self, within_s: float) -> bool:
        """A guest slows the host's own rollouts, which must not become the last."""
        slowed = self.step_s(1) > self.step_s() and self.longest * self.step_s(1) > within_s
        return self.load < self.replica.capacity * (1 + GUESTS) and not slowed


class Stragglers:
    """Owns each replica's measured pace. It has no clock, so that it can be simulated."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._timings: WeakKeyDictionary[ReplicaState, _Timings] = WeakKeyDictionary()

    def note(self, replica: ReplicaState, reports: Iterable[Progress], now: float) -> None:
        """Before the scheduler hears of them. A sample's first report has its wait in it."""
        tokens, seconds = 0, 0.0
        for progress in reports:
            sample = replica.samples.get(progress.id)
            if sample and isinstance(sample.request.spec, GenerateSpec):
                if sample.heard_at is not None:
                    tokens += len(progress.delta.token_ids)
                    seconds += now - sample.heard_at
                sample.heard_at = now
        if tokens:
            batch = min(len(replica.samples), replica.capacity)
            self._timings.setdefault(replica, _Timings()).note(batch, tokens, seconds)

    def review(self) -> None:
        """Called regularly."""
        queue = self._scheduler.queue
        lengths = self._scheduler.placement.lengths
        paces = self._paces()
        capacity = sum(replica.capacity for replica in paces)
        if len(paces) < 2 or queue.samples.total() > MAX_WAVES * capacity:
            return
        left: dict[SampleState, float] = {}
        outlooks: dict[str, _Outlook] = {}
        for replica, pace in paces.items():
            own = lengths.left(replica.samples.values(), CAUTION)
            longest = max(own.values(), default=0)
            outlooks[replica.connection_id] = _Outlook(replica, pace, len(own), longest)
            left |= own
        # No move can end the step before all the work is done, or before the longest rollout is.
        tokens = sum(lengths.left(left).values())
        tokens += sum(lengths.expected(request) * len(request.waiting) for request in queue)
        tokens_per_s = sum(one.capacity / pace.at(one.capacity) for one, pace in paces.items())
        step_s = {id: outlook.step_s() for id, outlook in outlooks.items()}
        longest_s = max(left.values(), default=0) * min(step_s.values())
        soonest_s = max(tokens / tokens_per_s, longest_s)
        ends = {sample: left[sample] * step_s[sample.connection_id] for sample in left}
        late = [sample for sample, end_s in ends.items() if end_s > soonest_s and _may_move(sample)]
        late.sort(key=ends.__getitem__, reverse=True)
        self._move({sample: left[sample] for sample in late}, outlooks)

    def _move(self, late: dict[SampleState, float], outlooks: dict[str, _Outlook]) -> None:
        """`late` has the tokens that each straggler has left, the most urgent first."""
        offers: dict[object, list[tuple[float, str]]] = {}  # the quickest replicas for each need
        for sample, left in late.items():
            request = sample.request
            if (need := (request.spec.resumable_tags, request.base, request.version)) not in offers:
                suited = (own for own in outlooks.values() if own.replica.suits(*need))
                offers[need] = sorted((own.step_s(1), own.replica.connection_id) for own in suited)
            heap = offers[need]
            source = outlooks[sample.connection_id]
            stay_s = left * source.step_s()
            while heap and not outlooks[heap[0][1]].can_host(stay_s):
                heapq.heappop(heap)  # the samples that follow are less urgent still
            if not heap:
                continue
            host = outlooks[heap[0][1]]
            prefill = len(request.spec.prompt) + len(sample.rollout.token_ids)
            go_s = left * host.step_s(1) + prefill * host.pace.per_sequence_s
            if stay_s - go_s > max(MIN_SAVED_S, MIN_SHARE_SAVED * stay_s):
                self._scheduler.move(sample, host.replica)
                source.load -= 1
                host.load += 1
                host.longest = max(host.longest, left)
                heapq.heapreplace(heap, (host.step_s(1), host.replica.connection_id))

    def _paces(self) -> dict[ReplicaState, Pace]:
        """A replica that has not been timed is taken to be a middling one."""
        ready = [replica for replica in self._scheduler.replicas.values() if replica.ready]
        paces = {
            one: self._timings[one].pace(one.capacity) for one in ready if one in self._timings
        }
        if not (timed := [pace for pace in paces.values() if pace]):
            return {}
        usual = Pace(
            statistics.median(pace.fixed_s for pace in timed),
            statistics.median(pace.per_sequence_s for pace in timed),
        )
        return {replica: paces.get(replica) or usual for replica in ready}


def _may_move(sample: SampleState) -> bool:
    """At most once each time that its length doubles, which bounds what is computed twice."""
    request = sample.request
    if sample.ending or sample.bound_for or request.crash_count or request.detour:
        return False
    has_doubled = len(sample.rollout.token_ids) > 2 * sample.moved_at
    return has_doubled and isinstance(request.spec, GenerateSpec)
