"""Picks a token for every row of a step at once."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deployments.backends.base import (
    COLDEST,
    NOT_FINITE,
    Result,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
    Token,
)
from deployments.backends.grammar import Cursor
from deployments.backends.noise import BLOCK, race_times
from deployments.backends.pytorch import entropy

LIKELY = 1024  # top_p looks among this many tokens before it sorts the whole vocabulary


@dataclass(frozen=True, slots=True)
class Draw:
    sample: Sample
    sampling: SamplingParams
    tokens: list[int]  # the prompt, then the output so far
    sampled: int  # how many of them are output
    cursor: Cursor | None = None
    attention: entropy.Attention | None = None


def sample(raw: Tensor, draws: list[Draw]) -> list[Result]:
    """`raw` is [draws, vocabulary]."""
    params = [draw.sampling for draw in draws]
    logits = raw.to(torch.float32, copy=True)
    _constrain(logits, draws)
    _adjust(logits, draws)
    choices = _choose_by_entropy(logits, draws)
    for row, choice in choices.items():
        params[row] = choice.sampling
    temperatures = [p.divisor for p in params]
    if any(t != 1 for t in temperatures):
        logits /= logits.new_tensor(temperatures)[:, None]
    if rows := [row for row, p in enumerate(params) if p.truncates]:
        logits[rows] = _truncate(logits[rows], [params[row] for row in rows])
    logprobs = logits.log_softmax(-1)
    for row in (row for row, choice in choices.items() if choice.keeps_likeliest):
        logprobs[row] = entropy.likeliest_of_draws(logprobs[row])
    token_ids = _race(torch.exp(logprobs, out=logits), draws)
    if rows := [row for row, p in enumerate(params) if not p.temperature]:
        token_ids[rows] = logprobs[rows].argmax(-1)
    drawn = logprobs.gather(1, token_ids[:, None])
    drawable = drawn.isfinite()
    masks = {row: logprobs[row].isfinite() for row, p in enumerate(params) if p.mask}
    if rows := [row for row, p in enumerate(params) if p.logprobs_mode != "processed"]:
        by = [temperatures[r] if params[r].logprobs_mode == "temperature" else 1.0 for r in rows]
        other = (raw[rows].float() / logits.new_tensor(by)[:, None]).log_softmax(-1)
        logprobs[rows] = other.masked_fill_(~drawable[rows], math.nan)
    ids = [draw.sample.id for draw in draws]
    results = _report(logprobs, token_ids, ids, [p.top_logprobs for p in params])
    for row, (result, draw) in enumerate(zip(results, draws, strict=True)):
        if isinstance(result, Token):
            result.finish = draw.sampling.finish(result.token_id, draw.sampled + 1)
            result.temperature = temperatures[row]
            if row in choices:
                result.forced = choices[row].forced
            if row in masks:
                greedy = not params[row].temperature
                result.mask = [result.token_id] if greedy else masks[row].nonzero()[:, 0].tolist()
        elif draw.cursor:
            result.message = draw.cursor.error or result.message
    if rows := [row for row, p in enumerate(params) if row in choices or not p.is_tempered]:
        scaled = raw[rows].float().div_(logits.new_tensor(temperatures)[rows, None])
        tempered = scaled.log_softmax(-1).gather(1, token_ids[rows, None])
        pairs = torch.cat([tempered, drawn[rows]], 1).tolist()
        for row, (logprob, processed) in zip(rows, pairs, strict=True):
            if isinstance(result := results[row], Token):
                result.note_tempered(logprob, certain=processed == 0)
    return results


def score(raw: Tensor, token_ids: list[int], task: Scoring) -> list[Result]:
    divisor = max(task.temperature, COLDEST) if task.temperature else 1.0
    logprobs = (raw.float() / divisor).log_softmax(-1)
    chosen, count = torch.tensor(token_ids, device=raw.device), len(token_ids)
    return _report(logprobs, chosen, [task.id] * count, [task.top_logprobs] * count)


def _report(logprobs: Tensor, chosen: Tensor, ids: list[int], tops: list[int]) -> list[Result]:
    picked = logprobs.gather(1, chosen[:, None])
    values = picked[:, 0].tolist()
    if most := min(max(tops), logprobs.shape[1]):
        top_values, top_ids = (part.tolist() for part in logprobs.topk(most))
        ranks = ((logprobs > picked).sum(-1) + 1).tolist()
    results: list[Result] = []
    for row, (id, token_id, value) in enumerate(zip(ids, chosen.tolist(), values, strict=True)):
        if not math.isfinite(value):
            results.append(SampleError(id, NOT_FINITE))
        elif tops[row]:
            possible = [v for v in top_values[row][: tops[row]] if v > -math.inf]
            likeliest = top_ids[row][: len(possible)]
            results.append(Token(id, token_id, value, likeliest, possible, ranks[row]))
        else:
            results.append(Token(id, token_id, value))
    return results


def _choose_by_entropy(logits: Tensor, draws: list[Draw]) -> dict[int, entropy.Choice]:
    choices = {}
    for row, draw in enumerate(draws):
        if draw.attention:
            choices[row] = entropy.choose(
                logits[row], draw.attention, draw.sampling, draw.tokens[-1]
            )
            if (only := choices[row].only) is not None:
                logits[row].fill_(-math.inf)[only] = 0
    return choices


def _constrain(logits: Tensor, draws: list[Draw]) -> None:
    allowed = {
        row: draw.cursor.allowed(draw.tokens[len(draw.tokens) - draw.sampled :])
        for row, draw in enumerate(draws)
        if draw.cursor
    }
    if rows := list(allowed):
        banned = torch.from_numpy(~np.stack(list(allowed.values()))).to(logits.device)
        logits[rows] = logits[rows].masked_fill_(banned, -math.inf)


def _adjust(logits: Tensor, draws: list[Draw]) -> None:
    """Apply `min_tokens`, the bias and the penalties, each to the whole batch in one go."""
    bias, repetition, counted = _Cells(), _Cells(), _Cells()
    for row, draw in enumerate(draws):
        p = draw.sampling
        if draw.sampled < p.min_tokens:
            bias.add(row, p.logit_bias | dict.fromkeys(p.early_token_ids, -math.inf))
        elif p.logit_bias:
            bias.add(row, p.logit_bias)
        if p.repetition_penalty != 1:
            repetition.add(row, dict.fromkeys(draw.tokens, p.repetition_penalty))
        if p.counts_output and draw.sampled:
            counts = Counter(draw.tokens[-draw.sampled :]).items()
            counted.add(row, {t: p.frequency_penalty * n + p.presence_penalty for t, n in counts})
    if bias.rows:
        cells, values = bias.on(logits)
        logits[cells] += values
    if repetition.rows:
        cells, values = repetition.on(logits)
        seen = logits[cells]
        logits[cells] = torch.where(seen > 0, seen / values, seen * values)
    if counted.rows:
        cells, values = counted.on(logits)
        logits[cells] -= values


class _Cells:
    """Values for some cells of the logits."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._tokens: list[int] = []
        self._values: list[float] = []

    def add(self, row: int, values: dict[int, float]) -> None:
        self.rows += [row] * len(values)
        self._tokens += values
        self._values += values.values()

    def on(self, logits: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        rows, tokens = torch.tensor([self.rows, self._tokens], device=logits.device)
        return (rows, tokens), logits.new_tensor(self._values)


def _truncate(logits: Tensor, params: list[SamplingParams]) -> Tensor:
    """Apply min_p, top_k and top_p. Each is a floor, so tied tokens stay or go together."""
    vocab = logits.shape[1]
    top_ks = [p.top_k if p.top_k < vocab else 0 for p in params]
    nucleus = any(p.top_p < 1 for p in params)
    top = logits.topk(min(vocab, max(*top_ks, LIKELY if nucleus else 1))).values
    floor = top[:, :1] + logits.new_tensor([p.min_p for p in params]).log()[:, None]
    k = torch.tensor(top_ks, device=logits.device)[:, None]
    floor = torch.where(k > 0, floor.maximum(top.gather(1, (k - 1).clamp_min(0))), floor)
    logits.masked_fill_(logits < floor, -math.inf)
    if nucleus:
        top_p = logits.new_tensor([p.top_p for p in params])[:, None]
        total = logits.logsumexp(-1, keepdim=True)
        floor, reached = _nucleus_floor(top, total, top_p)
        if (rows := (~reached & (top_p < 1))[:, 0]).any():
            ordered = logits[rows].sort(descending=True).values
            floor[rows] = _nucleus_floor(ordered, total[rows], top_p[rows])[0]
        logits.masked_fill_(logits < floor.masked_fill_(top_p == 1, -math.inf), -math.inf)
    return logits


def _nucleus_floor(ordered: Tensor, total: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The logit at which the mass reaches `top_p`, and whether it does within `ordered`."""
    short = ((ordered - total).exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
    return ordered.gather(1, short.clamp_max(ordered.shape[1] - 1)), short < ordered.shape[1]


def _race(probs: Tensor, draws: list[Draw]) -> Tensor:
    count, vocab = probs.shape
    times = race_times([d.sample.seed for d in draws], [d.sampled for d in draws], vocab)
    between, within = (torch.from_numpy(t).to(probs.device) for t in times)
    if vocab % BLOCK:
        probs = functional.pad(probs, (0, -vocab % BLOCK))
    blocks = probs.view(count, -1, BLOCK)
    block = (blocks.sum(-1) / between).argmax(-1)
    inside = (blocks[torch.arange(count, device=probs.device), block] / within).argmax(-1)
    return (block * BLOCK + inside).clamp_max(vocab - 1)
