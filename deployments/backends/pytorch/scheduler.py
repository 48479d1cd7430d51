"""Decides which tokens each step computes, within the cache's budget. It has no tensors."""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from deployments.backends.base import Generation, Prefill, Sample, Scoring, Task
from deployments.backends.pytorch.cache import BLOCK, NO_SLOTS, SlotCache, Slots, contents, owner
from deployments.backends.pytorch.states import ZERO, StateCache

# A snapshot is taken this far before a prompt's end. The next turn may spell that end differently:
# some templates drop the tokens that opened the model's reasoning.
PROMPT_TAIL = 8


@dataclass(eq=False)
class Sequence:
    """Tokens to be computed. A group's samples are one sequence until their tokens differ."""

    task: Task
    samples: list[Sample]
    tokens: list[int]
    slots: Slots = field(default_factory=lambda: NO_SLOTS)  # one for each computed token
    drafted: int = 0  # how many of its last tokens are guesses, during a step
    scored: int = 0  # how many logprobs a scoring has been given
    state: int = ZERO  # its row of the recurrent states, after its computed tokens
    stops: list[int] = field(default_factory=list)  # where its prefill halts for a snapshot
    prefill: Prefill | None = None  # from its admission, until its next token carries it

    @property
    def pending(self) -> int:
        """How many tokens are left to compute. A scoring never needs its last one."""
        return len(self.tokens) - len(self.slots) - isinstance(self.task, Scoring)

    @property
    def first_needed(self) -> int:
        """The first position whose logits are wanted. The cache can't stand in for it."""
        if isinstance(self.task, Scoring):
            return self.task.start - 1 + self.scored
        return len(self.tokens) - 1 - self.drafted

    @property
    def first_watched(self) -> int | None:
        """The first position whose attention the next draw needs, under entropy decoding."""
        if not isinstance(self.task, Generation) or self.task.sampling.clarifier is None:
            return None
        return 0 if len(self.tokens) == len(self.task.prompt) else len(self.tokens) - 1


@dataclass(frozen=True)
class Chunk:
    """A sequence's part of one step: its tokens from `start` to the end of its slots."""

    sequence: Sequence
    start: int
    state_in: int = ZERO  # the rows that recurrent layers read and write
    state_out: int = ZERO

    @property
    def end(self) -> int:
        return len(self.sequence.slots)


