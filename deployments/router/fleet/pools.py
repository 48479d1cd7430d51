"""What the router knows of each pool: its state and the cause, and how large it should be."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any, Literal

from deployments.backends.capabilities import Capabilities
from deployments.protocol import ReplicaApi, ReplicaInfo
from deployments.router.fleet.changes import FleetObserver
from deployments.settings import PoolSettings
from rollgraph.errors import RollgraphError
from rollgraph.process.log import get_logger
from rollgraph.protocol.status import PoolStatus
from rollgraph.transport.runtime import Runtime
from weights.adapter import Adapter

HOLDS_PER_REPLICA = 2  # Serve's `target_ongoing_requests` for a pool
PLACEMENT_S = 60.0  # after this long, a replica that has not appeared is waiting for room
ASK_SERVE_S = 5.0  # between questions about a pool that has no replica
MAX_LOST_STARTS = 3  # in a row, before the pool counts as failed

PoolState = Literal["ready", "idle", "starting", "waiting", "failed"]

logger = get_logger()


class Pool:
    """Owns what a pool's replicas have reported, and the calls that make Serve scale it."""

    def __init__(self, settings: PoolSettings, runtime: Runtime, observer: FleetObserver) -> None:
        self.settings = settings
        self._observer = observer
        # By connection id. It is replaced whole, because other threads read it.
        self.replicas: dict[str, ReplicaInfo] = {}
        self.reported: dict[str, Capabilities] = {}  # by tag
        self._chosen: dict[str, Capabilities] = {}  # the configured kinds that have attached
        self._configured = {self._tag(name): kind for name, kind in settings.capabilities.items()}
        # By tag: what its replicas can do, and what those that Serve starts next might.
        self.kinds = self._configured
        self.approximate = settings.approximate
        # The shortest context of the replicas that are ready, or that were the last to be.
        self.max_model_len: int | None = None
        self._remote = runtime.remote(settings.deployment)
        self._holds: list[asyncio.Task[None]] = []
        self._asked = 0  # replicas that the backlog would fill
        self._load_error: str | None = None
        self._lost_starts: set[str] = set()  # replicas that died as they loaded
        self._serve_error: str | None = None  # of replicas that never got as far as attaching
        self._asking_serve: asyncio.Task[None] | None = None
        self._has_node = True
        self._empty_since = time.monotonic()
        self._logged: str | None = None
        # The latest that any replica began. The others may be waiting for its download.
        self._step: str | None = None
        self._logged_step: str | None = None

    def note(self, connection_id: str, info: ReplicaInfo) -> None:
        before = self.replicas.get(connection_id)
        self.replicas = self.replicas | {connection_id: info}
        if before is None or before.capabilities != info.capabilities:
            self._note_kinds()
        if before is None or before.state != info.state:
            self._note_context()
            if info.state in ("ready", "failed"):
                is_ready = info.state == "ready"
                self._observer.replica_changed(
                    info.id, "replica_ready" if is_ready else "replica_failed"
                )
        if info.step and (before is None or before.step != info.step):
            self._step = info.step
        if info.dtype:  # its engine has loaded
            self.approximate = info.approximate
        if info.state in ("failed", "ready"):
            self._load_error = info.error
            self._lost_starts.clear()
        self._lost_starts.discard(info.id)  # only its link had broken
        self._serve_error = None

    def forget(self, connection_id: str) -> None:
        info = self.replicas[connection_id]
        if info.state == "starting" and (self.settings.min_replicas or self._holds):
            logger.warning("%s died while it loaded the model", info.id)
            self._observer.replica_changed(info.id, "replica_failed")
            self._lost_starts.add(info.id)
            if len(self._lost_starts) >= MAX_LOST_STARTS:
                self._load_error = (
                    "its replicas die while they load the model, as they do when memory runs out"
                )
        self.replicas = {id: other for id, other in self.replicas.items() if id != connection_id}
        self._note_kinds()
        self._note_context()

    def tag_of(self, info: ReplicaInfo) -> str:
        """During a redeployment, a replica of another config is a kind of its own."""
        if info.capabilities in (None, self.settings.capabilities.get(info.backend)):
            return self._tag(info.backend)
        return f"{self._tag(info.backend)}/{info.id}"

    @property
    def failure(self) -> str | None:
        state, message = self.state()
        return message if state == "failed" else None

    @property
    def keeps_failing(self) -> bool:
        """Whether its last start failed, and no replica serves."""
        return bool(self._load_error or self._lost_starts) and self.state()[0] != "ready"

    @property
    def scales_from_zero(self) -> bool:
        return self.settings.min_replicas == 0 and not self.failure

    def status(self) -> PoolStatus:
        state, message = self.state()
        ready = sum(info.state == "ready" for info in self.replicas.values())
        return PoolStatus(
            name=self.settings.name,
            backend=self.settings.backend,
            approximate=self.approximate,
            state=state,
            message=message,
            ready=ready,
            wanted=max(ready, self.settings.min_replicas, self._asked),
        )

    def state(self) -> tuple[PoolState, str]:
        name = f"pool {self.settings.name!r}"
        states = {info.state for info in self.replicas.values()}
        if "ready" in states:
            return "ready", f"{name} is ready"
        if self._load_error and (states or self.settings.min_replicas):
            return "failed", f"{name} cannot start: {self._load_error}"
        if not states and not self.settings.min_replicas and not self._holds:
            return "idle", f"{name} has no replicas, and will scale up for work"
        if not states and self._serve_error and not self._lost_starts:
            return "failed", f"{name} cannot start: {self._serve_error}"
        if not states and not self._has_node:
            return "waiting", f"{name} has no node to run on: none has {self._needs()}"
        if not states and time.monotonic() - self._empty_since > PLACEMENT_S:
            return "waiting", f"{name} has no node to run on: none has {self._needs()} free"
        step = self._step if states else None
        return "starting", f"{name} is starting" + (f": {step}" if step else "")

    def review(self, nodes: list[dict[str, Any]] | None) -> None:
        """Called regularly, with the cluster's nodes if they were looked up."""
        if nodes is not None:
            self._has_node = any(node["Alive"] and self._fits(node) for node in nodes)
        if self.replicas or not self._has_node or self.state()[0] == "idle":
            self._empty_since = time.monotonic()
        state, message = self.state()
        is_missing = not (self.replicas or state == "idle") and self._has_node
        if is_missing and (self._asking_serve is None or self._asking_serve.done()):
            self._asking_serve = asyncio.create_task(self._ask_serve())
        if state in ("waiting", "failed") and message != self._logged:
            logger.error("%s", message)
        if state == "starting" and message != self._logged_step:
            logger.info("%s", message)
            self._logged_step = message
        if state in ("waiting", "failed", "ready"):
            self._logged = message

    def ask_for(self, sequences: int) -> None:
        """Show Serve's autoscaler the backlog, which it cannot see, as open calls to the pool."""
        if self.settings.min_replicas == self.settings.max_replicas:
            return
        wanted = min(math.ceil(sequences / self.settings.max_sequences), self.settings.max_replicas)
        if wanted > max(self._asked, len(self.replicas), self.settings.min_replicas):
            self._observer.pool_scaled(self.settings.name, wanted)
        self._asked = wanted
        holds = max(0, wanted * HOLDS_PER_REPLICA - 1)  # one short: its averages are inexact
        while len(self._holds) < holds:
            self._holds.append(asyncio.create_task(self._hold()))
        while len(self._holds) > holds:
            self._holds.pop().cancel()

    async def _ask_serve(self) -> None:
        self._serve_error = await self._remote.start_failure()
        await asyncio.sleep(ASK_SERVE_S)

    def _tag(self, backend: str) -> str:
        return f"{self.settings.name}/{backend}"

    def _note_kinds(self) -> None:
        infos = self.replicas.values()
        attached = {self.tag_of(info): info.capabilities for info in infos if info.capabilities}
        self._chosen |= {tag: self._configured[tag] for tag in attached.keys() & self._configured}
        self.reported = self._chosen | attached
        self.kinds = (self._chosen or self._configured) | attached

    def _note_context(self) -> None:
        ready = (info.max_model_len for info in self.replicas.values() if info.state == "ready")
        self.max_model_len = min(filter(None, ready), default=self.max_model_len)

    async def _hold(self) -> None:
        while True:
            with contextlib.suppress(RollgraphError):
                await self._remote.typed(ReplicaApi).hold()
                continue
            await asyncio.sleep(0.5)

    def _fits(self, node: Mapping[str, Any]) -> bool:
        resources, labels = node["Resources"], node["Labels"]
        return all(
            resources.get(name, 0) >= amount for name, amount in self.settings.bundle.items()
        ) and all(_selects(rule, labels.get(k)) for k, rule in self.settings.label_selector.items())

    def _needs(self) -> str:
        needs = [f"{amount:g} {name}" for name, amount in self.settings.bundle.items()]
        needs += [f"the label {key}={rule}" for key, rule in self.settings.label_selector.items()]
        shards = self.settings.shards
        return " and ".join(needs) + (f" (for each of {shards} shards)" if shards > 1 else "")


def first_refusal(kinds: list[Capabilities], adapter: Adapter) -> str | None:
    return next(filter(None, (kind.adapter_refusal(adapter) for kind in kinds)), None)


def _selects(rule: str, value: str | None) -> bool:
    """Ray's label selectors: `a`, `!a`, `in(a,b)` and `!in(a,b)`. Its own matcher is private."""
    values = rule.removeprefix("!")
    if values.startswith("in("):
        values = values[3:-1]
    return (value in [v.strip() for v in values.split(",")]) != rule.startswith("!")
