"""Prepares the start of an engine: its imports, its model files, its CPUs and its shards."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from deployments.backends import EngineOptions
from deployments.backends.base import Backend, EngineSpec
from deployments.replica.model_files import local_model
from deployments.replica.shards import RayShards
from deployments.settings import GraphSettings, PoolSettings
from rollgraph.process import imports
from rollgraph.transport.runtime import Runtime
from weights.api import WeightsApi, describe_model
from weights.model.info import ModelInfo


@dataclass(frozen=True)
class EnginePlan:
    """All that is known of an engine before it loads."""

    create: Callable[[], Backend]
    model: ModelInfo  # the graph's, even if the pool has a copy of its own
    approximate: bool
    shards: RayShards | None


async def plan_engine(
    options: EngineOptions,
    runtime: Runtime,
    graph: GraphSettings,
    pool: PoolSettings,
    weights: WeightsApi,
) -> EnginePlan:
    shards = RayShards(pool) if pool.shards > 1 else None
    create = await asyncio.to_thread(imports.for_good()(options.engine))
    model, _ = await describe_model(weights)
    local = await asyncio.to_thread(local_model, model, pool.model)
    spec = EngineSpec(
        model=local,
        dtype=graph.dtype,
        logprobs_mode=graph.logprobs_mode,
        max_sequences=pool.max_sequences,
        cpus=_share_of_cpus(runtime, graph)
        if pool.num_cpus is None
        else max(1, int(pool.num_cpus)),
        gpus=pool.num_gpus,
        shards=shards,
        sharing=pool.shared_weights,
    )
    if shards:
        await shards.check_model(local)
    # Nothing says how close a copy with other weights files is.
    approximate = options.approximate or local.quantized or local.fingerprint != model.fingerprint
    return EnginePlan(partial(create, spec), model, approximate, shards)


def _share_of_cpus(runtime: Runtime, graph: GraphSettings) -> int:
    """This node's CPUs, divided among the replicas that an even spread would put on it."""
    nodes = {node["NodeID"]: node["Resources"] for node in runtime.nodes() if node["Alive"]}
    replicas = sum(pool.max_replicas for pool in graph.pools)
    hosts = sum("CPU" in resources for resources in nodes.values())
    return max(1, int(nodes[runtime.node_id].get("CPU", 1)) // math.ceil(replicas / hosts))
