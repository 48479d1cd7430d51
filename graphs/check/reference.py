"""Judges logprobs by transformers + peft in float32 on the CPU, with transformers' own sampler."""

import copy
import math
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from deployments.backends.base import SamplingParams
from graphs.check.engine import Rollout
from graphs.check.report import Finding, judged
from rollgraph.training.judge import FLOAT32_GAP, MARGIN

# In 16 bits, a near tie between experts or at the edge of top_k can go either way.
KEPT_SHARE = 0.9
MOST_GAP = 2.0  # It stands for a token that could not have been drawn, and for NaN.


def compare(check: str, dtype: str, pairs: Iterable[tuple[Any, list[Rollout]]]) -> Finding:
    """Each pair is a model, and the rollouts that should be its own. The worst pair counts."""
    measured = [_measure(dtype, model, rollouts) for model, rollouts in pairs]
    gap, limit = max(measured, key=lambda pair: pair[0] / pair[1])
    kind = "largest" if dtype == "float32" else "mean"
    detail = f"{kind} gap {gap:.2g}, limit {limit:.2g}"
    return judged(check, gap < limit, detail, gap=gap, limit=limit)


def _measure(dtype: str, model: Any, rollouts: list[Rollout]) -> tuple[float, float]:
    """The gap and its limit. In 16 bits, that follows from transformers' own gap in that type."""
    exact = _all_logprobs(model, rollouts)
    gaps = _gaps([logprob for rollout in rollouts for logprob in rollout.logprobs], exact)
    if dtype == "float32":
        return max(gaps), FLOAT32_GAP
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():  # Rotary frequencies stay in float32.
        parameter.data = parameter.data.to(getattr(torch, dtype))
    # A token that could not have been drawn must not widen its own limit.
    own = [gap for gap in _gaps(_all_logprobs(rounded, rollouts), exact) if gap < MOST_GAP]
    expected = statistics.fmean(own or [0])
    kept = sorted(gaps)[: math.ceil(KEPT_SHARE * len(gaps))]
    return statistics.fmean(kept), max(MARGIN * expected, FLOAT32_GAP)


def _gaps(found: list[float], exact: list[float]) -> list[float]:
    gaps = [abs(a - b) for a, b in zip(found, exact, strict=True)]
    return [float(gap) for gap in np.fmin(gaps, MOST_GAP)]


@torch.no_grad()
def _all_logprobs(model: Any, rollouts: list[Rollout]) -> list[float]:
    logprobs = []
    for rollout in rollouts:
        if len(rollout.token_ids) != rollout.sampling.max_tokens:
            raise ValueError(f"{len(rollout.token_ids)} tokens, not {rollout.sampling.max_tokens}")
        start = len(rollout.prompt)
        tokens = torch.tensor([rollout.prompt + rollout.token_ids])
        logits = model(input_ids=tokens, use_cache=False).logits.float()
        for end, token_id in enumerate(rollout.token_ids, start):
            table = _processed(logits[:, end - 1], tokens[:, :end], start, rollout.sampling)
            # A greedy token must have the logprob of the likeliest one.
            logprobs.append(float(table[token_id] if rollout.sampling.temperature else table.max()))
    return logprobs


def _processed(logits: Tensor, known: Any, start: int, sampling: SamplingParams) -> Tensor:
    """The logprobs of the next token. `known` is a prompt of `start` tokens, and the output."""
    scores: Any = logits.clone()
    for token_id, bias in sampling.logit_bias.items():
        scores[0, token_id] += bias
    penalty = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    scores = penalty(known, scores)
    counts = known[0, start:].bincount(minlength=scores.shape[1])
    scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    scores /= sampling.temperature or 1
    if sampling.min_p:
        scores = transformers.MinPLogitsWarper(sampling.min_p)(known, scores)
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(known, scores)
    if sampling.top_p < 1:
        scores = transformers.TopPLogitsWarper(sampling.top_p)(known, scores)
    return torch.log_softmax(scores[0], -1)
