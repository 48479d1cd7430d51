"""Decides which base weights each replica has.

A replica changes once it has run dry of work for the weights that it has. So accepted work ends
under its own version, and the replicas change in turn while the others serve. Sleep is a change to
no weights at all.

A load is slow, so work is grouped by its base. A replica is taken from queued work only for work
that has waited a whole turn, and it keeps what it has loaded for a while after its last sample.
"""

import math
from typing import NamedTuple

from deployments.protocol import Asleep, Dirty, Lent, Load, Report, ResetPrefixCache, Sleep
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
from rollgraph.errors import RollgraphError, Unavailable, UnknownVersion
from rollgraph.process.log import get_logger
from rollgraph.protocol.options import DEFAULT_POLICY
from weights.adapter import CONFIGURED, Base
from weights.api import Catalog

MIN_TURN_S = 5.0
LOADS_IN_A_TURN = 10  # so that two busy bases on one replica lose a tenth of its time
LINGER_S = 30.0

logger = get_logger()


class Need(NamedTuple):
    """Some work needs a replica with these base weights and one of these tags."""

    base: Base
    tags: frozenset[str]


class WeightSync:
    """Owns the choice of which replica is sent `Load` or `Sleep`, and when."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._bases: dict[str, Base] = {}  # each policy's latest
        self._newest = CONFIGURED
        self._load_s = 0.0  # how long the last load took
        self._queued_since: dict[Need, float] = {}

    def announce(self, catalog: Catalog) -> None:
        if catalog.bases != self._bases:
            for replica in self._scheduler.replicas.values():
                replica.claimed = False
        for replica in self._scheduler.replicas.values():
            replica.failed_base = None  # Publishing the same weights again repairs them.
        self._bases = catalog.bases
        self._newest = catalog.newest_base

    def note(self, replica: ReplicaState, report: Report, now: float) -> None:
        replica.weights = report.info.weights
        replica.bridge_file = report.info.bridge_file
        if report.progress:
            replica.worked_at = now
        for id, ack in report.acks.items():
            command = replica.acknowledge(id, ack)
            if isinstance(command, Load) and ack.error:
                replica.failed_base = command.base
                message = f"{replica.id} could not load {command.base.key}: {ack.error}"
                logger.error("%s", message)
                self._fail(command.base, Unavailable, message)
            elif not isinstance(command, ResetPrefixCache):
                replica.failed_base = None
                if isinstance(command, Load):
                    self._load_s = now - replica.load_sent_at

    def plan(self, now: float) -> None:
        """Send the commands that are due."""
        scheduler = self._scheduler
        replicas = self._ready()
        queued = {Need(lane.base, lane.eligible_tags) for lane in scheduler.queue.samples}
        self._queued_since = {need: self._queued_since.get(need, now) for need in queued}
        queued_bases = [need.base for need in queued]
        usual = Sleep() if scheduler.gate.asleep else Load(self._newest)
        steady = all(_has_obeyed(replica, usual) and not replica.closed for replica in replicas)
        if steady and all(base == self._newest for base in (*self._bases.values(), *queued_bases)):
            return
        held = () if scheduler.gate.asleep else scheduler.held
        needs = queued | {Need(one.base, one.eligible_tags) for one in held if one.has_version}
        free = [one for one in replicas if not one.changing and not isinstance(one.weights, Lent)]
        claims = self._claim(free, now)
        for replica in free:
            replica.closed = replica in claims
            if replica.samples:
                continue
            if need := claims.get(replica):
                replica.claimed = True
                self._queued_since[need] = now  # Another replica joins only if work still waits.
                self._send(replica, Load(need.base), now)
            elif not any(_serves(replica, need) for need in needs):
                goal = self._goal(replica, now)
                has_failed = isinstance(goal, Load) and replica.failed_base == goal.base
                if not (_has_obeyed(replica, goal) or has_failed):
                    self._send(replica, goal, now)

    def settled(self) -> bool:
        """Whether every replica has obeyed the last `sleep` or `wake`, or has failed to wake."""
        if self._scheduler.gate.asleep:
            return all(isinstance(replica.weights, Asleep) for replica in self._ready())
        return not any(map(_is_waking, self._ready()))

    def _can_load(self, replica: ReplicaState, base: Base) -> bool:
        """Weights that are a trainer's too are always the default policy's latest."""
        return not replica.bridge_file or base == self._bases.get(DEFAULT_POLICY, CONFIGURED)

    def _goal(self, replica: ReplicaState, now: float) -> Load | Sleep:
        """For a replica that no work waits for."""
        # Dirty weights are put back even in a sleep, since their trainer waits for them.
        if self._scheduler.gate.asleep and not isinstance(replica.weights, Dirty):
            return Sleep()
        if replica.bridge_file:
            return Load(self._bases.get(DEFAULT_POLICY, CONFIGURED))
        is_wanted = replica.claimed or replica.base in self._bases.values()
        if replica.base and is_wanted and now - replica.worked_at < LINGER_S:
            return Load(replica.base)
        return Load(self._newest)

    def _claim(self, free: list[ReplicaState], now: float) -> dict[ReplicaState, Need]:
        """The replicas that are to load other weights for queued work, the oldest work first."""
        claims: dict[ReplicaState, Need] = {}
        for need, since in sorted(self._queued_since.items(), key=lambda pair: pair[1]):
            suited = [replica for replica in self._ready() if replica.tags & need.tags]
            is_served = any(
                _serves(one, need) or (one in claims and claims[one].base == need.base)
                for one in suited
            )
            able = [replica for replica in suited if self._can_load(replica, need.base)]
            spare = [
                replica
                for replica in able
                if replica in free and replica not in claims and replica.base != need.base
                # What a replica has just loaded gets its turn, however long others have waited.
                if now - max(since, replica.load_sent_at)
                >= self._wait_for(replica, need, is_served, claims)
            ]
            if spare:
                best = min(spare, key=lambda one: (one.failed_base == need.base, len(one.samples)))
                claims[best] = need
            elif suited and not able and not is_served:
                message = f"a trainer shares the weights, so {need.base.key} cannot be loaded"
                self._fail(need.base, UnknownVersion, message)
        return claims

    def _wait_for(
        self, replica: ReplicaState, need: Need, is_served: bool, claims: dict[ReplicaState, Need]
    ) -> float:
        """How long queued work must have waited, to be worth a load on this replica."""
        own = [other for other in self._queued_since if _serves(replica, other)]
        if is_served:
            is_idle = not (own or replica.samples or replica.failed_base == need.base)
            return self._load_s if is_idle else math.inf
        others = [one for one in self._ready() if one is not replica and one not in claims]
        if all(any(_serves(one, other) for one in others) for other in own):
            return 0
        return max(MIN_TURN_S, LOADS_IN_A_TURN * self._load_s)

    def _send(self, replica: ReplicaState, command: Load | Sleep, now: float) -> None:
        replica.load_sent_at = now
        replica.send(command)

    def _fail(self, base: Base, kind: type[RollgraphError], message: str) -> None:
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


def _is_waking(replica: ReplicaState) -> bool:
    """A report can show the loaded weights before it acknowledges them. Work waits for both."""
    if isinstance(replica.weights, Asleep):
        return replica.failed_base is None
    return isinstance(replica.changing, Load) and replica.base == replica.changing.base


def _serves(replica: ReplicaState, need: Need) -> bool:
    """Now, or once its change of weights is done."""
    base = replica.base
    if replica.changing:
        base = replica.changing.base if isinstance(replica.changing, Load) else None
    return base == need.base and not replica.tags.isdisjoint(need.tags)
