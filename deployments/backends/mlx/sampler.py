"""Sampling for `BatchGenerator`, as vLLM defines it and with each sample's own seed.

The generator shows each row to its logits processor, then the whole batch to one sampler. It runs
a step ahead, so everything here is lazy, and a row's result waits for its token to be delivered.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from deployments.backends.base import (
    COLDEST,
    NOT_FINITE,
    Generation,
    Prefill,
    Result,
    SampleError,
    SamplingParams,
    Token,
)
from deployments.backends.grammar import Cursor
from deployments.backends.mlx.routing import Routing
from deployments.backends.noise import BLOCK, race_times


class Picks:
    """The logprobs of one token per row, and each row's likeliest tokens."""

    def __init__(self, logprobs: mx.array, token_ids: mx.array, top: int) -> None:
        picked = mx.take_along_axis(logprobs, token_ids[:, None], -1)
        self.arrays = [picked[:, 0]]
        self.possible: dict[int, mx.array] = {}  # of the rows that want a sampling mask
        # A row's logprob under temperature alone, and in its draw, if `token` gives another.
        self.tempered: dict[int, mx.array] = {}
        self.routing: mx.array | None = None  # of the position that each row was drawn at
        if top := min(top, logprobs.shape[1]):
            ids = mx.argpartition(-logprobs, top - 1, -1)[:, :top]
            ids = mx.take_along_axis(ids, mx.argsort(-mx.take_along_axis(logprobs, ids, -1)), -1)
            ranks = mx.sum(logprobs > picked, -1) + 1
            self.arrays += [ids, mx.take_along_axis(logprobs, ids, -1), ranks]
        mx.async_eval(self.arrays)

    @cached_property
    def _lists(self) -> list[Any]:
        return [array.tolist() for array in self.arrays]

    @cached_property
    def _routing(self) -> Routing:
        return np.array(self.routing)

    def routing_of(self, row: int) -> list[Routing]:
        return [] if self.routing is None else [self._routing[row]]

    def token(self, row: int, id: int, token_id: int, top: int) -> Result:
        if not math.isfinite(logprob := self._lists[0][row]):
            return SampleError(id, NOT_FINITE)
        if not top:
            return Token(id, token_id, logprob)
        _, ids, values, ranks = self._lists
        possible = [value for value in values[row][:top] if value > -math.inf]
        return Token(id, token_id, logprob, ids[row][: len(possible)], possible, ranks[row])


@dataclass(eq=False)
class Row:
    """One sample in a generator."""

    id: int
    seed: int
    task: Generation
    arrival: int  # The latest is the first to wait, when memory is short.
    token_ids: list[int]  # those that were delivered
    drawn: int  # one more than were delivered, at times
    routing: list[Routing]  # of the positions before the last token that was delivered
    covered: int  # the positions whose routing was reported, before any wait too
    cursor: Cursor | None = None
    prefill: Prefill | None = None  # until its next token carries it
    reported: int = 0  # pieces of `routing`
    picks: deque[tuple[Picks, int]] = field(default_factory=deque)

    @property
    def sampling(self) -> SamplingParams:
        return self.task.sampling

    @property
    def length(self) -> int:
        return len(self.task.prompt) + len(self.token_ids)

    def deliver(self, token_id: int) -> Result:
        picks, place = self.picks.popleft()
        self.token_ids.append(token_id)
        self.routing += picks.routing_of(place)
        result = picks.token(place, self.id, token_id, self.sampling.top_logprobs)
        if isinstance(result, Token):
            result.finish = self.sampling.finish(token_id, len(self.token_ids))
            result.temperature = self.sampling.divisor
            result.prefill, self.prefill = self.prefill, None
            if place in picks.tempered:
                logprob, processed = np.asarray(picks.tempered[place]).tolist()
                result.note_tempered(logprob, certain=processed == 0)
            if self.sampling.mask:
                possible = np.flatnonzero(np.asarray(picks.possible[place])).tolist()
                result.mask = possible if self.sampling.temperature else [token_id]
            if self.sampling.routed_experts:
                new = self.length - 1 - self.covered
                result.routed_experts = np.concatenate(self.routing[self.reported :])[-new:]
                self.covered += new
                self.reported = len(self.routing)
        elif self.cursor:
            result.message = self.cursor.error or result.message
        return result

    def cached_routing(self) -> list[Routing]:
        """Of every position in the row's cache, which is a step ahead of what was delivered."""
        ahead = [piece for picks, place in self.picks for piece in picks.routing_of(place)]
        return self.routing + ahead


