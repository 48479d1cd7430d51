"""The replica deployment. It pulls: one stream of commands from the router, and reports back.

Serve cannot address one replica, and this way the router never has to. A replica that loses its
router drops its work and attaches afresh.
"""

import asyncio
import contextlib
import hashlib
import math
import os
import time
import uuid
from dataclasses import replace
from typing import cast

from ray.exceptions import ObjectLostError
from tokenizers import Tokenizer

from deployments.backends import BACKENDS, best_for_this_node
from deployments.backends.base import Backend, EngineSpec, SharingBackend
from deployments.protocol import ReplicaInfo, Report, RouterApi
from deployments.replica.engine_loop import EngineLoop
from deployments.replica.model_files import local_model
from deployments.replica.shards import RayShards
from deployments.replica.weight_files import WeightFiles
from deployments.replica.weight_loader import WeightLoader
from deployments.settings import GraphSettings, PoolSettings
from deployments.shared_weights.bridge import write_bridge_file
from rollgraph.errors import RollgraphError
from rollgraph.process import imports
from rollgraph.process.log import get_logger
from rollgraph.protocol import wire
from rollgraph.transport.base import retrying
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Endpoint
from weights.adapter import VersionKey, base_key, from_buffer
from weights.api import WeightsApi, describe_model
from weights.model.info import SetupError

REPORT_GAP_S = 0.03  # a Serve call costs far more than a token, so reports are coalesced
BUSY_REPORT_S = 1.5  # with the ledger's QUIET_S: the most generation that a crash loses
IDLE_REPORT_S = 5.0
HOLD_S = 2.0
TELL_ROUTER_S = 5.0  # how long a failed start waits for the router to hear of it

logger = get_logger()


