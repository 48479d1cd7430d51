"""Picks a token for every row of a step at once."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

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
from deployments.backends.pytorch.transfers import Arrays, download, upload, upload_one

LIKELY = 1024  # top_p looks among this many tokens before it sorts the whole vocabulary


@dataclass(frozen=True, slots=True)
class Draw:
    sample: Sample
    sampling: SamplingParams
    tokens: list[int]  # the prompt, then the output so far
    sampled: int  # how many of them are output
    cursor: Cursor | None = None
    attention: entropy.Attention | None = None
    source: int = 0  # its row of the step's logits. A group's first draws share one.


def arrays(draws: list[Draw], vocab_size: int) -> Arrays:
    """What `sample` needs on the device. Only the options beyond a temperature upload more."""
    seeds, positions = [d.sample.seed for d in draws], [d.sampled for d in draws]
    between, within = race_times(seeds, positions, vocab_size)
    return {
        "between": between,
        "within": within,
        "sources": np.array([draw.source for draw in draws], np.int64),
        "divisors": np.array([draw.sampling.divisor for draw in draws], np.float32),
    }


def sample(
    raw: Tensor, draws: list[Draw], uploaded: dict[str, Tensor] | None = None
) -> list[Result]:
    """`raw` is the step's logits. `uploaded` has their `arrays`, if those went with the step."""
    uploaded = uploaded or upload(arrays(draws, raw.shape[1]), raw.device)
    params = [draw.sampling for draw in draws]
    sources, divisors = uploaded["sources"], uploaded["divisors"][:, None]
    logits = raw.index_select(0, sources).float()
    _constrain(logits, draws)
    _adjust(logits, draws)
    if choices := _choose_by_entropy(logits, draws):
        for row, choice in choices.items():
            params[row] = choice.sampling
        divisors = _column([p.divisor for p in params], logits)
    if any(p.divisor != 1 for p in params):
        logits /= divisors
    if rows := [row for row, p in enumerate(params) if p.truncates]:
        at = _index(rows, logits)
        logits[at] = _truncate(logits[at], [params[row] for row in rows])
    logprobs = logits.log_softmax(-1)
    for row in (row for row, choice in choices.items() if choice.keeps_likeliest):
        logprobs[row] = entropy.likeliest_of_draws(logprobs[row])
    token_ids = _race(torch.exp(logprobs, out=logits), uploaded["between"], uploaded["within"])
    if rows := [row for row, p in enumerate(params) if not p.temperature]:
        at = _index(rows, logits)
        token_ids[at] = logprobs[at].argmax(-1)
    drawn = logprobs.gather(1, token_ids[:, None])
    masks = _masks(logprobs, [row for row, p in enumerate(params) if p.mask and p.temperature])

    def unshaped(at: slice | Tensor, by: Tensor) -> Tensor:
        return raw.index_select(0, sources[at]).float().div_(by).log_softmax(-1)

    if rows := [row for row, p in enumerate(params) if p.logprobs_mode != "processed"]:
        by = [params[r].divisor if params[r].logprobs_mode == "temperature" else 1 for r in rows]
        at = _index(rows, logits)
        other = unshaped(at, _column(by, logits))
        logprobs[at] = other.masked_fill_(~drawn[at].isfinite(), math.nan)
    tops = [p.top_logprobs for p in params]
    measured = _measure(logprobs, token_ids, max(tops))
    if reshaped := [row for row, p in enumerate(params) if row in choices or not p.is_tempered]:
        at = _index(reshaped, logits)
        tempered = unshaped(at, divisors[at]).gather(1, token_ids[at, None])
        measured["tempered"] = torch.cat([tempered, drawn[at]], 1)
    host = download(measured)
    results = _report(host, [draw.sample.id for draw in draws], tops)
    for row, (result, draw) in enumerate(zip(results, draws, strict=True)):
        if isinstance(result, Token):
            result.finish = draw.sampling.finish(result.token_id, draw.sampled + 1)
            result.temperature = params[row].divisor
            if row in choices:
                result.forced = choices[row].forced
            if params[row].mask:
                result.mask = masks.get(row, [result.token_id])
        elif draw.cursor:
            result.message = draw.cursor.error or result.message
    for row, (logprob, processed) in zip(reshaped, host.get("tempered", ()), strict=True):
        if isinstance(result := results[row], Token):
            result.note_tempered(logprob, certain=processed == 0)
    return results


