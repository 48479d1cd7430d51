"""Hands work to replicas late, and takes it back. No Ray and no clock, so it can be simulated.

An unfinished unit is its job plus the tokens reported so far. Failover, draining, pausing and
switching versions are all the same move: the unit goes back to the queue and continues.
"""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.messages import Orders, Progress
from deployments.router.jobs import Job, Unit
from deployments.router.queue import SUSPECT_STRIKES, FairQueue, Lane
from rollgraph._wire import extend
from rollgraph.types import FinishReason, PauseMode, Rollout, Span
from weights.adapter import VersionKey

MAX_STRIKES = 4


@dataclass(eq=False)
class Seat:
    """A replica, for as long as one attachment lasts."""

    session: str
    replica: str
    capacity: int
    tags: frozenset[str] = frozenset()  # none until it is ready
    units: dict[int, Unit] = field(default_factory=dict)  # by ticket
    orders: Orders = field(default_factory=Orders)  # not yet sent

    def accepts(self, lane: Lane) -> bool:
        # Suspects never share a replica, so the next crash shows which one is guilty.
        return not self.tags.isdisjoint(lane.targets) and not (
            lane.suspect and any(u.job.strikes >= SUSPECT_STRIKES for u in self.units.values())
        )


@dataclass(frozen=True)
class Pause:
    mode: PauseMode
    order: int  # jobs accepted before this are older than the pause