@dataclass
class Counts:
    """Totals since the engine started, for its stats."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Owns the waiting and the running sequences, and lends them the cache's slots."""

    def __init__(
        self,
        cache: SlotCache,
        max_sequences: int,
        max_batch_tokens: int,
        states: StateCache | None = None,
        shares_prefixes: bool = True,
    ) -> None:
        self.cache = cache
        self._states = states
        self._shares_prefixes = shares_prefixes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.counts = Counts()
        self._max_sequences = min(max_sequences, states.capacity) if states else max_sequences
        self._max_batch_tokens = max_batch_tokens

    def add(self, task: Task) -> None:
        if isinstance(task, Scoring):
            self.waiting.append(Sequence(task, [Sample(task.id, 0)], task.token_ids))
            return
        fresh = [sample for sample in task.samples if not sample.token_ids]
        size = self._max_sequences if self._shares_prefixes else 1
        for start in range(0, len(fresh), size):
            self.waiting.append(Sequence(task, fresh[start : start + size], list(task.prompt)))
        for sample in task.samples:
            if sample.token_ids:
                self.waiting.append(Sequence(task, [sample], task.prompt + sample.token_ids))

    def remove(self, ids: set[int]) -> list[Sequence]:
        """Drop the samples `ids`. Returns the running sequences that have no sample left."""
        for sequence in (*self.running, *self.waiting):
            sequence.samples = [sample for sample in sequence.samples if sample.id not in ids]
            if not sequence.samples:
                self._vacate(sequence)
        ended = [sequence for sequence in self.running if not sequence.samples]
        self.running = [sequence for sequence in self.running if sequence.samples]
        self.waiting = deque(sequence for sequence in self.waiting if sequence.samples)
        return ended

    def schedule(self) -> list[Chunk]:
        """Schedule one token for each decoding sequence, and prefill up to `max_batch_tokens`."""
        for sequence in self.running:
            if sequence.stops[:1] == [len(sequence.slots)]:
                del sequence.stops[0]
                self._snapshot(sequence)
        # Make room before anything is scheduled: a chunk may lean on another of the same step.
        while sum(sequence.pending for sequence in self.running) > self.cache.available:
            self._preempt()
        decoding = [sequence for sequence in self.running if sequence.pending == 1]
        prefilling = deque(sequence for sequence in self.running if sequence.pending > 1)
        slots = self.cache.take(len(decoding))
        chunks = [self._extend(s, slots[i : i + 1]) for i, s in enumerate(decoding)]
        budget = self._max_batch_tokens
        while budget and (first := prefilling.popleft() if prefilling else self._admit()):
            count = min(budget, first.pending, *(stop - len(first.slots) for stop in first.stops))
            chunks.append(self._extend(first, self.cache.take(count)))
            # Others may share these slots at once: a layer writes a step's keys before it reads.
            self._remember(first)
            budget -= count
        return chunks

    def draft(self, sequence: Sequence, guesses: list[int]) -> None:
        """Add guessed tokens to a scheduled sequence, for this step."""
        if guesses := guesses[: self.cache.available]:
            sequence.tokens += guesses
            sequence.drafted = len(guesses)
            self._extend(sequence, self.cache.take(len(guesses)))

    def settle(self, sequence: Sequence, right: int) -> None:
        """Keep a sequence's first `right` guesses, and drop the others."""
        end = len(sequence.tokens) - sequence.drafted + right
        self.cache.release(sequence.slots[end:])
        del sequence.tokens[end:]
        self.counts.drafted_tokens += sequence.drafted
        self.counts.accepted_tokens += right
        sequence.slots = sequence.slots[:end]
        sequence.drafted = 0

    def advance(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Append each sample's new token, forking if there are several."""
        if len(sequence.samples) == 1:
            sequence.tokens.append(token_ids[0])
            return
        children = []
        for sample, token in zip(sequence.samples, token_ids, strict=True):
            children.append(Sequence(sequence.task, [sample], [*sequence.tokens, token]))
            self._share(children[-1], sequence.slots, sequence.state)
        self._release(sequence)
        place = self.running.index(sequence)
        self.running[place : place + 1] = children

    def _admit(self) -> Sequence | None:
        """Start the first waiting sequence on its cached prefix, if there is room for it."""
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        samples = sum(len(other.samples) for other in self.running) + len(sequence.samples)
        if self.running and samples > self._max_sequences:
            return None
        end = sequence.first_needed if sequence.first_watched is None else sequence.first_watched
        known, state = self.cache.lookup(sequence.task, sequence.tokens[:end]), ZERO
        if self._states:
            common = len(known)
            known, state = self._states.lookup(sequence.task, sequence.tokens[:end])
            if self._snapshot_is_coming(sequence, len(known), end):
                return None
            sequence.stops = _stops(sequence.task, len(known), common)
        needed = sequence.pending - len(known) + self.cache.unused(known)
        # Leave the others room to go on for a while, or this one would be preempted at once.
        reserve = sum(other.pending for other in self.running) + 8 * samples
        if self.running and needed + reserve > self.cache.available:
            return None
        self._share(sequence, known, state)
        self.counts.prompt_tokens += len(sequence.tokens)
        self.counts.cached_tokens += len(known)
        sequence.prefill = Prefill(len(known), time.monotonic())
        self.running.append(self.waiting.popleft())
        return sequence

    def _snapshot_is_coming(self, sequence: Sequence, known: int, end: int) -> bool:
        """Whether a running sequence is on its way to a longer prefix of this one."""
        return any(
            known < stop <= end
            and owner(other.task) == owner(sequence.task)
            and contents(other.task, other.tokens[:stop])
            == contents(sequence.task, sequence.tokens[:stop])
            for other in self.running
            for stop in other.stops
        )

    def _extend(self, sequence: Sequence, slots: Slots) -> Chunk:
        before = sequence.state
        if self._states:
            sequence.state = self._states.successor(before)
        chunk = Chunk(sequence, len(sequence.slots), before, sequence.state)
        sequence.slots = np.concatenate((sequence.slots, slots))
        self.counts.computed_tokens += len(slots)
        return chunk

    def _preempt(self) -> None:
        """The youngest sequence gives its slots up, and is computed again when there is room."""
        sequence = self.running.pop()
        self._vacate(sequence)
        self.waiting.appendleft(sequence)
        self.counts.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        self._remember(sequence)
        if isinstance(sequence.task, Generation):  # for the next turn, or a continuation
            self._snapshot(sequence)
        self._release(sequence)

    def _remember(self, sequence: Sequence) -> None:
        if self._shares_prefixes:
            self.cache.remember(sequence.task, sequence.tokens, sequence.slots)

    def _snapshot(self, sequence: Sequence) -> None:
        """Only between steps, when the sequence's state has been computed."""
        if self._states and len(sequence.slots) >= BLOCK:
            self._states.remember(sequence.task, sequence.tokens, sequence.slots, sequence.state)

    def _share(self, sequence: Sequence, slots: Slots, state: int) -> None:
        self.cache.share(slots)
        if self._states:
            self._states.share(state)
        sequence.slots, sequence.state = slots, state

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.slots)
        if self._states:
            self._states.release(sequence.state)
        sequence.slots, sequence.state = NO_SLOTS, ZERO


def _stops(task: Task, known: int, common: int) -> list[int]:
    """Where a snapshot is worth a step: near the prompt's end, and where others have forked off."""
    end = (len(task.prompt) if isinstance(task, Generation) else task.start) - PROMPT_TAIL
    fork = [common] if known + 2 * BLOCK <= common <= end - BLOCK else []
    return [*fork, end] if end >= known + BLOCK else []
