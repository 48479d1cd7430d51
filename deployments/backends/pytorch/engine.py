"""The engine. One step is: schedule, draft, run the model, sample."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from deployments.backends import proof
from deployments.backends.base import (
    EngineSpec,
    Generation,
    Result,
    SampleError,
    Scoring,
    Task,
    Token,
)
from deployments.backends.grammar import Cursor, Grammars
from deployments.backends.pytorch import Options, device, sampler
from deployments.backends.pytorch.cache import SlotCache, Slots
from deployments.backends.pytorch.cpu import sampler as cpu_sampler
from deployments.backends.pytorch.entropy import Attention
from deployments.backends.pytorch.model import Model
from deployments.backends.pytorch.ngram import NgramProposer
from deployments.backends.pytorch.sampler import Draw
from deployments.backends.pytorch.scheduler import Chunk, Scheduler, Sequence
from deployments.backends.pytorch.states import StateCache
from deployments.backends.pytorch.step import Queries, Step
from rollgraph.process.memory import keep_freed_memory
from weights.adapter import Adapter, VersionKey

PROBE_BATCH_TOKENS = 24  # fewer than the probe's prompt, so that it is prefilled in parts
DRAFT_SEQUENCES = 2  # With more, the extra rows cost more than they save.


@dataclass
class _Draws:
    """The tokens that a step will sample. They are listed first, to be part of its one upload."""

    each: list[Draw] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    routed: dict[int, Slots] = field(default_factory=dict)  # by draw, whose routing goes with it


class TorchBackend:
    """Owns a model and the scheduler of its cache. It raises if the two fail the probe."""

    manner = ""  # the path that `start` chose, in words
    fallback_cause = ""  # why a faster path failed, if one did

    def __init__(self, model: Model, spec: EngineSpec, options: Options) -> None:
        self.device = model.device.type
        self.dtype = str(model.dtype).removeprefix("torch.")
        self._model = model
        self._sharing = spec.sharing
        self._vocab_size = spec.model.vocab_size
        sizes = model.slot_bytes, model.state_bytes
        size = device.cache_size(options, spec, *sizes, model.device)
        self._slots, self._states, self.max_model_len = size
        self._grammars = Grammars(spec.model)
        self._cursors: dict[int, Cursor] = {}  # by sample
        self._attention: WeakKeyDictionary[Sequence, Attention] = WeakKeyDictionary()
        self._refused: list[Result] = []
        self._proposer = NgramProposer()
        exact = model.dtype == torch.float32 and options.quantization != "8bit"
        self._max_draft_sequences = _max_draft_sequences(model, options, exact)
        self.wake()
        self._scheduler = self._new_scheduler(spec.max_sequences, PROBE_BATCH_TOKENS)
        proof.probe(self, spec.model, exact, model.plain_logprobs)
        self._scheduler = self._new_scheduler(spec.max_sequences, options.max_batch_tokens)
        keep_freed_memory()

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> set[str]:
        return self._model.adapters.load(version, adapter)

    def unload_adapter(self, version: VersionKey) -> None:
        self._model.adapters.unload(version)
        self._scheduler.cache.forget_version(version)

    def load_weights(self, folder: Path | None) -> None:
        self.reset_prefix_cache()
        if not self._model.overwrite(folder):
            self.sleep()  # first, so that there are never two copies
            self._model.load(folder)
            self.wake()

    def describe_weights(self) -> dict[str, Any]:
        assert self._model.shared
        device.return_freed_memory()  # the weights have moved out of where they were loaded
        return self._model.shared.describe()

    def wake(self) -> None:
        self._model.reserve(self._slots, self._states)

    def sleep(self) -> None:
        self.reset_prefix_cache()
        self._model.release()
        device.return_freed_memory()

    def add(self, task: Task) -> None:
        if refusal := self._model.refusal(task):
            self._refused += [SampleError(id, refusal) for id in task.ids]
            return
        if self._sharing == "unannounced":  # any cached prefix may be of earlier weights
            task = replace(task, salt=uuid.uuid4().hex)
        if isinstance(task, Generation) and (grammar := task.sampling.grammar):
            self._cursors |= {id: self._grammars.cursor(grammar) for id in task.ids}
        self._scheduler.add(task)

    def abort(self, ids: set[int]) -> None:
        for sequence in self._scheduler.remove(ids):
            self._proposer.remember(sequence)
        for id in ids:
            self._cursors.pop(id, None)

    @torch.inference_mode()
    def step(self) -> list[Result]:
        if self._refused:
            refused, self._refused = self._refused, []
            return refused
        chunks = sorted(self._scheduler.schedule(), key=lambda chunk: chunk.sequence.task.version)
        if not chunks:
            return []
        self._draft(chunks)
        # The positions of each chunk whose logits are wanted.
        wanted = [range(max(c.start, c.sequence.first_needed), c.end) for c in chunks]
        draws = self._draws(chunks, wanted)
        arrays = self._model.arrays(chunks) | sampler.arrays(draws.each, self._vocab_size)
        step = Step(chunks, wanted, arrays, self._model.device)
        logits, queries = self._model.forward(step)
        if queries:
            self._watch(step, queries)
        results = self._score(chunks, wanted, logits) + self._sample(draws, step, logits)
        if ended := {result.id for result in results if result.finish}:
            self.abort(ended)
        return results

    def reset_prefix_cache(self) -> bool:
        self._scheduler.cache.forget_all()
        if self._model.images:  # A trainer may change the encoder in place.
            self._model.images.forget()
        return True

    def check(self) -> None:
        """It can die only inside `step`."""

    def stats(self) -> dict[str, int]:
        cache = self._scheduler.cache
        return {
            "cache_tokens": cache.capacity,
            "cache_tokens_used": cache.capacity - cache.available,
            **vars(self._scheduler.counts),
        }

    def close(self) -> None:
        """It owns nothing but memory."""

    def _new_scheduler(self, max_sequences: int, max_batch_tokens: int) -> Scheduler:
        slots = SlotCache(self._slots)
        states = StateCache(self._states, slots) if self._states else None
        shares = self._model.shares_prefixes
        return Scheduler(slots, max_sequences, max_batch_tokens, states, shares)

    def _draft(self, chunks: list[Chunk]) -> None:
        """In a step with few rows, add guessed tokens to the sequences that are decoding."""
        if sum(chunk.end - chunk.start for chunk in chunks) > self._max_draft_sequences:
            return
        rooms: dict[Sequence, int] = {}  # how many guesses each may take
        for sequence in (chunk.sequence for chunk in chunks):
            task = sequence.task
            alone = len(sequence.samples) == 1
            # A grammar's cursor cannot step back over a wrong guess.
            if isinstance(task, Generation) and not task.sampling.grammar:
                room = len(task.prompt) + task.sampling.max_tokens - len(sequence.tokens) - 1
                if alone and not sequence.pending and sequence.first_watched is None:
                    rooms[sequence] = room
        for sequence, guesses in zip(rooms, self._proposer.guess(list(rooms)), strict=True):
            self._scheduler.draft(sequence, guesses[: rooms[sequence]])

    def _watch(self, step: Step, queries: Queries) -> None:
        """Gather the statistics of attention that entropy decoding draws by."""
        for chunk, rows in zip(step.chunks, step.rows, strict=True):
            sequence = chunk.sequence
            if (first := sequence.first_watched) is not None and first < chunk.end:
                own = slice(rows.start + max(0, first - chunk.start), rows.stop)
                keys = queries.keys[torch.from_numpy(sequence.slots)]
                self._attention[sequence].add(queries, own, keys)

    def _score(self, chunks: list[Chunk], wanted: list[range], logits: Tensor) -> list[Result]:
        results = []
        row = 0
        for chunk, rows in zip(chunks, wanted, strict=True):
            task = chunk.sequence.task
            if rows and isinstance(task, Scoring):
                following = task.token_ids[rows.start + 1 : rows.stop + 1]
                results += sampler.score(logits[row : row + len(rows)], following, task)
                chunk.sequence.scored += len(rows)
                if not chunk.sequence.pending and isinstance(results[-1], Token):
                    results[-1].finish = "length"
            row += len(rows)
        return results

    def _draws(self, chunks: list[Chunk], wanted: list[range]) -> _Draws:
        draws = _Draws()
        row = 0
        for chunk, rows in zip(chunks, wanted, strict=True):
            sequence = chunk.sequence
            task = sequence.task
            if (watched := sequence.first_watched) is not None and watched >= chunk.start:
                self._attention[sequence] = Attention(len(sequence.tokens))
            if rows and isinstance(task, Generation):
                draws.sequences.append(sequence)
                seen = self._attention.get(sequence)
                for sample, (offset, position) in product(sequence.samples, enumerate(rows)):
                    known = sequence.tokens[: position + 1] if sequence.drafted else sequence.tokens
                    sampled = len(known) - len(task.prompt)
                    cursor = self._cursors.get(sample.id)
                    if task.sampling.routed_experts:
                        first = 0 if sampled == len(sample.token_ids) else position
                        draws.routed[len(draws.each)] = sequence.slots[first : position + 1]
                    draws.each.append(
                        Draw(sample, task.sampling, known, sampled, cursor, seen, row + offset)
                    )
            row += len(rows)
        return draws

    def _sample(self, draws: _Draws, step: Step, logits: Tensor) -> list[Result]:
        if not draws.each:
            return []
        if self._model.kernels and cpu_sampler.suits(draws.each):
            drawn = cpu_sampler.sample(self._model.kernels, logits, draws.each, step.uploaded)
        else:
            drawn = sampler.sample(logits, draws.each, step.uploaded)
        if draws.routed:
            routings = self._model.experts.routing(list(draws.routed.values()))
            for index, routing in zip(draws.routed, routings, strict=True):
                if isinstance(token := drawn[index], Token):
                    token.routed_experts = routing
        return self._advance(draws.sequences, iter(drawn))

    def _advance(self, sequences: list[Sequence], drawn: Iterator[Result]) -> list[Result]:
        """Give each sequence its new tokens, and return those that stand."""
        results: list[Result] = []
        for sequence in sequences:
            own = [next(drawn) for _ in range(len(sequence.samples) + sequence.drafted)]
            if sequence.prefill:
                for first in own[: len(sequence.samples)]:
                    if isinstance(first, Token):
                        first.prefill = sequence.prefill
                sequence.prefill = None
            if sequence.drafted:
                right = _right_guesses(sequence.tokens[-sequence.drafted :], own)
                self._scheduler.settle(sequence, right)
                results += own[:right]
                own = [own[right]]
            results += own
            token_ids = [result.token_id if isinstance(result, Token) else 0 for result in own]
            self._scheduler.advance(sequence, token_ids)
        return results


def _max_draft_sequences(model: Model, options: Options, exact: bool) -> int:
    if not model.shares_prefixes or model.state_bytes:
        return 0  # It cannot step back over a wrong guess.
    if options.max_draft_sequences is not None:
        return options.max_draft_sequences
    # Guessed rows change the rounding. In fewer bits that changes draws, so a seeded rollout would
    # depend on which earlier rollouts the engine remembers.
    return DRAFT_SEQUENCES if exact else 0


def _right_guesses(guesses: list[int], drawn: list[Result]) -> int:
    """Counts up to the first wrong guess: later draws followed a token that was never sampled."""
    for count, (guess, result) in enumerate(zip(guesses, drawn, strict=False)):
        if isinstance(result, SampleError) or result.finish or result.token_id != guess:
            return count
    return len(guesses)
