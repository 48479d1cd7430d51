"""What we use of vLLM beyond its public API: its scheduler's stats, and its model runners.

vLLM reports the logprobs of one mode. A trainer's ratio also needs the sampled token's logprob
under temperature alone, so we patch each worker's model runner. That number travels in the table
of top logprobs, under the token id `TEMPERED`, in front of the likeliest token. So a request asks
for one entry more than it needs.
A step in which no request asks for an entry costs nothing more.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.metrics.loggers import StatLoggerBase

TEMPERED = -1
GREEDY = 1e-5  # vLLM applies no temperature below this one.

logger = logging.getLogger(__name__)

Inputs = Callable[[], tuple[Tensor, Tensor | None]]
"""Gives the hidden states that a step sampled from, and their temperatures."""


def logger_into(stats: dict[str, int]) -> type[StatLoggerBase]:
    """Gathers what the scheduler says of its cache."""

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


class Extension:
    """vLLM mixes this class into its worker, as `worker_extension_cls`."""

    model_runner: Any

    def report_tempered_logprobs(self) -> None:
        runner = self.model_runner
        if runner.vllm_config.speculative_config:
            logger.warning("With speculative_config, vLLM cannot report what log_ratio needs.")
        elif runner.vllm_config.use_v2_model_runner:
            _extend_second_runner(runner)
        else:
            _extend_first_runner(runner)


def _extend_second_runner(runner: Any) -> None:
    sample = runner.sample

    def sample_and_report(hidden: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def inputs() -> tuple[Tensor, Tensor]:
            temperatures = runner.sampler.sampling_states.temperature.gpu
            return hidden[batch.logits_indices], temperatures[batch.expanded_idx_mapping]

        result = sample(hidden, batch, *args, **kwargs)
        _report(runner.model, result[0], inputs)
        return result

    runner.sample = sample_and_report


def _extend_first_runner(runner: Any) -> None:
    """vLLM uses this one where it has no Triton."""
    sample_tokens = runner.sample_tokens

    def sample_and_report(*args: Any, **kwargs: Any) -> Any:
        state = runner.execute_model_state  # The runner clears this before it samples.

        def inputs() -> tuple[Tensor, Tensor | None]:
            return state.sample_hidden_states, runner.input_batch.sampling_metadata.temperature

        def hook(_sampler: Any, _arguments: Any, output: Any) -> None:
            _report(runner.model, output, inputs)

        with runner.sampler.register_forward_hook(hook):
            return sample_tokens(*args, **kwargs)

    runner.sample_tokens = sample_and_report


def _report(model: Any, output: Any, inputs: Inputs) -> None:
    table = output.logprobs_tensors
    if table is None or table.logprobs.shape[1] == 1:
        return
    try:
        hidden, temperatures = inputs()
        # The head runs again, because the grammar and the sampler have changed the logits in place.
        logits = model.compute_logits(hidden).float()
        if temperatures is not None:
            logits /= torch.where(temperatures < GREEDY, 1.0, temperatures)[:, None]
        sampled = table.logprob_token_ids[:, :1]
        tempered = logits.log_softmax(-1).gather(1, sampled.long())
    except (AttributeError, TypeError):
        # vLLM does not promise these names. Sampling goes on, and `log_ratio` raises.
        logger.exception("This vLLM cannot report what log_ratio needs.")
        return
    output.logprobs_tensors = table._replace(
        logprob_token_ids=_inserted(table.logprob_token_ids, torch.full_like(sampled, TEMPERED)),
        logprobs=_inserted(table.logprobs, tempered),
    )


def _inserted(table: Tensor, column: Tensor) -> Tensor:
    """The sampled token keeps the first column, and the last column drops out."""
    return torch.cat([table[:, :1], column, table[:, 1:-1]], 1)
