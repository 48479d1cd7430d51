"""Runs decoders on any backend, from the first decoded sample that a replica gets."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from tokenizers import Tokenizer

from deployments.backends.base import (
    Generation,
    Result,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
    Steering,
    Stepper,
    Task,
    Token,
)

Feed = Callable[[Token], None]
"""Takes each token that the engine gives a sample's branches."""


class DrivenDecoder(ABC):
    """A `Decoder` that chooses a sample's tokens by starting and stopping ordinary samples."""

    @abstractmethod
    def begin(self, state: "DecoderState") -> Feed:
        """Start, or go on from the sample's tokens: they are all the state that there is."""

    def start(
        self, task: Task, engine: Stepper, tokenizer: Tokenizer, max_sequences: int
    ) -> Stepper:
        assert isinstance(task, Generation)
        driver = engine if isinstance(engine, Driver) else Driver(engine, max_sequences)
        for sample in task.samples:
            state = driver.states[sample.id] = DecoderState(driver, task, sample, tokenizer)
            driver.feeds[sample.id] = self.begin(state)
        return driver


class Driver:
    """Owns the decoded samples of one engine, and their branches. Other tasks pass through."""

    def __init__(self, engine: Stepper, max_sequences: int) -> None:
        self.engine = engine
        self.max_sequences = max_sequences
        self.states: dict[int, DecoderState] = {}  # by sample id
        self.feeds: dict[int, Feed] = {}  # by sample id
        self.owners: dict[int, DecoderState] = {}  # by branch id
        self.results: list[Result] = []
        # Branches have negative ids, so a late token of one is never taken for a sample's.
        self.branch_ids = itertools.count(-1, -1)

    def add(self, task: Task) -> None:
        self.engine.add(task)

    def abort(self, ids: set[int]) -> None:
        for id in ids & self.states.keys():
            del self.feeds[id]
            self.states.pop(id).cancel_all()
        self.results = [result for result in self.results if result.id not in ids]
        self.engine.abort(ids)

    def step(self) -> list[Result]:
        if not self.states:
            return self.engine.step()
        if not self.results:  # if there are some, the engine may have no task to step
            for result in self.engine.step():
                self._route(result)
        results, self.results = self.results, []
        return results

    def _route(self, result: Result) -> None:
        if result.id >= 0:
            self.results.append(result)
        elif state := self.owners.get(result.id):
            if isinstance(result, SampleError):
                state.cancel_all()
                self.results.append(SampleError(state.sample.id, result.message))
            else:
                self.feeds[state.sample.id](result)


class DecoderState:
    """Owns the branches of one decoded sample, which are ordinary samples on the engine."""

    def __init__(
        self, driver: Driver, task: Generation, sample: Sample, tokenizer: Tokenizer
    ) -> None:
        self._driver = driver
        self.task = task
        self.sample = sample
        self.tokenizer = tokenizer
        self.branches: set[int] = set()

    def go_on(
        self,
        starts: list[tuple[int, list[int]]],
        sampling: SamplingParams,
        steering: Steering | None = None,
    ) -> list[int]:
        """Replace the branches with one for each seed and output so far. Returns their ids."""
        self.cancel_all()
        samples = [
            Sample(next(self._driver.branch_ids), seed, list(tokens)) for seed, tokens in starts
        ]
        task = replace(self.task, samples=samples, sampling=sampling, steering=steering)
        if steering:
            salt = hashlib.sha256(repr((task.salt, steering)).encode()).hexdigest()
            task = replace(task, salt=salt)
        most = self._driver.max_sequences
        for start in range(0, len(samples), most):
            self._launch(replace(task, samples=samples[start : start + most]))
        return task.ids

    def score(self, output: list[int], count: int) -> None:
        """Replace the branches with one that scores the last `count` tokens, with no steering."""
        self.cancel_all()
        task = self.task
        token_ids = task.prompt + output
        scoring = Scoring(
            task.version,
            token_ids,
            next(self._driver.branch_ids),
            start=len(token_ids) - count,
            temperature=task.sampling.temperature,
            salt=task.salt,
            image_inputs=task.image_inputs,
        )
        self._launch(scoring)

    def forced(self, token_id: int, count: int) -> Token:
        """The output's `count`th token, which the decoder chose: its probability was 1."""
        sampling = self.task.sampling
        token = Token(0, token_id, 0.0, finish=sampling.finish(token_id, count), forced=True)
        token.temperature = 0.0
        if sampling.top_logprobs:
            token.top_token_ids, token.top_logprobs, token.rank = [token_id], [0.0], 1
        token.mask = [token_id] if sampling.mask else None
        return token

    def emit(self, token: Token) -> None:
        token.id = self.sample.id
        token.forced = bool(token.forced)
        self._driver.results.append(token)

    def cancel(self, branches: set[int]) -> None:
        for id in branches:
            del self._driver.owners[id]
        self.branches -= branches
        if branches:
            self._driver.engine.abort(branches)

    def cancel_all(self) -> None:
        self.cancel(set(self.branches))

    def _launch(self, task: Task) -> None:
        self.branches.update(task.ids)
        self._driver.owners |= dict.fromkeys(task.ids, self)
        self._driver.engine.add(task)
