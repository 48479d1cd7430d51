"""What vLLM's scheduler says of its cache, gathered through its interface for stat loggers."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase


def logger_into(stats: dict[str, int]) -> type[StatLoggerBase]:
    class Logger(StatLoggerBase):
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            self._cache = vllm_config.cache_config

        def log_engine_initialized(self) -> None:
            blocks = (self._cache.num_gpu_blocks or 0) * self._cache.block_size
            stats["cache_tokens"] = getattr(self._cache, "kv_cache_size_tokens", None) or blocks

        def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
            # Either may be None, and vLLM does not promise their fields. An error here is fatal.
            if (usage := getattr(scheduler_stats, "kv_cache_usage", None)) is not None:
                stats["cache_tokens_used"] = round(usage * stats["cache_tokens"])
            stats["preemptions"] += getattr(iteration_stats, "num_preempted_reqs", 0)

    stats |= {"cache_tokens": 0, "cache_tokens_used": 0, "preemptions": 0}
    return Logger
