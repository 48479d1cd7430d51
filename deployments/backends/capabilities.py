"""What a backend declares that it can do. The router and the weights actor refuse the rest."""

import math
from dataclasses import dataclass
from typing import get_args

from deployments.backends.base import SamplingParams
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import MAX_TOP_LOGPROBS, ScoreOptions
from rollgraph.types import LogprobsMode
from weights.adapter import Adapter, ExpertsLora, Layer, SavedRows
from weights.names import is_in_tower


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults are those of a backend that can do everything."""

    logprobs_modes: tuple[LogprobsMode, ...] = get_args(LogprobsMode)
    max_top_logprobs: int = MAX_TOP_LOGPROBS
    temperatures: tuple[float, float] = (0, math.inf)  # and 0 itself
    max_logit_bias: int | None = None
    max_stop_token_ids: int | None = None
    scores_at_temperature: bool = True
    scores_whole_context: bool = True
    continues_penalties: bool = True  # presence and frequency, across a continuation
    continues_constraints: bool = True
    max_mask_top_k: int | None = None  # if there is a limit, a sampling mask needs a top_k
    watches_attention: bool = True  # for entropy decoding
    steers: bool = True
    returns_routed_experts: bool = True
    takes_weights: bool = True  # adapters, or full weights
    max_rank: int | None = None
    max_expert_rank: int | None = None  # if routed experts have a lower limit
    # LoRA on the decoder's linear layers needs no flag.
    adapts_experts: bool = True  # routed ones
    adapts_routers: bool = True
    adapts_embeddings: bool = True
    adapts_head: bool = True
    adapts_kv_b_proj: bool = True  # of latent attention, as in DeepSeek's
    adapts_towers: bool = True  # the encoder of images, in a model that takes them
    takes_saved_rows: bool = True  # `modules_to_save`, and trainable tokens

    def check_sampling(self, sampling: SamplingParams) -> None:
        if sampling.clarifier is not None and not self.watches_attention:
            raise InvalidRequest("it has no attention statistics for entropy_decoding", "decoding")
        if sampling.routed_experts and not self.returns_routed_experts:
            raise InvalidRequest("it cannot return routed_experts", "routed_experts")
        if sampling.equal_modes.isdisjoint(self.logprobs_modes):
            modes = " or ".join(map(repr, self.logprobs_modes))
            raise InvalidRequest(
                f"with these options, logprobs_mode must be {modes}", "logprobs_mode"
            )
        low, high = self.temperatures
        if sampling.temperature and not low <= sampling.temperature <= high:
            raise InvalidRequest(f"temperature must be 0, or {low} to {high}", "temperature")
        if (sampling.grammar or sampling.mask) and "processed" not in self.logprobs_modes:
            raise InvalidRequest(
                "constraints and sampling masks need the graph's logprobs_mode to be 'processed'",
                "logprobs_mode",
            )
        most = self.max_mask_top_k
        if sampling.mask and most == 0:
            raise InvalidRequest("its engine options rule out sampling masks", "sampling_mask")
        if sampling.mask and most is not None and not 0 < sampling.top_k <= most:
            raise InvalidRequest(f"sampling_mask needs a top_k of 1 to {most}", "top_k")
        _at_most(sampling.top_logprobs, self.max_top_logprobs, "top_logprobs")
        _at_most(len(sampling.logit_bias), self.max_logit_bias, "logit_bias")
        stops = sampling.end_token_ids | sampling.early_token_ids
        _at_most(len(stops), self.max_stop_token_ids, "stop_token_ids")

    def check_scoring(self, options: ScoreOptions, fills_context: bool) -> None:
        if options.temperature not in (0, 1) and not self.scores_at_temperature:
            raise InvalidRequest("it scores only at temperature 1", "temperature")
        if fills_context and not self.scores_whole_context:
            raise InvalidRequest("it scores only sequences shorter than max_model_len", "sequences")
        _at_most(options.top_logprobs, self.max_top_logprobs, "top_logprobs")

    def continues(self, sampling: SamplingParams) -> bool:
        return (self.continues_penalties or not sampling.counts_output) and (
            self.continues_constraints or not sampling.grammar
        )

    def adapter_refusal(self, adapter: Adapter) -> str | None:
        if not self.takes_weights:
            return "its backend takes no adapters"
        for module, layer in adapter.items():
            if kind := self._unserved_kind(module, layer):
                return f"it takes no {kind}, as on {module}; the torch backend does"
            rank = 0 if isinstance(layer, SavedRows) else layer.a.shape[-2]
            if self.max_rank and rank > self.max_rank:
                return f"{module} has rank {rank}, over its max_lora_rank, {self.max_rank}"
            most = self.max_expert_rank
            if most and isinstance(layer, ExpertsLora) and rank > most:
                return f"{module} has rank {rank}, over its max_expert_lora_rank, {most}"
        return None

    def _unserved_kind(self, module: str, layer: Layer) -> str | None:
        if is_in_tower(module) and not self.adapts_towers:
            return "LoRA in the encoder of images"
        if isinstance(layer, SavedRows):
            return None if self.takes_saved_rows else "modules_to_save or trainable tokens"
        if isinstance(layer, ExpertsLora):
            return None if self.adapts_experts else "LoRA on routed experts"
        if module.endswith(".kv_b_proj") and not self.adapts_kv_b_proj:
            return "LoRA on kv_b_proj (peft's exclude_modules leaves it out)"
        served = {
            "linear": True,
            "router": self.adapts_routers,
            "embedding": self.adapts_embeddings,
            "head": self.adapts_head,
        }
        return None if served[layer.place] else f"LoRA on the {layer.place}"


def _at_most(count: int, limit: int | None, name: str) -> None:
    if limit is not None and count > limit:
        raise InvalidRequest(f"{name} is limited to {limit}, and has {count}", name)
