"""Sees to work that a replica could not do, so that one bad replica fails no rollouts.

Such a replica fails at once, so it is always the emptiest, and it would be given most of the work.
"""

import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from deployments.protocol import Progress
from deployments.router.request import SampleState
from deployments.router.scheduling.queue import Lane
from deployments.router.scheduling.scheduler import ReplicaState, Scheduler
from rollgraph.errors import Unavailable
from rollgraph.process.log import get_logger

REST_S = 30.0  # before a replica gets work again for a version that it could not load
MAX_DETOURS = 3  # of one rollout: after that, the fault is taken to be its own

logger = get_logger()


class Setbacks:
    """It has no clock of its own, so that it can be simulated."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._logged_at: WeakKeyDictionary[ReplicaState, float] = WeakKeyDictionary()

    def note(self, seat: ReplicaState, reports: Iterable[Progress], now: float) -> None:
        """Before the scheduler hears of them. A fault that has no remedy becomes an error."""
        for progress in reports:
            if not progress.fault or (unit := seat.units.get(progress.id)) is None:
                continue
            if progress.unloadable:
                if progress.unloadable not in seat.unloadable:
                    logger.error("%s hands its work back: %s", seat.replica, progress.fault)
                seat.unloadable[progress.unloadable] = now, f"{seat.replica}: {progress.fault}"
            elif self._detour(seat, unit, progress):
                if now - self._logged_at.get(seat, -math.inf) > REST_S:
                    self._logged_at[seat] = now
                    logger.error("%s hands its work back: %s", seat.replica, progress.fault)
            else:
                progress.gained.finish_reason = "error"
                progress.gained.error = progress.fault
                progress.gained.text += progress.held_text
                progress.held_text = ""
                progress.returned = False

    def review(self, now: float) -> None:
        """Called regularly."""
        for seat in self._scheduler.seats.values():
            marks = seat.unloadable.items()
            seat.unloadable = {version: mark for version, mark in marks if now - mark[0] < REST_S}

    def fail_unloadable(self) -> None:
        """Work fails if no replica can load its version. The next call makes them all try again."""
        scheduler = self._scheduler
        if not any(seat.unloadable for seat in scheduler.seats.values()):
            return
        hopeless = {
            lane: seats
            for lane in scheduler.queue.units
            if (seats := self._candidates(lane))
            if all(lane.version in seat.unloadable for seat in seats)
        }
        for lane, seats in hopeless.items():
            _, message = seats[0].unloadable[lane.version]
            for job in scheduler.queue.jobs_in(lane):
                job.failure = Unavailable(message)
                scheduler.cut(job, "error", message)
        for lane, seats in hopeless.items():
            for seat in seats:
                seat.unloadable.pop(lane.version, None)

    def _candidates(self, lane: Lane) -> list[ReplicaState]:
        """Those that could run the lane's work, now or once they have changed their weights."""
        seats = self._scheduler.seats.values()
        return [s for s in seats if s.tags & lane.targets and (s.changing or s.base <= lane.base)]

    def _detour(self, seat: ReplicaState, unit: SampleState, progress: Progress) -> bool:
        """Sends the unit's job to the replicas that have not failed it, if there are any."""
        job = unit.job
        has_tokens = unit.rollout.token_ids or progress.gained.token_ids
        if unit.detours == MAX_DETOURS or (has_tokens and not job.resume_targets):
            return False
        others = frozenset(
            other.replica
            for other in self._scheduler.seats.values()
            if other is not seat and other.tags & job.wanted
            if other.tags & (job.resume_targets or job.targets)
        )
        if others:
            job.detour = others
            unit.detours += 1
        return bool(others)
