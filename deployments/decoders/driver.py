"""Runs decoders on any backend, from the first decoded sample that a replica gets."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import replace

from tokenizers import Tokenizer

from deployments.backends.base import Generation, Result, SampleError, Stepper, Task
from deployments.decoders.state import DecoderState, Feed


class DrivenDecoder(ABC):
    """A `Decoder` that chooses a sample's tokens by starting and stopping ordinary samples."""

    @abstractmethod
    def begin(self, state: DecoderState) -> Feed:
        """Start, or go on from the sample's tokens: they are all the state that there is."""

    def start(
        self, task: Task, engine: Stepper, tokenizer: Tokenizer, max_sequences: int
    ) -> Stepper:
        assert isinstance(task, Generation)
        driver = engine if isinstance(engine, Driver) else Driver(engine, max_sequences)
        driver.decode(task, self, tokenizer)
        return driver


class Driver:
    """Owns the decoded samples of one engine, and their branches. Other tasks pass through."""

    def __init__(self, engine: Stepper, max_sequences: int) -> None:
        self._engine = engine
        self._max_sequences = max_sequences
        self._states: dict[int, DecoderState] = {}  # by sample id
        self._feeds: dict[int, Feed] = {}  # by sample id
        self._owners: dict[int, DecoderState] = {}  # by branch id
        self._results: list[Result] = []
        # Branches have negative ids, so a late token of one is never taken for a sample's.
        self._branch_ids = itertools.count(-1, -1)

    def decode(self, task: Generation, decoder: DrivenDecoder, tokenizer: Tokenizer) -> None:
        for sample in task.samples:
            state = DecoderState(
                task,
                sample,
                tokenizer,
                launch=self._launch,
                cancel=self._cancel,
                new_id=self._branch_ids.__next__,
                deliver=self._results.append,
            )
            self._states[sample.id] = state
            self._feeds[sample.id] = decoder.begin(state)

    def add(self, task: Task) -> None:
        self._engine.add(task)

    def abort(self, ids: set[int]) -> None:
        for id in ids & self._states.keys():
            del self._feeds[id]
            self._cancel(set(self._states.pop(id).branches))
        self._results[:] = [result for result in self._results if result.id not in ids]
        self._engine.abort(ids)

    def step(self) -> list[Result]:
        if not self._states:
            return self._engine.step()
        if not self._results:  # if there are some, the engine may have no task to step
            for result in self._engine.step():
                self._route(result)
        results = list(self._results)
        self._results.clear()
        return results

    def _route(self, result: Result) -> None:
        if result.id >= 0:
            self._results.append(result)
        elif state := self._owners.get(result.id):
            if isinstance(result, SampleError):
                self._cancel(set(state.branches))
                self._results.append(SampleError(state.sample.id, result.message))
            else:
                self._feeds[state.sample.id](result)

    def _launch(self, state: DecoderState, task: Task) -> None:
        state.branches.update(task.ids)
        self._owners |= dict.fromkeys(task.ids, state)
        if not isinstance(task, Generation):
            self._engine.add(task)
            return
        for start in range(0, len(task.samples), self._max_sequences):
            samples = task.samples[start : start + self._max_sequences]
            self._engine.add(replace(task, samples=samples))

    def _cancel(self, branches: set[int]) -> None:
        for id in branches:
            self._owners.pop(id).branches.remove(id)
        if branches:
            self._engine.abort(branches)
