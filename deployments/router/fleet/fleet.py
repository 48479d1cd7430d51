"""The replicas that are attached to the router, and the health of their pools."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace
from typing import cast

from deployments.protocol import (
    Asleep,
    Commands,
    Lent,
    ReplicaInfo,
    Report,
    ResetPrefixCache,
    Serving,
)
from deployments.router.fleet.changes import FleetObserver
from deployments.router.fleet.meter import Meter
from deployments.router.fleet.pools import Pool
from deployments.router.fleet.weight_sync import WeightSync
from deployments.router.scheduling.queue import Lane
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.scheduling.setbacks import Setbacks
from deployments.router.scheduling.stragglers import Stragglers
from deployments.settings import GraphSettings
from rollgraph.errors import Unavailable
from rollgraph.process.log import get_logger
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.status import ReplicaStatus
from rollgraph.protocol.wire import Disconnected
from rollgraph.transport.runtime import Runtime
from weights.adapter import CONFIGURED, Base
from weights.api import Catalog
from weights.model.info import ModelInfo

STALL_S = 5.0
logger = get_logger()


@dataclass
class _Link:
    """The router's end of one replica's connection."""

    replica: ReplicaState
    pool: Pool
    heard_at: float = field(default_factory=time.monotonic)
    has_commands: asyncio.Event = field(default_factory=asyncio.Event)


class Fleet:
    """Owns the replicas' connections. It passes their reports on, and sends their commands."""

    def __init__(
        self,
        settings: GraphSettings,
        scheduler: Scheduler,
        runtime: Runtime,
        meter: Meter,
        observer: FleetObserver,
    ) -> None:
        self.pools = {pool.name: Pool(pool, runtime, observer) for pool in settings.pools}
        self.fingerprint: str | None = None  # of the base weights, once the router knows it
        self.meter = meter
        self.weight_sync = WeightSync(scheduler)
        self._settings = settings
        self._scheduler = scheduler
        self._runtime = runtime
        self._observer = observer
        self._stragglers = Stragglers(scheduler)
        self._setbacks = Setbacks(scheduler)
        self._links: dict[str, _Link] = {}
        self._catalog: Catalog | None = None
        self._stranded_since: dict[Lane, float] = {}
        self._dispatch_due = False
        self._dispatched = asyncio.Event()
        self._reviewed_at = time.monotonic()

    def note_model(self, model: ModelInfo) -> None:
        self.fingerprint = model.fingerprint
        for pool in self.pools.values():
            if model.quantized and not pool.settings.model:  # The config could not know.
                pool.approximate = True

    async def attach(self, connection_id: str, info: ReplicaInfo) -> AsyncGenerator[Commands, None]:
        if (pool := self.pools.get(info.pool)) is None:  # of the config before a redeployment
            return
        # Its goodbye may have been lost with its link, and work would wait on the old replica.
        for old in self.replicas:
            if old.id == info.id:
                self._detach(old.connection_id, "it attached again")
        replica = ReplicaState(
            connection_id, info.id, pool.settings.max_sequences, commands=Commands(self._catalog)
        )
        self._scheduler.add_replica(replica)
        self._links[connection_id] = link = _Link(replica, pool)
        self.report(Report(connection_id, info, []))
        try:
            while connection_id in self._links:
                link.has_commands.clear()
                commands, replica.commands = replica.commands, Commands()
                yield commands
                await link.has_commands.wait()
        finally:
            self._detach(connection_id, "its process or its link died")

    def report(self, report: Report) -> bool:
        """Returns whether the replica's pool keeps failing to start."""
        if (link := self._links.get(report.connection_id)) is None:
            raise Disconnected("the router does not know this replica")
        info = report.info
        replica = link.replica
        link.heard_at = time.monotonic()
        if refusal := self._refusal(link.pool, info):
            info = replace(info, state="failed", error=refusal)
        link.pool.note(report.connection_id, info)
        self._setbacks.note(replica, report.progress, link.heard_at)
        self.meter.note(replica, report.progress)
        self.meter.note_engine(info)
        self._stragglers.note(replica, report.progress, link.heard_at)
        replica.loading_share = report.loading_share
        self._scheduler.report(replica, report.progress)
        self.weight_sync.note(replica, report, link.heard_at)
        if info.state == "ready":
            replica.tags = frozenset((link.pool.tag_of(info), info.id))
        elif replica.ready:
            self._vacate(replica, info.error)
        self.dispatch()
        return info.state != "ready" and link.pool.keeps_failing

    @property
    def replicas(self) -> list[ReplicaState]:
        return [link.replica for link in self._links.values()]

    @property
    def default_base(self) -> Base:
        return self._catalog.bases[DEFAULT_POLICY] if self._catalog else CONFIGURED

    @property
    def latest(self) -> dict[str, int]:
        return self._catalog.latest if self._catalog else {}

    def announce(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.weight_sync.announce(catalog)
        for replica in self.replicas:
            replica.commands.catalog = catalog
        self.dispatch()

    def dispatch(self) -> None:
        """Place work and send commands, once for all that happens in this turn of the loop."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on replicas or their work. It is tested after each dispatch."""
        while not condition():
            await self._dispatched.wait()

    async def reset_prefix_caches(self) -> bool:
        """Whether every replica that serves has emptied its cache."""
        sent = [replica.send(ResetPrefixCache()) for replica in self.replicas]
        self.dispatch()
        return not any(ack and ack.error for ack in await asyncio.gather(*sent))

    async def review(self) -> None:
        """Called regularly: sees to silent replicas, stragglers, pool sizes and stranded work."""
        timeout_s = self._settings.hang_timeout_s
        now = time.monotonic()
        stalled = now - self._reviewed_at > STALL_S
        self._reviewed_at = now
        for connection_id, link in list(self._links.items()):
            if stalled:  # the router was not listening, so silence proves nothing
                link.heard_at = now
            if link.replica.ready and now - link.heard_at > timeout_s:
                self._detach(connection_id, f"it was silent for {timeout_s:g} s")
        self._setbacks.review(now)
        if self._settings.move_stragglers:
            self._stragglers.review()
        self.dispatch()
        lanes = self._scheduler.queue.samples
        for pool in self.pools.values():
            tags = pool.kinds.keys()
            queued = sum(count for lane, count in lanes.items() if lane.eligible_tags & tags)
            pool.ask_for(queued + sum(len(self._links[id].replica.samples) for id in pool.replicas))
        self._fail_stranded(now)
        empty = any(pool.state()[0] in ("starting", "waiting") for pool in self.pools.values())
        nodes = await asyncio.to_thread(self._runtime.nodes) if empty else None
        for pool in self.pools.values():
            pool.review(nodes)

    def health(self) -> tuple[str, str]:
        if any(pool.state()[0] == "ready" or pool.scales_from_zero for pool in self.pools.values()):
            return "ready", "rollgraph is ready"
        states = [pool.state() for pool in self.pools.values()]
        best = min((state for state, _ in states), key=("starting", "waiting", "failed").index)
        return best, "; ".join(message for _, message in states)

    def status(self) -> list[ReplicaStatus]:
        return [
            _replica_status(info, len(self._links[connection_id].replica.samples))
            for pool in self.pools.values()
            for connection_id, info in pool.replicas.items()
        ]

    def ready_replicas(self) -> list[ReplicaInfo]:
        infos = [info for pool in self.pools.values() for info in pool.replicas.values()]
        return [info for info in infos if info.state == "ready"]

    def _refusal(self, pool: Pool, info: ReplicaInfo) -> str | None:
        """Why a replica that works must not serve."""
        if self.fingerprint and info.fingerprint not in (None, self.fingerprint):
            return "the base model's weights have changed under the graph: restart it"
        exact = [n for n, p in self.pools.items() if p.approximate is False and p is not pool]
        if not info.approximate or self._settings.allow_approximate or not exact:
            return None
        return (
            f"its logprobs are approximate, and those of pool {exact[0]!r} are exact; "
            "to mix them, set allow_approximate: true"
        )

    def _dispatch(self) -> None:
        self._dispatch_due = False
        self._setbacks.fail_unloadable()
        if self._catalog:
            self.weight_sync.plan(time.monotonic())
        self._scheduler.assign()
        for link in self._links.values():
            if link.replica.commands:
                link.has_commands.set()
        self._dispatched.set()  # this wakes those who wait now
        self._dispatched.clear()

    def _detach(self, connection_id: str, cause: str) -> None:
        if link := self._links.pop(connection_id, None):
            self._vacate(link.replica, cause)
            self._scheduler.remove_replica(link.replica)
            link.pool.forget(connection_id)
            link.has_commands.set()
            self.dispatch()

    def _vacate(self, replica: ReplicaState, cause: str | None) -> None:
        if cause and replica.ready:
            self.meter.retries += len(replica.samples)
            logger.warning("lost %s, with %d rollouts: %s", replica.id, len(replica.samples), cause)
            self._observer.replica_changed(replica.id, "replica_lost", len(replica.samples))
        elif replica.ready:
            self._observer.replica_changed(replica.id, "replica_left")
        self._scheduler.vacate(replica, cause and f"{replica.id}: {cause}")
        replica.give_up_commands()

    def _fail_stranded(self, now: float) -> None:
        """Work waits for as long as it takes behind other work, but not for a replica."""
        served = frozenset().union(*(replica.tags for replica in self.replicas))
        queue = self._scheduler.queue
        timeout_s = self._settings.queue_timeout_s
        self._stranded_since = {
            lane: self._stranded_since.get(lane, now)
            for lane in queue.samples
            if lane.eligible_tags.isdisjoint(served)
        }
        for lane, since in self._stranded_since.items():
            pools = [p for p in self.pools.values() if lane.eligible_tags & p.kinds.keys()]
            if (now - since > timeout_s or not pools) and lane in queue.samples:
                message = "no replica that can honour the request is left"
                if causes := "; ".join(pool.state()[1] for pool in pools):
                    message = f"no replica came in queue_timeout_s, {timeout_s:g} s: {causes}"
                for request in queue.requests_in(lane):
                    self._scheduler.fail(request, Unavailable(message))


def _replica_status(info: ReplicaInfo, running: int) -> ReplicaStatus:
    weights = info.weights
    facts = vars(info) | {
        "base": weights.base.key.number if isinstance(weights, Serving | Asleep) else -1,
        "asleep": weights.asleep if isinstance(weights, Lent) else isinstance(weights, Asleep),
        "running": running,
    }
    return cast(ReplicaStatus, {key: facts[key] for key in ReplicaStatus.__annotations__})
