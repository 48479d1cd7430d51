"""Sees to work that a replica could not do, so that one bad replica fails no rollouts.

Such a replica fails at once, so it is always the emptiest, and it would be given most of the work.
"""

import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from deployments.protocol import Progress
from deployments.router.request import SampleState
from deployments.router.scheduling.queue import Lane
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
from rollgraph.errors import Unavailable
from rollgraph.process.log import get_logger

REST_S = 30.0  # before a replica gets work again for a version that it could not load
MAX_DETOURS = 3  # of one rollout: after that, the fault is taken to be its own

logger = get_logger()


class Setbacks:
    """Owns the choice between another replica and an error. No clock, so it can be simulated."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._logged_at: WeakKeyDictionary[ReplicaState, float] = WeakKeyDictionary()

    def note(self, replica: ReplicaState, reports: Iterable[Progress], now: float) -> None:
        """Before the scheduler hears of them. A fault that has no remedy becomes an error."""
        for progress in reports:
            if not progress.fault or (sample := replica.samples.get(progress.id)) is None:
                continue
            if progress.unloadable:
                if progress.unloadable not in replica.unloadable:
                    logger.error("%s hands its work back: %s", replica.id, progress.fault)
                replica.unloadable[progress.unloadable] = now, f"{replica.id}: {progress.fault}"
            elif self._detour(replica, sample, progress):
                if now - self._logged_at.get(replica, -math.inf) > REST_S:
                    self._logged_at[replica] = now
                    logger.error("%s hands its work back: %s", replica.id, progress.fault)
            else:
                progress.delta.finish_reason = "error"
                progress.delta.error = progress.fault
                progress.delta.text += progress.held_text
                progress.held_text = ""
                progress.returned = False

    def review(self, now: float) -> None:
        """Called regularly."""
        for replica in self._scheduler.replicas.values():
            for version, (failed_at, _) in list(replica.unloadable.items()):
                if now - failed_at >= REST_S:
                    del replica.unloadable[version]

    def fail_unloadable(self) -> None:
        """Work fails if no replica can load its version. The next call makes them all try again."""
        scheduler = self._scheduler
        if not any(replica.unloadable for replica in scheduler.replicas.values()):
            return
        hopeless = {
            lane: replicas
            for lane in scheduler.queue.samples
            if (replicas := self._candidates(lane))
            if all(lane.version in replica.unloadable for replica in replicas)
        }
        for lane, replicas in hopeless.items():
            _, message = replicas[0].unloadable[lane.version]
            for request in scheduler.queue.requests_in(lane):
                scheduler.fail(request, Unavailable(message))
        for lane, replicas in hopeless.items():
            for replica in replicas:
                replica.unloadable.pop(lane.version, None)

    def _candidates(self, lane: Lane) -> list[ReplicaState]:
        """Those that could run the lane's work, now or once they have changed their weights."""
        suited = [one for one in self._scheduler.replicas.values() if one.tags & lane.eligible_tags]
        # While one has the lane's base, the others load it only if they happen to be idle.
        return [one for one in suited if one.changing or one.base == lane.base] or suited

    def _detour(self, replica: ReplicaState, sample: SampleState, progress: Progress) -> bool:
        """Sends the sample's request to the replicas that have not failed it, if there are any."""
        request = sample.request
        has_tokens = sample.rollout.token_ids or progress.delta.token_ids
        if sample.detours == MAX_DETOURS or (has_tokens and not request.spec.resumable_tags):
            return False
        others = frozenset(
            other.id
            for other in self._scheduler.replicas.values()
            if other is not replica and other.tags & request.eligible_tags
            if other.tags & (request.spec.resumable_tags or request.spec.eligible_tags)
        )
        if others:
            request.detour = others
            sample.detours += 1
        return bool(others)
