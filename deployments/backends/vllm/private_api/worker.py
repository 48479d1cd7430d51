"""In vLLM's workers: what we add to their model runner.

vLLM reports the logprobs of one mode. A trainer's ratio also needs the sampled token's logprob
under temperature alone, so we patch each worker's model runner. That number travels in the table
of top logprobs, under the token id `TEMPERED`, in front of the likeliest token. So a request asks
for one entry more than it needs.
A step in which no request asks for an entry costs nothing more.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform

from deployments.backends.substitutes import substitutes
from deployments.backends.vllm.private_api import cpu_lora
from deployments.backends.vllm.private_api.loading import Loading
from rollgraph.process.memory import keep_freed_memory

TEMPERED = -1
WANTS_MASK = "rollgraph_mask"  # a key of a request's `extra_args`
GREEDY = 1e-5  # vLLM applies no temperature below this one.
# The arguments that go with `Extension.record_routing`.
LENT_ROUTING: dict[str, Any] = {
    "enable_return_routed_experts": False,
    "scheduler_cls": f"{__name__}.routing_scheduler",
}

logger = logging.getLogger(__name__)

Inputs = Callable[[], tuple[Tensor, Tensor | None]]
"""Gives the hidden states that a step sampled from, and their temperatures."""


def lacks_routing() -> bool:
    """Whether vLLM will use its runner for CPUs without Triton, which records no routed experts."""
    return bool(current_platform.is_cpu() and current_platform.uses_standalone_cpu_model_runner())


def routing_scheduler(vllm_config: Any, **others: Any) -> Any:
    """vLLM's scheduler, with routed experts. vLLM checks the config both before and after this."""
    from vllm.v1.core.sched.scheduler import Scheduler

    vllm_config.aux_output_config.enable_return_routed_experts = True
    scheduler = Scheduler(vllm_config, **others)
    vllm_config.aux_output_config.enable_return_routed_experts = False
    return scheduler


class Extension(Loading):
    """vLLM mixes this class into its worker, as `worker_extension_cls`."""

    def report_tempered_logprobs(self) -> None:
        runner = self.model_runner
        if runner.vllm_config.speculative_config:
            logger.warning("With speculative_config, vLLM cannot report what log_ratio needs.")
        else:
            _extend_runner(runner)

    def follow_transformers(self) -> None:
        """Undo the ways in which vLLM's Gemma 4 differs from a forward pass of transformers."""
        runner = self.model_runner
        # It would ban the checkpoint's `suppress_tokens`, even under a neutral generation config.
        if hasattr(runner.model, "_suppress_token_ids"):
            runner.model._suppress_token_ids = None
        if not (read_as := substitutes(runner.model_config.hf_config)):
            return
        prepare_inputs = runner.prepare_inputs

        def prepare_and_substitute(*args: Any, **kwargs: Any) -> Any:
            batch = prepare_inputs(*args, **kwargs)
            # In place, since CUDA graphs read this buffer. Penalties and scores read another copy.
            for token_id, other in read_as.items():
                batch.input_ids.masked_fill_(batch.input_ids == token_id, other)
            return batch

        runner.prepare_inputs = prepare_and_substitute

    def mask_on_request(self) -> None:
        """Make sampling masks only for requests with `WANTS_MASK`. vLLM makes them for all.

        A request with no top_k would get the whole vocabulary, for each of its tokens.
        """
        runner = self.model_runner
        if (sampler := getattr(runner, "sampler", None)) is None:  # an early stage of a pipeline
            return
        wanted = np.zeros(runner.vllm_config.scheduler_config.max_num_seqs, bool)
        add_request, sample = sampler.add_request, runner.sample

        def note_and_add(index: int, params: Any) -> None:
            wanted[index] = WANTS_MASK in (params.extra_args or {})
            add_request(index, params)

        def sample_with_masks(hidden: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
            rows = wanted[batch.idx_mapping_np]
            sampler.return_sampling_mask = bool(rows.any())
            result = sample(hidden, batch, *args, **kwargs)
            if rows.any() and not rows.all():
                counts = result[0].sampling_mask_tensors.counts
                counts *= torch.from_numpy(rows).to(counts.device)
            return result

        sampler.add_request, runner.sample = note_and_add, sample_with_masks

    def tune_for_cpu(self) -> None:
        # The sampler's few small functions would take a minute or two to compile.
        torch.compiler.set_stance("force_eager")
        cpu_lora.install()
        keep_freed_memory()

    def record_routing(self) -> None:
        """Make the calls to vLLM's recorder of routed experts that its GPU runner makes."""
        from vllm.distributed.aux_output_connector.worker import get_aux_output_connector

        runner = self.model_runner
        recorder = get_aux_output_connector(runner.model, runner.vllm_config)
        recorder.initialize_output_storage(runner.kv_cache_config)
        execute_model, sample_tokens = runner.execute_model, runner.sample_tokens

        def begin_and_execute(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            recorder.begin_step(scheduled.aux_output_connector_metadata)
            return execute_model(scheduled, *args, **kwargs)

        def sample_and_record(*args: Any, **kwargs: Any) -> Any:
            state = runner.execute_model_state
            pending = state and recorder.prepare_output(state.input_batch)
            output = sample_tokens(*args, **kwargs)
            if pending:
                sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
                pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
                output.aux_output_connector_output = pending.process_output()
            return output

        runner.execute_model, runner.sample_tokens = begin_and_execute, sample_and_record


def _extend_runner(runner: Any) -> None:
    sample = runner.sample

    def sample_and_report(hidden: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def inputs() -> tuple[Tensor, Tensor]:
            temperatures = runner.sampler.sampling_states.temperature
            temperatures = getattr(temperatures, "gpu", temperatures)
            return hidden[batch.logits_indices], temperatures[batch.expanded_idx_mapping]

        result = sample(hidden, batch, *args, **kwargs)
        _report(runner.model, result[0], inputs)
        return result

    runner.sample = sample_and_report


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