def score(raw: Tensor, token_ids: list[int], task: Scoring) -> list[Result]:
    divisor = max(task.temperature, COLDEST) if task.temperature else 1.0
    logprobs = (raw.float() / divisor).log_softmax(-1)
    chosen, count = upload_one(token_ids, np.int64, raw.device), len(token_ids)
    host = download(_measure(logprobs, chosen, task.top_logprobs))
    return _report(host, [task.id] * count, [task.top_logprobs] * count)


def _index(rows: list[int], logits: Tensor) -> slice | Tensor:
    """Indexing by a list would make the host wait for the device. Mostly all rows are meant."""
    return slice(None) if len(rows) == len(logits) else upload_one(rows, np.int64, logits.device)


def _column(values: list[float], logits: Tensor) -> Tensor:
    return upload_one(values, np.float32, logits.device)[:, None]


def _masks(logprobs: Tensor, rows: list[int]) -> dict[int, list[int]]:
    if not rows:
        return {}
    places, token_ids = logprobs[_index(rows, logprobs)].isfinite().nonzero().cpu().numpy().T
    parts = np.split(token_ids, np.searchsorted(places, np.arange(1, len(rows))))
    return {row: part.tolist() for row, part in zip(rows, parts, strict=True)}


def _measure(logprobs: Tensor, chosen: Tensor, top: int) -> dict[str, Tensor]:
    picked = logprobs.gather(1, chosen[:, None])
    measured = {"token_ids": chosen, "logprobs": picked[:, 0]}
    if top:
        measured["top_logprobs"], measured["top_ids"] = logprobs.topk(min(top, logprobs.shape[1]))
        measured["ranks"] = (logprobs > picked).sum(-1) + 1
    return measured


def _report(host: dict[str, list[Any]], ids: list[int], tops: list[int]) -> list[Result]:
    results: list[Result] = []
    for row, (id, top) in enumerate(zip(ids, tops, strict=True)):
        token_id, value = host["token_ids"][row], host["logprobs"][row]
        if not math.isfinite(value):
            results.append(SampleError(id, NOT_FINITE))
        elif top:
            possible = [v for v in host["top_logprobs"][row][:top] if v > -math.inf]
            likeliest = host["top_ids"][row][: len(possible)]
            results.append(Token(id, token_id, value, likeliest, possible, host["ranks"][row]))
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
        banned = upload({"banned": ~np.stack(list(allowed.values()))}, logits.device)["banned"]
        at = _index(rows, logits)
        logits[at] = logits[at].masked_fill_(banned, -math.inf)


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
        rows, tokens = upload_one([self.rows, self._tokens], np.int64, logits.device)
        return (rows, tokens), upload_one(self._values, np.float32, logits.device)


def _truncate(logits: Tensor, params: list[SamplingParams]) -> Tensor:
    """Apply min_p, top_k and top_p. Each is a floor, so tied tokens stay or go together."""
    vocab = logits.shape[1]
    top_ks = [p.top_k if p.top_k < vocab else 0 for p in params]
    nucleus = any(p.top_p < 1 for p in params)
    top = logits.topk(min(vocab, max(*top_ks, LIKELY if nucleus else 1))).values
    floor = top[:, :1] + _column([p.min_p for p in params], logits).log()
    k = upload_one(top_ks, np.int64, logits.device)[:, None]
    floor = torch.where(k > 0, floor.maximum(top.gather(1, (k - 1).clamp_min(0))), floor)
    logits.masked_fill_(logits < floor, -math.inf)
    if nucleus:
        top_p = _column([p.top_p for p in params], logits)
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


def _race(probs: Tensor, between: Tensor, within: Tensor) -> Tensor:
    count, vocab = probs.shape
    if vocab % BLOCK:
        probs = functional.pad(probs, (0, -vocab % BLOCK))
    blocks = probs.view(count, -1, BLOCK)
    block = (blocks.sum(-1) / between).argmax(-1)
    inside = (blocks[torch.arange(count, device=probs.device), block] / within).argmax(-1)
    return (block * BLOCK + inside).clamp_max(vocab - 1)
