"""The replica deployment: what Serve starts, checks and stops."""

import asyncio
import contextlib
import contextvars
import math
import os
from dataclasses import replace
from functools import partial

from tokenizers import Tokenizer

from deployments.backends import BACKENDS, best_for_this_node, proof
from deployments.backends.base import Backend, EngineSpec
from deployments.protocol import ReplicaInfo, RouterApi
from deployments.replica.engine_loop import EngineLoop
from deployments.replica.link import RouterLink
from deployments.replica.model_files import local_model
from deployments.replica.shards import RayShards
from deployments.replica.weight_files import WeightFiles
from deployments.replica.weight_loader import WeightLoader
from deployments.settings import GraphSettings, PoolSettings
from deployments.shared_weights.lender import Lender
from rollgraph.errors import RollgraphError
from rollgraph.process import imports, progress
from rollgraph.process.log import get_logger
from rollgraph.protocol import wire
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Endpoint
from weights.api import WeightsApi, describe_model
from weights.model.info import ModelInfo, SetupError

HOLD_S = 2.0
TELL_ROUTER_S = 5.0  # how long a failed start waits for the router to hear of it

logger = get_logger()


class Replica(Endpoint):
    """Owns one engine and the link to the router, and knows which phase they are in."""

    async def __init__(self, runtime: Runtime, graph: GraphSettings, pool: PoolSettings) -> None:  # type: ignore[misc]
        self._runtime = runtime
        self._graph = graph
        self._pool = pool
        self._weights = runtime.remote(wire.WEIGHTS + pool.suffix).typed(WeightsApi)
        self._weight_files = WeightFiles(self._weights)
        self._engine_loop: EngineLoop | None = None
        self._replaceable = True
        self._step: str | None = None
        self._info = ReplicaInfo(
            id=f"{pool.name}-{runtime.replica_id}",
            pool=pool.name,
            backend=pool.backend,
            node=runtime.node_id,
            pid=os.getpid(),
        )
        router = runtime.remote(wire.ROUTER + pool.suffix).typed(RouterApi)
        self._link = RouterLink(router, self._current_info, graph.hang_timeout_s)
        self._linked = asyncio.create_task(self._link.run())
        self._starting = asyncio.create_task(self._try_to_start())
        # Serve gives a pool up for good if its first three replicas fail before their first
        # health check, but it always replaces one that fails later. So once the router has seen
        # a start fail, this replica lets Serve count it as started, loaded or not.
        excused = asyncio.create_task(self._link.pool_keeps_failing.wait())
        await asyncio.wait([self._starting, excused], return_when=asyncio.FIRST_COMPLETED)
        excused.cancel()
        self._skips_a_check = self._link.pool_keeps_failing.is_set()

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
        if self._linked.done():
            raise RuntimeError(f"the link to the router ended: {self._linked.exception()!r}")

    async def __del__(self) -> None:
        """Serve calls this before it stops the replica: hand the work back, token for token."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(3):
                if self._engine_loop and self._current_info().state == "ready":
                    await asyncio.wrap_future(self._engine_loop.preempt_all())
                    self._info = replace(self._info, state="draining")
                    self._link.report_soon()
                    await self._linked
        self._linked.cancel()
        self._starting.cancel()
        if self._engine_loop:
            await asyncio.to_thread(self._engine_loop.stop, 5)
        self._weight_files.close()

    def wrap_backend(self, backend: Backend) -> Backend:
        """For subclasses that inject faults. Runs on the engine's thread."""
        return backend

    async def _try_to_start(self) -> None:
        progress.listen(self._note_step)
        try:
            await self._start_engine()
        except Exception as error:
            # Stay up to tell the router why. Serve tries again unless the config is at fault.
            self._replaceable = not isinstance(error, SetupError | RollgraphError)
            if self._replaceable:
                logger.exception("the engine could not start")
            cause = repr(error) if self._replaceable else str(error)
            self._info = replace(self._info, state="failed", error=cause)
        self._link.report_soon()
        if self._info.state == "failed":
            await asyncio.sleep(TELL_ROUTER_S)

    def _note_step(self, step: str) -> None:
        self._step = step
        self._link.report_soon()

    async def _start_engine(self) -> None:
        pool = self._pool
        graph = self._graph
        gpus = pool.num_gpus
        name = best_for_this_node(gpus, graph.dtype) if pool.backend == "auto" else pool.backend
        options = BACKENDS[name].model_validate(pool.engine)
        capabilities = options.capabilities(graph.logprobs_mode, gpus)
        self._info = replace(self._info, backend=name, capabilities=capabilities)
        shards = RayShards(pool) if pool.shards > 1 else None
        progress.say(f"importing the {name} backend")
        create = await asyncio.to_thread(imports.for_good()(options.engine))
        model, _ = await describe_model(self._weights)
        local = await asyncio.to_thread(local_model, model, pool.model)
        await asyncio.to_thread(local.folder)  # The download is a step of its own.
        progress.say("loading the model")
        spec = EngineSpec(
            model=local,
            dtype=graph.dtype,
            logprobs_mode=graph.logprobs_mode,
            max_sequences=pool.max_sequences,
            cpus=max(1, self._share_of_cpus() if pool.num_cpus is None else int(pool.num_cpus)),
            gpus=gpus,
            shards=shards,
            sharing=pool.shared_weights,
            may_shorten=graph.max_model_len is None,
        )
        if shards:
            self._info = replace(self._info, shards=await shards.describe(local))
        rounded = options.approximate or local.quantized

        def start() -> Backend:
            return self.wrap_backend(proof.start(create, spec, name, exact=not rounded))

        engine_loop = EngineLoop(
            partial(contextvars.copy_context().run, start),  # so that its progress is heard
            Tokenizer.from_str(model.tokenizer_json),
            pool.max_sequences,
            self._weights,
            self._link.report_soon,
        )
        backend = await asyncio.wrap_future(engine_loop.backend)
        if backend.max_model_len < model.max_model_len:
            logger.warning(
                "%s has a context of %s tokens, since the model's %s do not fit its memory. "
                "To choose the length, set max_model_len",
                self._info.id,
                f"{backend.max_model_len:,}",
                f"{model.max_model_len:,}",
            )
        # Nothing says how close a copy with other weights files is.
        inexact = rounded or local.fingerprint != model.fingerprint
        loader = WeightLoader(engine_loop, self._weight_files, shards, model)
        self._serve(engine_loop, loader, model)
        self._info = replace(
            self._info,
            device=backend.device,
            dtype=backend.dtype,
            max_model_len=backend.max_model_len,
            approximate=inexact,
            fingerprint=model.fingerprint,
        )

    def _serve(self, engine_loop: EngineLoop, loader: WeightLoader, model: ModelInfo) -> None:
        """Let the router's commands reach the engine, through a lender if a trainer shares it."""
        change_weights = loader.obey
        self._link.on_catalog = loader.note
        if self._pool.shared_weights:
            names = {"model": model.name, "replica": self._info.id}
            lender = Lender(self._graph, self._pool, engine_loop.backend.result(), loader, names)
            change_weights = lender.obey
            self._link.on_catalog = lender.note
            self._info = replace(self._info, bridge_file=lender.bridge_file)
        self._engine_loop = engine_loop
        self._link.serve(engine_loop, change_weights)

    def _share_of_cpus(self) -> int:
        """This node's CPUs, divided among the replicas that an even spread would put on it."""
        nodes = {one["NodeID"]: one["Resources"] for one in self._runtime.nodes() if one["Alive"]}
        replicas = sum(pool.max_replicas for pool in self._graph.pools)
        hosts = sum("CPU" in resources for resources in nodes.values())
        return int(nodes[self._info.node].get("CPU", 1)) // math.ceil(replicas / hosts)

    def _current_info(self) -> ReplicaInfo:
        if (engine_loop := self._engine_loop) is None:
            return replace(self._info, step=self._step)
        if self._info.state == "starting" and engine_loop.adapters.warm:
            self._info = replace(self._info, state="ready")
        if self._info.state in ("starting", "ready") and (
            death := engine_loop.death(self._graph.hang_timeout_s)
        ):
            self._info = replace(self._info, state="dead", error=death)
        adapters = {str(key): digest for key, digest in engine_loop.adapters.digests.items()}
        bases = {str(base.key): base.digest for base in self._weight_files.bases}
        return replace(
            self._info,
            weights=engine_loop.weights,
            stats=engine_loop.stats,
            versions=list(adapters),
            digests=adapters | bases,
        )
