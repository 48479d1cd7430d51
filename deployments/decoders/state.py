"""What a decoder works with: one sample, and continuations of its prompt that it may start."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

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
    """Owns the branches of one decoded sample, which are ordinary samples on the engine."""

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
        """Replace the branches with one for each seed and output so far. Returns their ids."""
        self.cancel(set(self.branches))
        samples = [Sample(self.new_id(), seed, list(tokens)) for seed, tokens in starts]
        task = replace(self.task, samples=samples, sampling=sampling, steering=steering)
        if steering:
            salt = hashlib.sha256(repr((task.salt, steering)).encode()).hexdigest()
            task = replace(task, salt=salt)
        self.launch(self, task)
        return task.ids

    def score(self, output: list[int], count: int) -> None:
        """Replace the branches with one that scores the last `count` tokens, with no steering."""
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
        token.id = self.sample.id
        token.forced = bool(token.forced)
        self.deliver(token)


Feed = Callable[[Token], None]
"""Takes each token that the engine gives a sample's branches."""
