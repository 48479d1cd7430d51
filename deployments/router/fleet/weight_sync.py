"""Decides which full weights each replica has. No Ray and no clock.

A replica changes over once it has run dry of work for the weights that it has. So accepted work
ends under its own version, and the replicas change in turn while the others serve. Sleep is a
change to no weights at all. A replica that shares its weights never goes back to earlier ones,
since they are a trainer's too.
"""

import itertools
import time

from deployments.protocol import ASLEEP, LENT, SPOILED, ReplicaInfo
from deployments.router.scheduling.scheduler import ReplicaState, Scheduler
from rollgraph.errors import RollgraphError, Unavailable, UnknownVersion
from rollgraph.process.log import get_logger
from weights.adapter import base_key

Need = tuple[int, frozenset[str]]  # of some work: its base, and the tags that can run it

logger = get_logger()


class WeightSync:
    def __init__(self, scheduler: Scheduler) -> None:
        self.latest = 0  # the base of new calls
        self._scheduler = scheduler
        self._numbers = itertools.count(time.time_ns())  # above an earlier router's

    def note(self, seat: ReplicaState, info: ReplicaInfo) -> None:
        seat.base = ASLEEP if info.asleep and info.base not in (LENT, SPOILED) else info.base
        seat.shares = bool(info.bridge_file)
        number, error = info.last_rebase
        if seat.changing and seat.changing[0] == number:
            base, seat.changing = seat.changing[1], None
            seat.failed_base = base if error else None
            if error:
                message = f"{seat.replica} could not load {base_key(base)}: {error}"
                logger.error("%s", message)
                self._fail(base, Unavailable, message)

    def plan(self) -> None:
        scheduler = self._scheduler
        seats = [seat for seat in scheduler.seats.values() if seat.tags]
        queued = {(lane.base, lane.targets) for lane in scheduler.queue.units}
        usual = ASLEEP if scheduler.asleep else self.latest
        if all(s.base == usual and not s.closed for s in seats) and all(
            b == usual for b, _ in queued
        ):
            return
        parked = () if scheduler.asleep else scheduler.parked
        kept = {(job.base, job.targets) for job in parked if not job.awaits_version}
        free = [seat for seat in seats if not seat.changing and seat.base != LENT]
        goals: dict[ReplicaState, int] = {}
        # Work that no replica has the weights for, as after a failover, gets one to itself.
        for base, tags in sorted(queued, key=lambda need: need[0]):
            if not any(_serves(seat, (base, tags)) for seat in seats):
                spare = [
                    seat
                    for seat in free
                    if seat.tags & tags and seat not in goals
                    if base == self.latest or not seat.shares
                    if seat.base > base or not any(_serves(seat, need) for need in queued)
                ]
                if spare:
                    goals[min(spare, key=lambda s: (s.failed_base == base, len(s.units)))] = base
                elif base != self.latest and {s.shares for s in seats if s.tags & tags} == {True}:
                    message = f"a trainer shares the weights, so {base_key(base)} cannot be loaded"
                    self._fail(base, UnknownVersion, message)
        for seat in free:
            seat.closed = seat in goals
            stays = seat.failed_base == usual or any(_serves(seat, need) for need in queued | kept)
            goal = goals.get(seat, seat.base if stays else usual)
            if seat.base == SPOILED:  # even in a sleep: the trainer waits for its weights
                goal = SPOILED if seat.failed_base == self.latest else self.latest
            if goal != seat.base and not seat.units:
                self.order(seat, goal)

    def order(self, seat: ReplicaState, goal: int) -> None:
        seat.changing = seat.orders.rebase = next(self._numbers), goal

    def settled(self) -> bool:
        """Whether every replica has obeyed the last `sleep` or `wake`."""
        seats, asleep = self._scheduler.seats.values(), self._scheduler.asleep
        return all(
            (seat.base == ASLEEP) == asleep or (seat.failed_base is not None and not asleep)
            for seat in seats
            if seat.tags
        )

    def _fail(self, base: int, kind: type[RollgraphError], message: str) -> None:
        """Work that waits for `base` fails, unless another replica has it or will."""
        seats = [seat for seat in self._scheduler.seats.values() if seat.tags]
        for job in self._scheduler.queue:
            if job.base == base and not any(_serves(s, (base, job.targets)) for s in seats):
                job.failure = kind(message)
                self._scheduler.cut(job, "error", message)


def _serves(seat: ReplicaState, need: Need) -> bool:
    return (seat.changing[1] if seat.changing else seat.base) == need[0] and bool(
        seat.tags & need[1]
    )
