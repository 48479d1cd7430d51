"""Decides which base weights each replica has.

A replica changes once it has run dry of work for the weights that it has. So accepted work ends
under its own version, and the replicas change in turn while the others serve. Sleep is a change to
no weights at all.
"""

from typing import NamedTuple

from deployments.protocol import Asleep, Dirty, Lent, Load, Report, ResetPrefixCache, Sleep
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
from rollgraph.errors import RollgraphError, Unavailable, UnknownVersion
from rollgraph.process.log import get_logger
from weights.adapter import base_key

logger = get_logger()


class Need(NamedTuple):
    """Some work needs a replica with these base weights and one of these tags."""

    base: int
    tags: frozenset[str]


class WeightSync:
    """Owns the choice of which replica is sent `Load` or `Sleep`, and when."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def note(self, replica: ReplicaState, report: Report) -> None:
        replica.weights = report.info.weights
        replica.bridge_file = report.info.bridge_file
        for id, ack in report.acks.items():
            command = replica.acknowledge(id, ack)
            if isinstance(command, Load) and ack.error:
                replica.failed_base = command.base
                message = f"{replica.id} could not load {base_key(command.base)}: {ack.error}"
                logger.error("%s", message)
                self._fail(command.base, Unavailable, message)
            elif not isinstance(command, ResetPrefixCache):
                replica.failed_base = None

    def plan(self, latest: int) -> None:
        """Send the commands that are due. New calls run on the base weights `latest`."""
        scheduler = self._scheduler
        replicas = self._ready()
        queued = {Need(lane.base, lane.eligible_tags) for lane in scheduler.queue.samples}
        usual = Sleep() if scheduler.gate.asleep else Load(latest)
        steady = all(_has_obeyed(replica, usual) and not replica.closed for replica in replicas)
        if steady and all(Load(need.base) == usual for need in queued):
            return
        held = () if scheduler.gate.asleep else scheduler.held
        needs = queued | {Need(one.base, one.eligible_tags) for one in held if one.has_version}
        free = [one for one in replicas if not one.changing and not isinstance(one.weights, Lent)]
        claims = self._claim(free, queued, latest)
        for replica in free:
            replica.closed = replica in claims
            if replica.samples:
                continue
            if replica in claims:
                replica.send(Load(claims[replica]))
                continue
            # Dirty weights are put back even in a sleep, since their trainer waits for them.
            goal = Load(latest) if isinstance(replica.weights, Dirty) else usual
            has_failed = isinstance(goal, Load) and replica.failed_base == goal.base
            is_needed = any(_serves(replica, need) for need in needs)
            if not (_has_obeyed(replica, goal) or has_failed or is_needed):
                replica.send(goal)

    def settled(self) -> bool:
        """Whether every replica has obeyed the last `sleep` or `wake`, or has failed to wake."""
        if self._scheduler.gate.asleep:
            return all(isinstance(replica.weights, Asleep) for replica in self._ready())
        return not any(
            isinstance(replica.weights, Asleep) and replica.failed_base is None
            for replica in self._ready()
        )

    def _claim(
        self, free: list[ReplicaState], queued: set[Need], latest: int
    ) -> dict[ReplicaState, int]:
        """Work that no replica has the weights for, as after a failover, gets one to itself."""
        claims: dict[ReplicaState, int] = {}
        for need in sorted(queued, key=lambda need: need.base):
            suited = [replica for replica in self._ready() if replica.tags & need.tags]
            if any(_serves(replica, need) for replica in suited):
                continue
            # Weights that are a trainer's too never go back to an earlier version.
            able = [replica for replica in suited if need.base == latest or not replica.bridge_file]
            spare = [
                replica
                for replica in able
                if replica in free and replica not in claims
                if (replica.base or 0) > need.base or not any(_serves(replica, n) for n in queued)
            ]
            if spare:
                best = min(spare, key=lambda one: (one.failed_base == need.base, len(one.samples)))
                claims[best] = need.base
            elif suited and not able:
                message = f"a trainer shares the weights, so {base_key(need.base)} cannot be loaded"
                self._fail(need.base, UnknownVersion, message)
        return claims

    def _fail(self, base: int, kind: type[RollgraphError], message: str) -> None:
        """Work that waits for `base` fails, unless another replica has it or will."""
        replicas = self._ready()
        for request in self._scheduler.queue:
            need = Need(request.base, request.eligible_tags)
            if need.base == base and not any(_serves(replica, need) for replica in replicas):
                self._scheduler.fail(request, kind(message))

    def _ready(self) -> list[ReplicaState]:
        return [replica for replica in self._scheduler.replicas.values() if replica.ready]


def _has_obeyed(replica: ReplicaState, command: Load | Sleep) -> bool:
    if isinstance(command, Sleep):
        return isinstance(replica.weights, Asleep)
    return replica.base == command.base


def _serves(replica: ReplicaState, need: Need) -> bool:
    """Now, or once its change of weights is done."""
    base = replica.base
    if replica.changing:
        base = replica.changing.base if isinstance(replica.changing, Load) else None
    return base == need.base and not replica.tags.isdisjoint(need.tags)
