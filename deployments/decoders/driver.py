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
        self._courses: dict[int, tuple[DecoderState, Feed]] = {}  # by sample
        self._legs: dict[int, DecoderState] = {}
        self._ids = itertools.count(-1, -1)  # no sample has one, and a late token finds nothing
        self._results: list[Token | SampleError] = []

    def add(self, task: Task, plan: Plan | None) -> None:
        if plan is None or not isinstance(task, Generation):
            self._backend.add(task)
            return
        means = self._launch, self._cancel, self._ids.__next__, self._results.append
        for sample in task.samples:
            course = DecoderState(task, sample, self._tokenizer, *means)
            self._courses[sample.id] = course, plan.begin(course)

    def abort(self, ids: set[int]) -> None:
        for id in ids & self._courses.keys():
            self._cancel(set(self._courses.pop(id)[0].legs))
        self._results[:] = [result for result in self._results if result.id not in ids]
        self._backend.abort(ids)

    def step(self) -> list[Token | SampleError]:
        if not self._courses:
            return self._backend.step()
        for result in [] if self._results else self._backend.step():  # it may have no task
            if result.id >= 0:
                self._results.append(result)
            elif (course := self._legs.get(result.id)) is None:
                continue
            elif isinstance(result, SampleError):
                self._cancel(set(course.legs))
                self._results.append(SampleError(course.sample.id, result.message))
            else:
                self._courses[course.sample.id][1](result)
        results, self._results[:] = list(self._results), []
        return results

    def _launch(self, course: DecoderState, task: Task) -> None:
        course.legs.update(task.ids)
        self._legs |= dict.fromkeys(task.ids, course)
        if not isinstance(task, Generation):
            self._backend.add(task)
            return
        for start in range(0, len(task.samples), self._max_sequences):
            self._backend.add(
                replace(task, samples=task.samples[start : start + self._max_sequences])
            )

    def _cancel(self, legs: set[int]) -> None:
        for id in legs:
            self._legs.pop(id).legs.remove(id)
        if legs:
            self._backend.abort(legs)