class Scheduler:
    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}
        self.queue = FairQueue()
        self.jobs: dict[Job, None] = {}
        self.parked: dict[Job, None] = {}  # waiting for `resume`
        self.pauses: dict[str | None, Pause] = {}  # None is the whole graph
        self.unfinished = 0
        self._running: Counter[str] = Counter()
        self._counter = itertools.count(time.time_ns())  # distinct from an earlier router's

    def submit(self, job: Job) -> None:
        job.order = next(self._counter)
        self.jobs[job] = None
        self.unfinished += job.unfinished
        if not job.unfinished:
            self._close(job)
        for unit in list(job.waiting):
            self._prepare_to_continue(unit)
        if job.has_enough:
            self.end(job, "abort")
        self._enqueue(job)

    def assign(self) -> None:
        """Fill the seats, the emptiest first. None gets more than one group beyond its capacity."""
        if not self.queue:
            return
        ready = [seat for seat in self.seats.values() if seat.tags]
        heap = [(len(seat.units) / seat.capacity, place) for place, seat in enumerate(ready)]
        heapq.heapify(heap)
        while heap and heap[0][0] < 1 and self.queue:
            place = heapq.heappop(heap)[1]
            seat, groups = ready[place], len(self.queue)
            if (job := self.queue.pop(seat.accepts, self._running)) is None:
                continue
            size = len(job.waiting)
            if (home := self._home(job, ready)) and home is not seat:
                self._place(job, home, min(size, home.capacity))
                heap = [
                    (len(ready[p].units) / ready[p].capacity, p)
                    for p in (place, *(p for _, p in heap))
                ]
                heapq.heapify(heap)
                continue
            if (
                not home and not seat.units and groups < len(ready)
            ):  # split a group rather than let others idle
                idle = sum(not s.units and not s.tags.isdisjoint(job.targets) for s in ready)
                size = math.ceil(size / math.ceil(idle / groups))
            self._place(job, seat, min(size, seat.capacity))
            heapq.heappush(heap, (len(seat.units) / seat.capacity, place))

    def report(self, seat: Seat, reports: Iterable[Progress]) -> None:
        touched: dict[Job, None] = {}
        for progress in reports:
            if (unit := seat.units.get(progress.id)) is None:
                continue
            gained, job = progress.gained, unit.job
            if gained.token_ids:
                start = len(unit.rollout.token_ids)
                end = start + len(gained.token_ids)
                gained.weight_versions = [Span(unit.version, start, end, seat.replica)]
            unit.held_text = progress.held_text
            if gained.finish_reason or progress.returned:
                self._unplace(unit)
                touched[job] = None
            self._gain(unit, gained)
            if progress.returned:
                self._take_back(unit)
        for job in touched:
            if job.has_enough:
                self.end(job, "abort")
            self._enqueue(job, front=True)

    def vacate(self, seat: Seat, cause: str | None = None) -> None:
        """Take all of a seat's work back. With a `cause`, that work may have killed it."""
        seat.tags, seat.orders.work = frozenset(), []
        units = list(seat.units.values())
        for unit in units:
            self._unplace(unit)
            self._take_back(unit)
        for job in reversed(dict.fromkeys(unit.job for unit in units)):
            job.strikes += cause is not None
            if job.strikes >= MAX_STRIKES:
                self.cut(
                    job, "error", f"{job.strikes} replicas were lost running it; last: {cause}"
                )
            self._enqueue(job, front=True)

    def end(self, job: Job, reason: FinishReason) -> None:
        """End a job early, once its replicas have handed back their last tokens."""
        self._recall(job, reason)
        self._end_waiting(job, reason, None)

    def cut(self, job: Job, reason: FinishReason, error: str | None = None) -> None:
        """End a job now, with the tokens that have been reported."""
        self._recall(job, reason)
        for unit in job.units:
            if unit.ticket is not None:
                self._unplace(unit)
                self._finish(unit, unit.ending or reason, error)
        self._end_waiting(job, reason, error)

    def switch(self, job: Job, version: VersionKey) -> None:
        job.version = version
        self._recall(job, None)

    def pause(self, policy: str | None, mode: PauseMode) -> list[Job]:
        """Returns the jobs that it affects."""
        self.pauses[policy] = Pause(mode, next(self._counter))
        jobs = [job for job in self.jobs if policy in (None, job.version.policy)]
        for job in jobs:
            if mode == "abort" and job.sampling:  # a scoring has no partial result: it is kept
                self.end(job, "abort")
            elif mode != "wait":
                self._recall(job, None)
            self._enqueue(job)
        return jobs

    def resume(self, policy: str | None) -> None:
        self.pauses = {p: pause for p, pause in self.pauses.items() if policy not in (None, p)}
        for job in list(self.parked):
            self._enqueue(job)

    def is_paused(self, job: Job) -> bool:
        pauses = (self.pauses.get(None), self.pauses.get(job.version.policy))
        return any(p and (p.mode != "wait" or job.order > p.order) for p in pauses)

    def _home(self, job: Job, ready: list[Seat]) -> Seat | None:
        """The seat that has the job's cache, if it has room too."""
        if job.prefers is None or job.strikes:
            return None
        seat = next((seat for seat in ready if seat.replica == job.prefers), None)
        fits = seat and len(seat.units) < seat.capacity and not seat.tags.isdisjoint(job.targets)
        return seat if fits else None

    def _enqueue(self, job: Job, front: bool = False) -> None:
        self.parked.pop(job, None)
        if job.waiting and not self.is_paused(job):
            self.queue.put(job, front=front)
            return
        self.queue.remove(job)
        if job.waiting:
            self.parked[job] = None

    def _place(self, job: Job, seat: Seat, count: int) -> None:
        units = {next(self._counter): unit for unit in job.waiting[:count]}
        del job.waiting[:count]
        for ticket, unit in units.items():
            unit.ticket, unit.session, unit.version = ticket, seat.session, job.version.number
        seat.units.update(units)
        seat.orders.work.append(job.work(units))
        self._running[job.version.policy] += len(units)
        self._enqueue(job, front=True)

    def _unplace(self, unit: Unit) -> None:
        assert unit.ticket is not None
        del self.seats[unit.session].units[unit.ticket]
        unit.ticket, policy = None, unit.job.version.policy
        self._running[policy] -= 1
        if not self._running[policy]:
            del self._running[policy]

    def _recall(self, job: Job, ending: FinishReason | None) -> None:
        for unit in job.units:
            if unit.ticket is not None and not unit.ending:
                unit.ending = ending
                self.seats[unit.session].orders.recall.append(unit.ticket)

    def _take_back(self, unit: Unit) -> None:
        if unit.ending:
            self._finish(unit, unit.ending, None)
        else:
            unit.job.waiting.append(unit)
            self._prepare_to_continue(unit)

    def _prepare_to_continue(self, unit: Unit) -> None:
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

    def _end_waiting(self, job: Job, reason: FinishReason, error: str | None) -> None:
        waiting, job.waiting = job.waiting, []
        self._enqueue(job)
        for unit in waiting:
            self._finish(unit, reason, error)

    def _finish(self, unit: Unit, reason: FinishReason, error: str | None) -> None:
        error = error if reason == "error" else None
        self._gain(unit, Rollout(text=unit.held_text, finish_reason=reason, error=error))

    def _gain(self, unit: Unit, gained: Rollout) -> None:
        job = unit.job
        extend(unit.rollout, gained)
        job.caller.gained(unit, gained)
        if gained.finish_reason:
            self.unfinished -= 1
            job.unfinished -= 1
            job.completed += gained.finish_reason in ("stop", "length")
            if not job.unfinished:
                self._close(job)

    def _close(self, job: Job) -> None:
        del self.jobs[job]
        job.caller.finished(job)