class Sampler:
    def __init__(self, last_routing: Callable[[], mx.array | None]) -> None:
        self._last_routing = last_routing
        self._batch: list[tuple[Row, mx.array]] = []

    def process(self, row: Row, context: mx.array, raw: mx.array) -> mx.array:
        """A logits processor. `context` is the prompt and the output; `raw` is [1, vocab]."""
        self._batch.append((row, raw))
        p, logits = row.sampling, raw
        if row.cursor:  # this waits for the last token, so such a row cannot run ahead
            output = np.asarray(context[len(row.task.prompt) :]).tolist()
            allowed: Any = row.cursor.allowed(output)
            logits = mx.where(mx.array(allowed), logits, -math.inf)
        bias = p.logit_bias
        if row.drawn < p.min_tokens:
            bias = bias | dict.fromkeys(p.early_token_ids, -math.inf)
        if bias:
            logits = logits.at[0, mx.array(list(bias))].add(mx.array(list(bias.values())))
        if (penalty := p.repetition_penalty) != 1:
            penalized = mx.where(logits > 0, logits / penalty, logits * penalty)
            logits = mx.where(_counts(context, raw) > 0, penalized, logits)
        if p.counts_output and row.drawn:
            counts = _counts(context[len(row.task.prompt) :], raw)
            logits = logits - p.frequency_penalty * counts - p.presence_penalty * (counts > 0)
        logits = tempered(logits, p.temperature)
        return _truncate(logits, p) if p.truncates else logits

    def __call__(self, logprobs: mx.array) -> mx.array:
        batch, self._batch = self._batch, []
        rows = [row for row, _ in batch]
        token_ids = _race(logprobs, rows)
        if any(greedy := [not row.sampling.temperature for row in rows]):
            token_ids = mx.where(mx.array(greedy), mx.argmax(logprobs, -1), token_ids)
        possible = {i: mx.isfinite(logprobs[i]) for i, row in enumerate(rows) if row.sampling.mask}
        pairs = {
            i: _tempered_and_processed(row.sampling, raw, logprobs[i], token_ids[i])
            for i, (row, raw) in enumerate(batch)
            if not row.sampling.is_tempered
        }
        if any(row.sampling.logprobs_mode != "processed" for row in rows):
            tables = [
                _reported(row.sampling, raw, logprobs[i]) for i, (row, raw) in enumerate(batch)
            ]
            logprobs = mx.stack(tables)
        picks = Picks(logprobs, token_ids, max(row.sampling.top_logprobs for row in rows))
        picks.possible = possible
        picks.tempered = pairs
        picks.routing = self._last_routing()
        mx.async_eval(pairs, picks.routing)
        for place, row in enumerate(rows):
            row.picks.append((picks, place))
            row.drawn += 1
        return token_ids


def tempered(logits: mx.array, temperature: float) -> mx.array:
    if temperature in (0, 1):
        return logits
    # Shifted first: at a low temperature, normalizing large logits would lose their digits.
    return (logits - mx.max(logits, -1, keepdims=True)) / max(temperature, COLDEST)


def normalized(logits: mx.array) -> mx.array:
    return logits - mx.logsumexp(logits, -1, keepdims=True)


def _reported(p: SamplingParams, raw: mx.array, processed: mx.array) -> mx.array:
    if p.logprobs_mode == "processed":
        return processed
    other = normalized(tempered(raw[0], p.temperature if p.logprobs_mode == "temperature" else 1))
    return mx.where(mx.any(mx.isfinite(processed)), other, math.nan)  # or nothing could be drawn


def _tempered_and_processed(
    p: SamplingParams, raw: mx.array, processed: mx.array, token_id: mx.array
) -> mx.array:
    return mx.stack([normalized(tempered(raw[0], p.temperature))[token_id], processed[token_id]])


def _counts(tokens: mx.array, like: mx.array) -> mx.array:
    return mx.zeros_like(like).at[0, tokens].add(1)


def _truncate(logits: mx.array, p: SamplingParams) -> mx.array:
    """Apply min_p, top_k and top_p. Each is a floor, so tied tokens stay or go together."""
    if p.min_p:
        logits = mx.where(logits < mx.max(logits) + math.log(p.min_p), -math.inf, logits)
    if p.top_k:
        logits = mx.where(logits < mx.min(mx.topk(logits, p.top_k)), -math.inf, logits)
    if p.top_p < 1:
        ordered = -mx.sort(-logits[0])
        short = mx.sum(mx.cumsum(mx.exp(normalized(ordered))) < p.top_p)
        logits = mx.where(logits < ordered[mx.minimum(short, ordered.size - 1)], -math.inf, logits)
    return logits


def _race(logprobs: mx.array, rows: list[Row]) -> mx.array:
    count, vocab = logprobs.shape
    between, within = race_times([r.seed for r in rows], [r.drawn for r in rows], vocab)
    blocks = mx.pad(mx.exp(logprobs), [(0, 0), (0, -vocab % BLOCK)]).reshape(count, -1, BLOCK)
    block = mx.argmax(blocks.sum(-1) / mx.array(between), -1)
    inside = mx.argmax(blocks[mx.arange(count), block] / mx.array(within), -1)
    return mx.minimum(block * BLOCK + inside, vocab - 1)
