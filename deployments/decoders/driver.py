"""Runs decoders on any backend. Other tasks pass straight through."""

import itertools
from dataclasses import replace

from tokenizers import Tokenizer

from deployments.backends.base import Backend, Generation, SampleError, Task, Token
from deployments.decoders.base import DecoderState, Feed, Plan


class Driver:
    """`add`, `abort` and `step` are as a backend's."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer, max_sequences: int) -> None:
        self._backend, self._tokenizer, self._max_sequences = backend, tokenizer, max_sequences
        self._states: dict[int, tuple[DecoderState, Feed]] = {}  # by sample
        self._branches: dict[int, DecoderState] = {}
        self._ids = itertools.count(-1, -1)  # no sample has one, and a late token finds nothing
        self._results: list[Token | SampleError] = []

    def add(self, task: Task, plan: Plan | None) -> None:
        if plan is None or not isinstance(task, Generation):
            self._backend.add(task)
            return
        means = self._launch, self._cancel, self._ids.__next__, self._results.append
        for sample in task.samples:
            state = DecoderState(task, sample, self._tokenizer, *means)
            self._states[sample.id] = state, plan.begin(state)

    def abort(self, ids: set[int]) -> None:
        for id in ids & self._states.keys():
            self._cancel(set(self._states.pop(id)[0].branches))
        self._results[:] = [result for result in self._results if result.id not in ids]
        self._backend.abort(ids)

    def step(self) -> list[Token | SampleError]:
        if not self._states:
            return self._backend.step()
        for result in [] if self._results else self._backend.step():  # it may have no task
            if result.id >= 0:
                self._results.append(result)
            elif (state := self._branches.get(result.id)) is None:
                continue
            elif isinstance(result, SampleError):
                self._cancel(set(state.branches))
                self._results.append(SampleError(state.sample.id, result.message))
            else:
                self._states[state.sample.id][1](result)
        results, self._results[:] = list(self._results), []
        return results

    def _launch(self, state: DecoderState, task: Task) -> None:
        state.branches.update(task.ids)
        self._branches |= dict.fromkeys(task.ids, state)
        if not isinstance(task, Generation):
            self._backend.add(task)
            return
        for start in range(0, len(task.samples), self._max_sequences):
            self._backend.add(
                replace(task, samples=task.samples[start : start + self._max_sequences])
            )

    def _cancel(self, branches: set[int]) -> None:
        for id in branches:
            self._branches.pop(id).branches.remove(id)
        if branches:
            self._backend.abort(branches)
