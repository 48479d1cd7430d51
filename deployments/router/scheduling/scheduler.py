"""Hands work to replicas late, and takes it back. No Ray and no clock, so it can be simulated.

An unfinished unit is its job plus the tokens reported so far. Failover, draining, pausing and
switching versions are all the same move: the unit goes back to the queue and continues.
"""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from deployments.protocol import Commands, Progress
from deployments.router.request import Request, SampleState
from deployments.router.scheduling.lengths import LengthPredictor
from deployments.router.scheduling.prefixes import PrefixIndex
from deployments.router.scheduling.queue import SUSPECT_CRASHES, FairQueue, Lane
from rollgraph.protocol.options import Options
from rollgraph.protocol.rollouts import extend
from rollgraph.types import FinishReason, PauseMode, Rollout, Span
from weights.adapter import VersionKey

MAX_CRASHES = 4
PROBED_WAVES = 8  # enough known groups to end a step with short ones
PROBED_TOKENS = 256  # under this budget, order saves less than a scout's second prefill costs
LEAD = 1.25  # times its fair share: how full a replica may get for the sake of its cache
PRIVATE_LEAD = 8  # sequences more, for a prefix that nobody else wants


@dataclass(eq=False)
class ReplicaState:
    """A replica, for as long as one attachment lasts."""

    session: str
    replica: str
    capacity: int
    tags: frozenset[str] = frozenset()  # none until it is ready
    units: dict[int, SampleState] = field(default_factory=dict)  # by ticket
    orders: Commands = field(default_factory=Commands)  # not yet sent
    base: int = 0  # see changeover.py, for these five
    changing: tuple[int, int] | None = None
    closed: bool = False
    failed_base: int | None = None
    shares: bool = False
    unloadable: dict[VersionKey, tuple[float, str]] = field(default_factory=dict)  # when, and why

    @property
    def fill(self) -> float:
        return len(self.units) / self.capacity

    def suits(self, targets: frozenset[str], base: int, version: VersionKey) -> bool:
        if self.changing or self.closed or version in self.unloadable:
            return False
        return self.base == base and not self.tags.isdisjoint(targets)

    def can_run(self, job: Request) -> bool:
        return self.suits(job.wanted, job.base, job.version)

    def accepts(self, lane: Lane) -> bool:
        # Suspects never share a replica, so the next crash shows which one is guilty.
        return self.suits(lane.targets, lane.base, lane.version) and not (
            lane.suspect and any(u.job.crash_count >= SUSPECT_CRASHES for u in self.units.values())
        )


@dataclass(frozen=True)
class Pause:
    mode: PauseMode
    order: int  # jobs accepted before this are older than the pause
    asleep: bool = False


