"""In the replica's process: reads what vLLM's engine core says of its requests and its cache."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from vllm.logger import DEFAULT_LOGGING_CONFIG as DEFAULT_LOGGING_CONFIG
from vllm.v1.engine import EngineCoreEventType
from vllm.v1.metrics.loggers import StatLoggerBase

from deployments.backends.base import Prefill, Result

Routes = NDArray[np.unsignedinteger]


def logger_into(stats: dict[str, int]) -> type[StatLoggerBase]:
    """Gathers what the scheduler says of its cache."""

    class Logger(StatLoggerBase):
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            self._cache = vllm_config.cache_config

        def log_engine_initialized(self) -> None:
            blocks = (self._cache.num_gpu_blocks or 0) * self._cache.block_size
            stats["cache_tokens"] = getattr(self._cache, "kv_cache_size_tokens", None) or blocks

        def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
            # It may be None, and vLLM does not promise its fields. An error here is fatal.
            if (usage := getattr(scheduler_stats, "kv_cache_usage", None)) is not None:
                stats["cache_tokens_used"] = round(usage * stats["cache_tokens"])
            stats["preemptions"] += getattr(scheduler_stats, "num_preempted_reqs", 0)

    stats |= {"cache_tokens": 0, "cache_tokens_used": 0, "preemptions": 0}
    return Logger


class Table(NamedTuple):
    """vLLM's logprobs, with a row for each token. That token has the first column."""

    token_ids: NDArray[np.integer]
    logprobs: NDArray[np.floating]
    ranks: NDArray[np.integer]  # of the first column
    chosen: list[float]  # the first column of `logprobs`, which is all that most requests read

    @classmethod
    def of(cls, columns: Any) -> Self:
        token_ids, logprobs, ranks = map(np.asarray, columns[:3])
        return cls(token_ids, logprobs, ranks, logprobs[:, 0].tolist())


class Reader(Protocol):
    """Makes results of what the engine core says of one request."""

    routes: list[Routes]  # `tap_outputs` adds those that come, and the reader takes them
    masks: list[list[int]]  # those of the tokens that are being read

    def begin(self, prefill: Prefill) -> None:
        """The prompt has been computed."""

    def read_prompt(self, table: Table) -> list[Result]:
        """Row `i` is for the prompt's token `i + 1`."""

    def read(self, token_ids: list[int], table: Table, row: int) -> list[Result]:
        """The sampled tokens of one step, which have the rows from `row` on."""


def tap_outputs(
    llm: Any,
    readers: Mapping[str, Reader],
    deliver: Callable[[list[Result]], None],
    vllm_counts_tokens: bool,
) -> None:
    """Give the engine core's messages straight to `readers`, which are keyed by request id.

    vLLM's own processing makes several objects and wakes a task for each token, which costs far
    more than all else that a replica does. It needs only a request's first and last outputs to
    start, abort and end it, unless it is to count tokens for its own log or traces.
    """
    states = llm.output_processor.request_states
    receive = llm.engine_core.get_output_async

    async def receive_and_read() -> Any:
        message = await receive()
        packed, message.packed_logprobs = message.packed_logprobs, None
        table = packed and Table.of(packed)
        results: list[Result] = []
        passed_on = []
        for index, output in enumerate(message.outputs):
            if (state := states.get(output.request_id)) is None:  # It has been aborted.
                continue
            if vllm_counts_tokens or state.is_prefilling or output.finish_reason is not None:
                passed_on.append(output)
            reader = readers.get(state.external_req_id)
            if reader is None or not output.new_token_ids:
                continue
            if state.is_prefilling:
                reader.begin(_prefill(output))
            if output.routed_experts is not None:
                reader.routes.append(output.routed_experts)
                output.routed_experts = None
            if output.new_sampling_mask is not None:
                reader.masks = output.new_sampling_mask.to_nested_list()
                output.new_sampling_mask = None
            if output.new_prompt_logprobs_tensors is not None:
                results += reader.read_prompt(Table.of(output.new_prompt_logprobs_tensors))
                output.new_prompt_logprobs_tensors = None
            elif table:
                row = packed.cu_num_generated_tokens[index]
                results += reader.read(output.new_token_ids, table, row)
        if results:
            deliver(results)
        message.outputs = passed_on
        return message

    llm.engine_core.get_output_async = receive_and_read


def _prefill(output: Any) -> Prefill:
    """The engine core runs on this node, so its monotonic clock is ours."""
    scheduled = EngineCoreEventType.SCHEDULED
    times = (event.timestamp for event in output.events or () if event.type == scheduled)
    return Prefill(output.prefill_stats.num_cached_tokens, next(times, None))


def admit_requests_without_masks(llm: Any) -> None:
    """With masks on, this process would refuse every request that is greedy or has no top_k.

    The scheduler and the workers have their own copies of this config.
    """
    llm.input_processor.model_config.return_sampling_mask = False
