"""The vLLM backend. This module is its declaration, and loads no engine."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from deployments.backends.base import Backend, EngineSpec, require
from deployments.backends.capabilities import Capabilities
from rollgraph.protocol.options import MAX_TOP_LOGPROBS
from rollgraph.types import LogprobsMode

# The graph sets these from its own config, or depends on their values.
_RESERVED = frozenset(
    {"model", "revision", "tokenizer", "dtype", "max_model_len", "max_num_seqs", "logprobs_mode"}
    | {"enable_lora", "generation_config", "data_parallel_size", "seed"}
    | {"load_format", "trust_remote_code", "hf_overrides", "return_sampling_mask"}
    | {"structured_outputs_config", "reasoning_parser", "skip_tokenizer_init"}
    | {"worker_extension_cls", "mm_processor_kwargs", "logging_config", "aux_output_config"}
    | {"enable_mixed_moe_lora_format", "enable_moe_shared_loras"}
)
MAX_MASK_TOP_K = 2048  # vLLM keeps a larger mask only as a bitmap of the whole vocabulary.
# With these, vLLM refuses to make sampling masks, or our extension cannot choose their rows.
_AGAINST_MASKS = ("speculative_config", "logits_processors", "enable_batch_sharded_sampling")


class Options(BaseModel):
    """A vLLM pool's `engine` options: any of vLLM's engine arguments. These few we read too."""

    model_config = ConfigDict(extra="allow", frozen=True)

    tensor_parallel_size: int = Field(1, ge=1)
    pipeline_parallel_size: int = Field(1, ge=1)
    max_lora_rank: Literal[1, 8, 16, 32, 64, 128, 256, 320, 512] | None = None
    # vLLM sets memory aside for this rank, in each expert and for each of `max_loras`. 0 is off.
    max_expert_lora_rank: int = Field(16, ge=0)
    enable_prefix_caching: bool = True
    enable_return_routed_experts: bool = True  # if the model has experts
    max_logprobs: int = Field(MAX_TOP_LOGPROBS, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _none_reserved(self) -> Self:
        if reserved := _RESERVED.intersection(self.model_extra or {}):
            raise ValueError(f"{min(reserved)}: rollgraph sets this argument of vLLM itself")
        return self

    @property
    def devices(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def approximate(self) -> bool:
        extra: dict[str, Any] = self.model_extra or {}
        return bool(extra.get("quantization")) or extra.get("kv_cache_dtype", "auto") != "auto"

    @property
    def makes_masks(self) -> bool:
        return not any(map((self.model_extra or {}).get, _AGAINST_MASKS))

    def capabilities(self, logprobs_mode: LogprobsMode, gpus: float) -> Capabilities:
        # On the CPU, every request pays for the largest rank, and no kernel adapts experts.
        rank = self.max_lora_rank or (64 if gpus else 16)
        expert_rank = min(self.max_expert_lora_rank, rank) if gpus else 0
        can_route = self.enable_prefix_caching and self.pipeline_parallel_size == 1
        return Capabilities(
            logprobs_modes=("raw",) if logprobs_mode == "raw" else ("processed",),
            max_top_logprobs=self.max_logprobs,
            temperatures=(0.01, 2),  # vLLM silently raises a lower one
            max_logit_bias=1024,
            max_stop_token_ids=128,
            scores_at_temperature=False,
            scores_whole_context=False,
            continues_penalties=False,  # tokens moved into the prompt would escape them
            continues_constraints=False,  # its grammar would start again
            max_mask_top_k=MAX_MASK_TOP_K if self.makes_masks else 0,
            watches_attention=False,
            steers=False,
            returns_routed_experts=self.enable_return_routed_experts and can_route,
            max_rank=rank,
            max_expert_rank=expert_rank or None,
            adapts_experts=bool(expert_rank),
            adapts_head=False,  # vLLM would then refuse to score
            adapts_kv_b_proj=False,  # vLLM would skip it in a prefill
            adapts_towers=False,
            takes_saved_rows=False,
        )

    def engine(self) -> Callable[[EngineSpec], Backend]:
        """Imports the engine, which takes seconds."""
        require("vllm", extra="vllm")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")  # By default it reports to its makers.
        from deployments.backends.vllm.engine import VllmBackend

        return partial(VllmBackend, options=self)