class Scheduler:
    def __init__(self, names_versions: bool = True) -> None:
        self.names_versions = names_versions
        self.seats: dict[str, ReplicaState] = {}
        self.lengths, self._prefixes = LengthPredictor(), PrefixIndex()
        self.queue = FairQueue(self._rank)
        self._capacity = 0  # of the ready seats, as last counted
        self.jobs: dict[Request, None] = {}
        self.parked: dict[Request, None] = {}  # waiting for `resume`
        self.pauses: dict[str | None, Pause] = {}  # None is the whole graph
        self.holds: Callable[[Request], bool] = lambda job: (
            False
        )  # like a pause, for a trainer's step
        self.unfinished = self.moves = 0
        self._running: Counter[str] = Counter()
        self._counter = itertools.count(time.time_ns())  # distinct from an earlier router's

    def submit(self, job: Request, known: list[Rollout] | None = None) -> None:
        """With `known` rollouts, the job ends with them at once."""
        job.order = next(self._counter)
        self.jobs[job] = None
        self.unfinished += job.unfinished
        job.needs_length_probe = self._worth_a_length_probe(job)
        if not job.unfinished:
            self._close(job)
        if known:
            waiting, job.waiting = job.waiting, []
            for unit, rollout in zip(waiting, known, strict=True):
                self._gain(unit, rollout)
            return
        for unit in list(job.waiting):
            self._prepare_to_continue(unit)
        if job.has_enough:
            self.end(job, "abort")
        self._enqueue(job)

    def assign(self) -> None:
        """Fill the seats, the emptiest first. None gets more than one group beyond its capacity."""
        if not self.queue:
            return
        ready = self._count_ready()
        heap = [(seat.fill, place) for place, seat in enumerate(ready) if seat.fill < 1]
        heapq.heapify(heap)
        split = set()
        while heap and self.queue:
            fill, place = heapq.heappop(heap)
            seat, groups = ready[place], len(self.queue)
            if fill == seat.fill:  # else it has been given work for the sake of its cache
                if (job := self.queue.pop(seat.accepts, self._running)) is None:
                    continue
                size = whole = 1 if job.needs_length_probe else len(job.waiting)
                if not seat.units and groups < len(ready):  # split rather than let others idle
                    idle = sum(not s.units and s.can_run(job) for s in ready)
                    size = math.ceil(size / math.ceil(idle / groups))
                if size < whole:  # the rest must not follow the first part for its cache
                    split.add(job)
                if home := self._home(job, seat, ready, by_prefix=job not in split):
                    size = whole
                job.begun, job.needs_length_probe = job.begun or not job.needs_length_probe, False
                units = job.waiting[: min(size, (home or seat).capacity)]
                self._place(job, units, home or seat)
            if seat.fill < 1:
                heapq.heappush(heap, (seat.fill, place))

    def move(self, unit: SampleState, seat: ReplicaState) -> None:
        """Take a running unit back, to go on at `seat`."""
        assert unit.attempt_id is not None
        unit.bound_for, unit.moved_at = seat.session, len(unit.rollout.token_ids)
        self.seats[unit.session].orders.recall.append(unit.attempt_id)
        self.moves += 1

    def report(self, seat: ReplicaState, reports: Iterable[Progress]) -> None:
        touched: dict[Request, None] = {}
        for progress in reports:
            if (unit := seat.units.get(progress.id)) is None:
                continue
            gained, job = progress.gained, unit.job
            if gained.token_ids and self.names_versions:
                start = len(unit.rollout.token_ids)
                end = start + len(gained.token_ids)
                gained.weight_versions = [Span(unit.version, start, end, seat.replica)]
            unit.held_text = progress.held_text
            if gained.finish_reason in ("stop", "length"):
                self._learn(unit, gained)
            host = self.seats.get(unit.bound_for or "")
            if gained.finish_reason or progress.returned:
                self._unplace(unit)
                touched[job] = None
            self._gain(unit, gained)
            if progress.returned:
                self._take_back(unit)
                if host and unit in job.waiting and self._welcomes(host, job):
                    self._place(job, [unit], host)
        for job in touched:
            if job.has_enough:
                self.end(job, "abort")
            self._enqueue(job)

    def vacate(self, seat: ReplicaState, cause: str | None = None) -> None:
        """Take all of a seat's work back. With a `cause`, that work may have killed it."""
        seat.tags, seat.orders.work = frozenset(), []
        for job in self.jobs:
            if seat.replica in job.detour:  # or it could be left with nowhere to go
                job.detour = frozenset()
                self._enqueue(job)
        units = list(seat.units.values())
        for unit in units:
            self._unplace(unit)
            self._take_back(unit)
        for job in dict.fromkeys(unit.job for unit in units):
            job.crash_count += cause is not None
            if job.crash_count >= MAX_CRASHES:
                self.cut(
                    job, "error", f"{job.crash_count} replicas were lost running it; last: {cause}"
                )
            self._enqueue(job)

    def end(self, job: Request, reason: FinishReason) -> None:
        """End a job early, once its replicas have handed back their last tokens."""
        self._recall(job, reason)
        self._end_waiting(job, reason, None)

    def cut(self, job: Request, reason: FinishReason, error: str | None = None) -> None:
        """End a job now, with the tokens that have been reported."""
        self._recall(job, reason)
        for unit in job.units:
            if unit.attempt_id is not None:
                self._unplace(unit)
                self._finish(unit, unit.ending or reason, error)
        self._end_waiting(job, reason, error)

    def switch(self, job: Request, version: VersionKey, base: int = 0) -> None:
        job.version, job.base = version, base
        job.awaits_version = False
        self._recall(job, None)
        self._enqueue(job)

    def pause(self, policy: str | None, mode: PauseMode, sleep: bool = False) -> list[Request]:
        """Returns the jobs that it affects."""
        self.pauses[policy] = Pause(
            mode, next(self._counter), sleep or (self.asleep and not policy)
        )
        jobs = [job for job in self.jobs if policy in (None, job.version.policy)]
        for job in jobs:
            if mode == "abort" and job.sampling:  # a scoring has no partial result: it is kept
                self.end(job, "abort")
            elif mode != "wait":
                self._recall(job, None)
            self._enqueue(job)
        return jobs

    @property
    def asleep(self) -> bool:
        return None in self.pauses and self.pauses[None].asleep

    def resume(self, policy: str | None, *, alone: bool = False) -> None:
        """Resuming the graph resumes each policy too, unless it is to be resumed `alone`."""
        lifted = set(self.pauses) if policy is None and not alone else {policy}
        self.pauses = {name: pause for name, pause in self.pauses.items() if name not in lifted}
        for job in list(self.parked):
            self._enqueue(job)

    def is_paused(self, job: Request) -> bool:
        pauses = (self.pauses.get(None), self.pauses.get(job.version.policy))
        paused = any(p and (p.mode != "wait" or job.order > p.order) for p in pauses)
        return paused or job.awaits_version or self.holds(job)

    def has_pause(self, policy: str) -> bool:
        return None in self.pauses or policy in self.pauses

    def reconsider(self, job: Request) -> None:
        """After a change to `holds`."""
        if self.is_paused(job):
            self._recall(job, None)
        self._enqueue(job)

    def _count_ready(self) -> list[ReplicaState]:
        ready = [seat for seat in self.seats.values() if seat.tags]
        self._capacity = sum(seat.capacity for seat in ready)
        return ready

    def _rank(self, job: Request) -> tuple[float, ...]:
        """What has begun goes on, then come scouts, then the groups that are likely to run long."""
        if job.begun:
            return 0, 0, job.order
        return 1 if job.needs_length_probe else 2, -self.lengths.at_worst(job), job.order

    def _worth_a_length_probe(self, job: Request) -> bool:
        options, size = job.options, len(job.waiting)
        if not (job.sampling and isinstance(options, Options)) or size < 4 or job.continued:
            return False
        if job.sampling.max_tokens < max(PROBED_TOKENS, len(job.prompt)):
            return False
        if self.lengths.knows(job) or options.first or options.deadline_s:
            return False
        if not self.queue:
            self._count_ready()
        return self._capacity < self.unfinished <= min(size, PROBED_WAVES) * self._capacity

    def _home(
        self, job: Request, emptiest: ReplicaState, ready: list[ReplicaState], by_prefix: bool
    ) -> ReplicaState | None:
        """A seat that has the job's cache, if it has room too."""
        if job.crash_count or len(ready) == 1:
            return None
        homes = [seat for seat in ready if seat.replica == job.prefers] if job.prefers else []
        if not homes and by_prefix and (prefix := self._prefixes.longest(job)):
            if emptiest.session in prefix.sessions:
                return None
            share = LEAD * self.unfinished / self._capacity
            lead = PRIVATE_LEAD if prefix.uses == len(job.waiting) == 1 else 0
            known = (self.seats[session] for session in prefix.sessions & self.seats.keys())
            homes = [seat for seat in known if len(seat.units) < share * seat.capacity + lead]
        homes = [seat for seat in homes if seat.fill < 1 and seat.can_run(job)]
        return min(homes, key=lambda seat: (seat.fill, seat.session), default=None)

    def _welcomes(self, host: ReplicaState, job: Request) -> bool:
        """Whether a move can still be made, now that its unit is back."""
        suited = host.can_run(job) and len(host.units) + 1 <= 1.5 * host.capacity
        return suited and not (job.crash_count or self.is_paused(job))

    def _learn(self, unit: SampleState, last: Rollout) -> None:
        job, before = unit.job, unit.rollout.token_ids
        self.lengths.note(job, len(before) + len(last.token_ids))
        if job.sampling and len(job.units) == 1 and len(self.seats) > 1:  # it may be a turn
            self._prefixes.note(job, job.prompt + before + last.token_ids, unit.session)

    def _enqueue(self, job: Request) -> None:
        self.parked.pop(job, None)
        if job.waiting and not self.is_paused(job):
            self.queue.put(job)
            return
        self.queue.remove(job)
        if job.waiting:
            self.parked[job] = None

    def _place(self, job: Request, chosen: list[SampleState], seat: ReplicaState) -> None:
        units = {next(self._counter): unit for unit in chosen}
        for attempt_id, unit in units.items():
            unit.attempt_id, unit.session, unit.version = (
                attempt_id,
                seat.session,
                job.version.number,
            )
        job.waiting = [unit for unit in job.waiting if unit.attempt_id is None]
        seat.units.update(units)
        seat.orders.work.append(job.work(units))
        self._running[job.version.policy] += len(units)
        if len(self.seats) > 1:
            self._prefixes.note(job, job.prompt, seat.session)
        self._enqueue(job)

    def _unplace(self, unit: SampleState) -> None:
        assert unit.attempt_id is not None
        del self.seats[unit.session].units[unit.attempt_id]
        unit.attempt_id = unit.bound_for = unit.heard_at = None
        policy = unit.job.version.policy
        self._running[policy] -= 1
        if not self._running[policy]:
            del self._running[policy]

    def _recall(self, job: Request, ending: FinishReason | None) -> None:
        for unit in job.units:
            if unit.attempt_id is not None and not unit.ending:
                unit.ending = ending
                self.seats[unit.session].orders.recall.append(unit.attempt_id)

    def _take_back(self, unit: SampleState) -> None:
        if unit.ending:
            self._finish(unit, unit.ending, None)
        else:
            unit.job.waiting.append(unit)
            unit.job.begun = True
            self._prepare_to_continue(unit)

    def _prepare_to_continue(self, unit: SampleState) -> None:
        job = unit.job
        if not unit.rollout.token_ids:
            return
        if job.resume_targets:
            job.targets = job.resume_targets
        elif unit.given or job.caller.stream:
            job.waiting.remove(unit)
            self._finish(unit, "error", "no pool can carry its penalties or its constraint on")
        else:  # nobody has seen its tokens, so it can start again
            unit.rollout, unit.held_text = Rollout(), ""

    def _end_waiting(self, job: Request, reason: FinishReason, error: str | None) -> None:
        waiting, job.waiting = job.waiting, []
        self._enqueue(job)
        for unit in waiting:
            self._finish(unit, reason, error)

    def _finish(self, unit: SampleState, reason: FinishReason, error: str | None) -> None:
        error = error if reason == "error" else None
        self._gain(unit, Rollout(text=unit.held_text, finish_reason=reason, error=error))

    def _gain(self, unit: SampleState, gained: Rollout) -> None:
        job = unit.job
        extend(unit.rollout, gained)
        job.caller.gained(unit, gained)
        if gained.finish_reason:
            self.unfinished -= 1
            job.unfinished -= 1
            job.completed += gained.finish_reason in ("stop", "length")
            if not job.unfinished:
                self._close(job)

    def _close(self, job: Request) -> None:
        del self.jobs[job]
        job.caller.finished(job)