class Replica(Endpoint):
    async def __init__(self, runtime: Runtime, graph: GraphSettings, pool: PoolSettings) -> None:  # type: ignore[misc]
        self._runtime, self._graph, self._pool = runtime, graph, pool
        self._router = runtime.remote(wire.ROUTER + pool.suffix).typed(RouterApi)
        self._weights = runtime.remote(wire.WEIGHTS + pool.suffix).typed(WeightsApi)
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._engine_loop: EngineLoop | None = None
        self._started = asyncio.Event()
        self._replaceable = True
        self._pool_keeps_failing = asyncio.Event()
        self._digests: dict[str, str] = {}
        self._weight_files = WeightFiles(self._weights)
        self._info = ReplicaInfo(
            id=f"{pool.name}-{runtime.replica_id}",
            pool=pool.name,
            backend=pool.backend,
            node=runtime.node_id,
            pid=os.getpid(),
        )
        self._link = asyncio.create_task(self._stay_attached())
        self._loading = asyncio.create_task(self._try_to_start())
        # Serve gives a pool up for good if its first three replicas fail before their first
        # health check, but it always replaces one that fails later. So once the router has seen
        # a start fail, this replica lets Serve count it as started, loaded or not.
        excused = asyncio.create_task(self._pool_keeps_failing.wait())
        await asyncio.wait([self._loading, excused], return_when=asyncio.FIRST_COMPLETED)
        excused.cancel()
        self._skips_a_check = self._pool_keeps_failing.is_set()

    async def hold(self) -> None:
        """Stay open for a moment. Serve's autoscaler counts these calls as load."""
        await asyncio.sleep(HOLD_S)

    async def check_health(self) -> None:
        if self._skips_a_check:
            self._skips_a_check = False
            return
        info = self._current_info()
        if info.state in ("dead", "failed") and self._replaceable:
            raise RuntimeError(info.error)
        if self._link.done():
            raise RuntimeError(f"the link to the router ended: {self._link.exception()!r}")

    async def __del__(self) -> None:
        """Serve calls this before it stops the replica: hand the work back, token for token."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                if self._engine_loop and self._current_info().state == "ready":
                    await asyncio.wrap_future(self._engine_loop.preempt_all())
                    self._info = replace(self._info, state="draining")
                    self._wake.set()
                    await self._link
        self._link.cancel()
        self._loading.cancel()
        if self._engine_loop:
            await asyncio.to_thread(self._engine_loop.stop, 5)
        self._weight_files.close()

    def wrap_backend(self, backend: Backend) -> Backend:
        """For subclasses that inject faults. Runs on the engine's thread."""
        return backend

    async def _try_to_start(self) -> None:
        try:
            await self._start_engine()
        except Exception as error:
            # Stay up to tell the router why. Serve tries again unless the config is at fault.
            self._replaceable = not isinstance(error, SetupError | RollgraphError)
            if self._replaceable:
                logger.exception("the engine could not start")
            cause = repr(error) if self._replaceable else str(error)
            self._info = replace(self._info, state="failed", error=cause)
        self._wake.set()
        if self._info.state == "failed":
            await asyncio.sleep(TELL_ROUTER_S)

    async def _start_engine(self) -> None:
        pool, mode = self._pool, self._graph.logprobs_mode
        gpus = pool.num_gpus
        name = (
            best_for_this_node(gpus, self._graph.dtype) if pool.backend == "auto" else pool.backend
        )
        options = BACKENDS[name].model_validate(pool.engine)
        self._info = replace(
            self._info, backend=name, capabilities=options.capabilities(mode, gpus)
        )
        shards = RayShards(pool) if pool.shards > 1 else None
        create = await asyncio.to_thread(imports.for_good()(options.engine))
        shared, _ = await describe_model(self._weights)
        model = await asyncio.to_thread(local_model, shared, pool.model)
        # Nothing says how close a copy with other weights files is.
        inexact = options.approximate or model.quantized or model.fingerprint != shared.fingerprint
        cpus = self._share_of_cpus() if pool.num_cpus is None else max(1, int(pool.num_cpus))
        sharing = pool.shared_weights
        spec = EngineSpec(
            model, self._graph.dtype, mode, pool.max_sequences, cpus, gpus, shards, sharing
        )
        if shards:
            self._info = replace(self._info, shards=await shards.describe(model))
        engine_loop = EngineLoop(
            lambda: self.wrap_backend(create(spec)),
            Tokenizer.from_str(shared.tokenizer_json),
            pool.max_sequences,
            lambda version: asyncio.run_coroutine_threadsafe(self._load(version), self._loop),
            self._notify,
        )
        self._backend = await asyncio.wrap_future(engine_loop.backend)
        bridge_file = None
        if sharing:
            facts = cast(SharingBackend, self._backend).describe_weights()
            facts |= {"model": shared.name, "replica": self._info.id}
            bridge_file = write_bridge_file(self._graph, pool, facts)
        self._weight_loader = WeightLoader(
            engine_loop, self._weight_files, shards, bridge_file, self._wake.set
        )
        self._info = replace(
            self._info,
            bridge_file=bridge_file,
            dtype=self._backend.dtype,
            approximate=inexact,
            fingerprint=shared.fingerprint,
        )
        self._engine_loop = engine_loop
        self._started.set()

    async def _load(self, version: VersionKey) -> None:
        async def read() -> None:
            [reference] = await self._weights.fetch(version)
            try:
                buffer = await reference
            except ObjectLostError as error:  # with its owner or its node
                await self._weights.forget_object(version)
                raise wire.Disconnected(f"the object of {version} was lost") from error
            async with self._weight_loader.changed:
                await self._weight_loader.changed.wait_for(lambda: not self._weight_loader.asleep)
                self._digests[str(version)], _ = await asyncio.gather(
                    asyncio.to_thread(lambda: hashlib.sha256(buffer).hexdigest()),
                    asyncio.to_thread(self._backend.load_adapter, version, from_buffer(buffer)),
                )

        await retrying(read)

    async def _stay_attached(self) -> None:
        while self._info.state != "draining":
            connection_id, attached = uuid.uuid4().hex, asyncio.Event()
            tasks = [
                asyncio.create_task(self._follow_commands(connection_id, attached)),
                asyncio.create_task(self._report(connection_id, attached)),
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                with contextlib.suppress(RollgraphError):
                    done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
            if self._engine_loop:  # the router has given this work to others by now
                self._engine_loop.preempt_all()
            await asyncio.sleep(0.2)

    async def _follow_commands(self, connection_id: str, attached: asyncio.Event) -> None:
        stream = self._router.attach(connection_id, self._current_info())
        async with contextlib.aclosing(stream):
            async for commands in stream:
                attached.set()
                await self._started.wait()
                assert self._engine_loop is not None
                self._engine_loop.obey(commands)
                if commands.rebase:
                    self._weight_loader.obey(*commands.rebase)

    async def _report(self, connection_id: str, attached: asyncio.Event) -> None:
        await attached.wait()
        while True:
            self._wake.clear()
            began, info = time.monotonic(), self._current_info()
            progress = self._engine_loop.take_progress() if self._engine_loop else []
            if await self._router.report(Report(connection_id, info, progress)):
                self._pool_keeps_failing.set()
            if info.state == "draining":
                return
            await asyncio.sleep(began + REPORT_GAP_S - time.monotonic())
            idle_s = min(IDLE_REPORT_S, self._graph.hang_timeout_s / 4)
            while time.monotonic() - began < idle_s:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), min(idle_s, BUSY_REPORT_S))
                if self._wake.is_set() or (self._engine_loop and self._engine_loop.busy):
                    break

    def _notify(self) -> None:
        if not self._wake.is_set():
            self._loop.call_soon_threadsafe(self._wake.set)

    def _current_info(self) -> ReplicaInfo:
        if engine_loop := self._engine_loop:
            if self._info.state == "starting" and engine_loop.warm:
                self._info = replace(self._info, state="ready")
            if self._info.state in ("starting", "ready") and (
                death := engine_loop.death(self._graph.hang_timeout_s)
            ):
                self._info = replace(self._info, state="dead", error=death)
            versions = [str(version) for version in engine_loop.versions]
            digests = {version: self._digests[version] for version in versions}
            digests |= {
                str(base_key(n)): digest for n, digest in self._weight_files.digests.items()
            }
            info = replace(self._info, stats=engine_loop.stats, last_reset=engine_loop.last_reset)
            return replace(info, versions=versions, digests=digests, **self._weight_loader.facts())
        return self._info

    def _share_of_cpus(self) -> int:
        nodes = {
            node["NodeID"]: node["Resources"] for node in self._runtime.nodes() if node["Alive"]
        }
        replicas = sum(pool.max_replicas for pool in self._graph.pools)
        hosts = sum("CPU" in resources for resources in nodes.values())
        return max(1, int(nodes[self._info.node].get("CPU", 1)) // math.ceil(replicas / hosts))
