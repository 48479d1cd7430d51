"""Decides which full weights each replica has. No Ray and no clock.

A replica changes over once it has run dry of work for the weights that it has. So accepted work
ends under its own version, and the replicas change in turn while the others serve. Sleep is a
change to no weights at all. A replica that shares its weights never goes back to earlier ones,
since they are a trainer's too.
"""

import itertools
import time

from deployments.protocol import ASLEEP, LENT, SPOILED, ReplicaInfo
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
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

    def note(self, replica: ReplicaState, info: ReplicaInfo) -> None:
        replica.base = ASLEEP if info.asleep and info.base not in (LENT, SPOILED) else info.base
        replica.shares = bool(info.bridge_file)
        number, error = info.last_rebase
        if replica.changing and replica.changing[0] == number:
            base, replica.changing = replica.changing[1], None
            replica.failed_base = base if error else None
            if error:
                message = f"{replica.id} could not load {base_key(base)}: {error}"
                logger.error("%s", message)
                self._fail(base, Unavailable, message)

    def plan(self) -> None:
        scheduler = self._scheduler
        replicas = [replica for replica in scheduler.replicas.values() if replica.tags]
        queued = {(lane.base, lane.targets) for lane in scheduler.queue.samples}
        usual = ASLEEP if scheduler.asleep else self.latest
        if all(s.base == usual and not s.closed for s in replicas) and all(
            b == usual for b, _ in queued
        ):
            return
        parked = () if scheduler.asleep else scheduler.parked
        kept = {(request.base, request.targets) for request in parked if not request.awaits_version}
        free = [replica for replica in replicas if not replica.changing and replica.base != LENT]
        goals: dict[ReplicaState, int] = {}
        # Work that no replica has the weights for, as after a failover, gets one to itself.
        for base, tags in sorted(queued, key=lambda need: need[0]):
            if not any(_serves(replica, (base, tags)) for replica in replicas):
                spare = [
                    replica
                    for replica in free
                    if replica.tags & tags and replica not in goals
                    if base == self.latest or not replica.shares
                    if replica.base > base or not any(_serves(replica, need) for need in queued)
                ]
                if spare:
                    goals[min(spare, key=lambda s: (s.failed_base == base, len(s.samples)))] = base
                elif base != self.latest and {s.shares for s in replicas if s.tags & tags} == {
                    True
                }:
                    message = f"a trainer shares the weights, so {base_key(base)} cannot be loaded"
                    self._fail(base, UnknownVersion, message)
        for replica in free:
            replica.closed = replica in goals
            stays = replica.failed_base == usual or any(
                _serves(replica, need) for need in queued | kept
            )
            goal = goals.get(replica, replica.base if stays else usual)
            if replica.base == SPOILED:  # even in a sleep: the trainer waits for its weights
                goal = SPOILED if replica.failed_base == self.latest else self.latest
            if goal != replica.base and not replica.samples:
                self.order(replica, goal)

    def order(self, replica: ReplicaState, goal: int) -> None:
        replica.changing = replica.commands.rebase = next(self._numbers), goal

    def settled(self) -> bool:
        """Whether every replica has obeyed the last `sleep` or `wake`."""
        replicas, asleep = self._scheduler.replicas.values(), self._scheduler.asleep
        return all(
            (replica.base == ASLEEP) == asleep or (replica.failed_base is not None and not asleep)
            for replica in replicas
            if replica.tags
        )

    def _fail(self, base: int, kind: type[RollgraphError], message: str) -> None:
        """Work that waits for `base` fails, unless another replica has it or will."""
        replicas = [replica for replica in self._scheduler.replicas.values() if replica.tags]
        for request in self._scheduler.queue:
            if request.base == base and not any(
                _serves(s, (base, request.targets)) for s in replicas
            ):
                request.failure = kind(message)
                self._scheduler.cut(request, "error", message)


def _serves(replica: ReplicaState, need: Need) -> bool:
    return (replica.changing[1] if replica.changing else replica.base) == need[0] and bool(
        replica.tags & need[1]
    )
