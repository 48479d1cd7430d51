"""Runs one sequence at a time, in order. The draws are the torch backend's, on the logits."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from deployments.backends.base import (
    EngineSpec,
    Generation,
    Prefill,
    Result,
    Sample,
    Scoring,
    Task,
    Token,
)
from deployments.backends.grammar import Grammars
from deployments.backends.pytorch import sampler
from deployments.backends.tinygrad import Options
from deployments.backends.tinygrad.model import CHUNK, Model
from rollgraph.protocol.tensors import Array
from weights.adapter import Adapter, VersionKey

Steps = Iterator[list[Result]]


class TinygradBackend:
    dtype = "float32"

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        torch.set_num_threads(1)
        self._spec, self._options = spec, options
        self._model: Model | None = Model(spec, options)
        self.device = self._model.device
        self.max_model_len = self._model.context
        self._grammars = Grammars(spec.model)
        self._queue: dict[int, Steps] = {}
        self._salt, self._cached = "", list[int]()  # the tokens whose keys the model has
        self._stats = {"prompt_tokens": 0, "cached_tokens": 0, "computed_tokens": 0}

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> set[str]:
        """It applies no module, so only an empty adapter passes the replica's check."""
        return set()

    def unload_adapter(self, version: VersionKey) -> None:
        """It has none."""

    def load_weights(self, folder: Path | None) -> None:
        if folder:
            raise ValueError("the tinygrad backend takes no full weights")
        self._model = self._model or Model(self._spec, self._options, self.max_model_len)

    def sleep(self) -> None:
        self._model, self._cached = None, []

    def add(self, task: Task) -> None:
        if isinstance(task, Scoring):
            self._queue[task.id] = self._score(task)
        else:
            self._queue |= {sample.id: self._generate(task, sample) for sample in task.samples}

    def abort(self, ids: set[int]) -> None:
        self._queue = {id: steps for id, steps in self._queue.items() if id not in ids}

    def step(self) -> list[Result]:
        results = next(next(iter(self._queue.values()))) if self._queue else []
        self.abort({r.id for r in results if r.finish})
        return results

    def reset_prefix_cache(self) -> bool:
        if not self._queue:
            self._cached = []
        return not self._queue

    def check(self) -> None:
        """It can die only inside `step`."""

    def stats(self) -> dict[str, int]:
        return dict(self._stats)

    def close(self) -> None:
        """It owns nothing but memory."""

    def _generate(self, task: Generation, sample: Sample) -> Steps:
        tokens, grammar = task.prompt + sample.token_ids, task.sampling.grammar
        cursor = self._grammars.cursor(grammar) if grammar else None
        self._reuse(task.salt, tokens, len(tokens) - 1)
        prefill: Prefill | None = Prefill(len(self._cached), time.monotonic())
        while True:
            hidden = self._compute(tokens)
            if len(self._cached) < len(tokens):
                yield []
                continue
            sampled = len(tokens) - len(task.prompt)
            draw = sampler.Draw(sample, task.sampling, tokens, sampled, cursor)
            [result] = sampler.sample(self._logits(hidden[-1:]), [draw])
            if isinstance(result, Token):
                result.prefill, prefill = prefill, None
            yield [result]
            assert isinstance(result, Token)  # an error has ended the sample
            tokens.append(result.token_id)

    def _score(self, task: Scoring) -> Steps:
        *tokens, _ = task.token_ids
        self._reuse(task.salt, tokens, task.start - 1)
        while True:
            first, hidden = max(len(self._cached), task.start - 1), self._compute(tokens)
            following = task.token_ids[first + 1 : len(self._cached) + 1]
            results = []
            if following:
                results = sampler.score(self._logits(hidden[-len(following) :]), following, task)
            if len(self._cached) == len(tokens) and isinstance(results[-1], Token):
                results[-1].finish = "length"
            yield results

    def _reuse(self, salt: str, tokens: list[int], most: int) -> None:
        pairs = zip(self._cached if salt == self._salt else (), tokens[:most], strict=False)
        same = [a == b for a, b in pairs]
        self._salt, self._cached = salt, tokens[: [*same, False].index(False)]
        self._stats["prompt_tokens"] += len(tokens)
        self._stats["cached_tokens"] += len(self._cached)

    def _compute(self, tokens: list[int]) -> Array:
        """The next few that the cache lacks."""
        assert self._model
        start = len(self._cached)
        hidden = self._model.run(tokens[start : start + CHUNK], start)
        self._cached += tokens[start : start + len(hidden)]
        self._stats["computed_tokens"] += len(hidden)
        return hidden

    def _logits(self, hidden: Array) -> torch.Tensor:
        assert self._model
        return torch.stack([torch.tensor(self._model.logits(row)) for row in hidden])
