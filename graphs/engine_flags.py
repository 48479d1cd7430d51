"""The flags of `rollgraph serve` that become `engine` options, once a pool's backend is known."""

from typing import Any

from deployments.backends import best_for_this_node
from deployments.config import GraphConfig, PoolConfig
from weights.model.info import SetupError


def with_engine_flags(
    args: dict[str, Any], config: GraphConfig, flags: dict[str, float], has_gpus: bool
) -> dict[str, Any]:
    """`config` is `args`, loaded. The flags have the names of vLLM's arguments."""
    pools = []
    for pool in config.pools:
        backend = _backend(config, pool, flags, has_gpus)
        engine = pool.engine | _options(backend, flags)
        pools.append(pool.model_dump(exclude_unset=True) | {"backend": backend, "engine": engine})
    return {**args, "pools": pools}


def _backend(config: GraphConfig, pool: PoolConfig, flags: dict[str, float], has_gpus: bool) -> str:
    """The cluster is this one machine, so `auto` can be settled here."""
    backend = config.backend_of(pool).backend
    gpus = int(has_gpus) if pool.num_gpus is None else pool.num_gpus
    if not gpus and "gpu_memory_utilization" in flags:
        raise SetupError("--gpu-memory-utilization is for CUDA GPUs, and the replicas have none")
    if backend != "auto":
        return backend
    if gpus and flags.get("tensor_parallel_size", 1) > 1:
        return "vllm"
    return best_for_this_node(gpus, config.dtype)


def _options(backend: str, flags: dict[str, float]) -> dict[str, float]:
    """Only vLLM limits the rank of adapters, so the others need no `max_lora_rank`."""
    if backend == "vllm":
        return flags
    if flags.get("tensor_parallel_size", 1) > 1:
        raise SetupError(f"--tensor-parallel-size needs vLLM on GPUs, and the backend is {backend}")
    if "gpu_memory_utilization" not in flags:
        return {}
    if backend != "torch":
        raise SetupError(f"--gpu-memory-utilization is for vllm and torch, not {backend}")
    return {"cache_share": flags["gpu_memory_utilization"]}
