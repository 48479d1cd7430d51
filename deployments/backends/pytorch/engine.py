"""The engine. One step is: schedule, draft, run the model, sample."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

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
from deployments.backends.pytorch.cache import SlotCache
from deployments.backends.pytorch.entropy import Attention
from deployments.backends.pytorch.model import Model
from deployments.backends.pytorch.ngram import NgramProposer
from deployments.backends.pytorch.sampler import Draw
from deployments.backends.pytorch.scheduler import Chunk, Scheduler, Sequence
from deployments.backends.pytorch.step import Queries, Step
from weights.adapter import Adapter, VersionKey


class TorchBackend:
    """Owns the model, the KV cache's tensor and the scheduler of its slots."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        torch.set_num_threads(options.threads or spec.cpus)
        where = device.pick_device(options.device, spec.gpus)
        dtype = device.pick_dtype(spec.dtype, where)
        self.dtype = str(dtype).removeprefix("torch.")
        self._model = model = Model(spec.model, options, where, dtype, bool(spec.sharing))
        self._sharing = spec.sharing
        slot = (2, model.kv_heads, model.head_width)
        slot_bytes = model.layers * 2 * model.kv_heads * model.head_width * dtype.itemsize
        slots = device.cache_slots(options, slot_bytes, spec.model.max_model_len, where)
        self._new_cache = partial(device.reserve, (model.layers, slots, *slot), dtype, where)
        self._kv = self._new_cache()
        self._scheduler = Scheduler(SlotCache(slots), spec.max_sequences, options.max_batch_tokens)
        self._grammars = Grammars(spec.model)
        self._cursors: dict[int, Cursor] = {}  # by sample
        self._attention: WeakKeyDictionary[Sequence, Attention] = WeakKeyDictionary()
        self._proposer = NgramProposer()
        self._max_draft_sequences = options.max_draft_sequences
        device.keep_freed_memory()

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> None:
        self._model.load_adapter(version, adapter)

    def unload_adapter(self, version: VersionKey) -> None:
        del self._model.adapters[version]
        self._scheduler.cache.forget_version(version)

    def load_weights(self, folder: Path | None) -> None:
        self.sleep()  # first, so that there are never two copies
        self._model.load(folder)
        self.wake()

    def describe_weights(self) -> dict[str, Any]:
        assert self._model.shared
        device.return_freed_memory()  # the weights have moved out of where they were loaded
        return self._model.shared.describe()

    def wake(self) -> None:
        self._kv = self._new_cache()

    def sleep(self) -> None:
        self.reset_prefix_cache()
        self._model.release()
        self._kv = self._kv.new_empty(0)
        device.return_freed_memory()

    def add(self, task: Task) -> None:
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
        chunks = sorted(self._scheduler.schedule(), key=lambda chunk: chunk.sequence.task.version)
        if not chunks:
            return []
        self._draft(chunks)
        # The positions of each chunk whose logits are wanted.
        wanted = [range(max(c.start, c.sequence.first_needed), c.end) for c in chunks]
        step = Step(chunks, wanted, self._kv.device)
        logits, queries = self._model.forward(step, self._kv)
        self._watch(step, queries)
        results = self._score(chunks, wanted, logits) + self._sample(chunks, wanted, logits)
        if ended := {result.id for result in results if result.finish}:
            self.abort(ended)
        return results

    def reset_prefix_cache(self) -> bool:
        self._scheduler.cache.forget_all()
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
                if first >= chunk.start:
                    self._attention[sequence] = Attention(len(sequence.tokens))
                own = slice(rows.start + max(0, first - chunk.start), rows.stop)
                keys = self._kv[-1, torch.from_numpy(sequence.slots), 0]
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

    def _sample(self, chunks: list[Chunk], wanted: list[range], logits: Tensor) -> list[Result]:
        sequences: list[Sequence] = []
        draws = []
        sources = []  # each draw's row of the logits: a group's first draws share one
        row = 0
        for chunk, rows in zip(chunks, wanted, strict=True):
            sequence = chunk.sequence
            task = sequence.task
            if rows and isinstance(task, Generation):
                sequences.append(sequence)
                seen = self._attention.get(sequence)
                for sample, (offset, position) in product(sequence.samples, enumerate(rows)):
                    known = sequence.tokens[: position + 1] if sequence.drafted else sequence.tokens
                    sampled = len(known) - len(task.prompt)
                    cursor = self._cursors.get(sample.id)
                    draws.append(Draw(sample, task.sampling, known, sampled, cursor, seen))
                    sources.append(row + offset)
            row += len(rows)
        if not draws:
            return []
        if sources != list(range(row)):
            logits = logits[sources]
        return self._advance(sequences, iter(sampler.sample(logits, draws)))

    def _advance(self, sequences: list[Sequence], drawn: Iterator[Result]) -> list[Result]:
        """Give each sequence its new tokens, and return those that stand."""
        results: list[Result] = []
        for sequence in sequences:
            own = [next(drawn) for _ in range(len(sequence.samples) + sequence.drafted)]
            if sequence.drafted:
                right = _right_guesses(sequence.tokens[-sequence.drafted :], own)
                self._scheduler.settle(sequence, right)
                results += own[:right]
                own = [own[right]]
            results += own
            token_ids = [result.token_id if isinstance(result, Token) else 0 for result in own]
            self._scheduler.advance(sequence, token_ids)
        return results


def _right_guesses(guesses: list[int], drawn: list[Result]) -> int:
    """Counts up to the first wrong guess: later draws followed a token that was never sampled."""
    for count, (guess, result) in enumerate(zip(guesses, drawn, strict=False)):
        if isinstance(result, SampleError) or result.finish or result.token_id != guess:
            return count
    return len(guesses)
