"""Translates our sampling options into vLLM's, and its tables of logprobs into our tokens."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from vllm import SamplingParams as VllmSamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from deployments.backends.base import (
    NOT_FINITE,
    Generation,
    Result,
    Sample,
    SampleError,
    SamplingParams,
    Token,
)
from deployments.backends.vllm.private_api import WANTS_MASK


def sampling_params(task: Generation, sample: Sample) -> VllmSamplingParams:
    sampling = task.sampling
    count = len(sample.token_ids)
    grammar = sampling.grammar
    top = sampling.top_logprobs
    return VllmSamplingParams(
        max_tokens=sampling.max_tokens - count,
        min_tokens=max(0, sampling.min_tokens - count),
        ignore_eos=True,
        stop_token_ids=sorted(sampling.end_token_ids),
        logit_bias=dict(sampling.logit_bias) or None,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        temperature=sampling.temperature,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=_seed(sample.seed, count) if sampling.seeded else None,
        structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
        logprobs=top + 1 if top or not sampling.is_tempered else 0,  # one is TEMPERED
        extra_args={WANTS_MASK: True} if sampling.mask and sampling.temperature else None,
        routed_experts_prompt_start=0 if sampling.routed_experts else len(task.prompt) + count,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _seed(seed: int, offset: int) -> int:
    """A continuation needs a seed of its own, or it would replay the noise that was used."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=7).digest())


def token_from(id: int, token_id: int, table: Mapping[int, Any], top: int, finish: Any) -> Result:
    logprob = table[token_id].logprob
    if not math.isfinite(logprob):
        return SampleError(id, NOT_FINITE)
    token = Token(id, token_id, logprob, finish=finish)
    if top:
        possible = [(t, entry.logprob) for t, entry in table.items() if entry.logprob > -math.inf]
        possible = sorted(possible, key=lambda pair: -pair[1])[:top]
        token.top_token_ids = [other for other, _ in possible]
        token.top_logprobs = [value for _, value in possible]
        # vLLM ranks an entry of the top list by its column, which the worker may have moved.
        ahead = sum(value > logprob for value in token.top_logprobs)
        token.rank = ahead + 1 if ahead < top else table[token_id].rank
    return token


def masks_from(sampling: SamplingParams, part: Any) -> Sequence[list[int] | None]:
    """One for each token of a part of vLLM's output."""
    if not (sampling.mask and part.token_ids):
        return [None] * len(part.token_ids)
    if not sampling.temperature:
        return [[token_id] for token_id in part.token_ids]
    masks: list[list[int]] = part.sampling_mask.token_ids
    return masks
