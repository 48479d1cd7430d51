"""What a decoder works with: one sample, and continuations of its prompt that it may start."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from tokenizers import Tokenizer

from deployments.backends.base import (
    Generation,
    Sample,
    SamplingParams,
    Scoring,
    Steering,
    Task,
    Token,
)


@dataclass(eq=False)
class DecoderState:
    """One decoded sample. Its *legs* are ordinary samples on the engine."""

    task: Generation
    sample: Sample
    tokenizer: Tokenizer
    launch: Callable[["DecoderState", Task], None]
    cancel: Callable[[set[int]], None]
    new_id: Callable[[], int]
    deliver: Callable[[Token], None]
    branches: set[int] = field(default_factory=set)

    def go_on(
        self,
        starts: list[tuple[int, list[int]]],
        sampling: SamplingParams,
        steering: Steering | None = None,
    ) -> list[int]:
        """Replace the legs with one for each stream and output so far. Returns their ids."""
        self.cancel(set(self.branches))
        samples = [Sample(self.new_id(), stream, list(tokens)) for stream, tokens in starts]
        task = replace(self.task, samples=samples, sampling=sampling, steering=steering)
        if steering:
            task = replace(
                task, salt=hashlib.sha256(repr((task.salt, steering)).encode()).hexdigest()
            )
        self.launch(self, task)
        return task.ids

    def score(self, output: list[int], count: int) -> None:
        """Replace the legs with one that scores the last `count` tokens, with no steering."""
        self.cancel(set(self.branches))
        task = self.task
        token_ids = task.prompt + output
        scoring = Scoring(
            task.version,
            token_ids,
            self.new_id(),
            start=len(token_ids) - count,
            temperature=task.sampling.temperature,
            salt=task.salt,
            image_inputs=task.image_inputs,
        )
        self.launch(self, scoring)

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
        token.id, token.forced = self.sample.id, bool(token.forced)
        self.deliver(token)


Feed = Callable[[Token], None]
"""Takes each token of a course's legs."""


class Plan(Protocol):
    def begin(self, state: DecoderState) -> Feed:
        """Start, or go on from the sample's tokens: they are all the state that there is."""
