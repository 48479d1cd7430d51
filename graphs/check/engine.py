"""Starts a backend as a replica does, and runs tasks on it."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from deployments.backends import BACKENDS, proof
from deployments.backends.base import (
    EngineSpec,
    Generation,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
)
from rollgraph.export import adapters
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import unpack
from weights.adapter import Adapter, VersionKey, from_buffer, to_buffer
from weights.validate.lora import LoraChecker


@dataclass
class Rollout:
    """A sample or a scoring, which `Engine.step` fills."""

    prompt: list[int]
    sampling: SamplingParams
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Engine:
    """Owns a backend, and its unfinished rollouts."""

    def __init__(self, name: str, spec: EngineSpec, options: dict[str, Any]) -> None:
        declared = BACKENDS[name](**options)
        self.spec = spec
        self.capabilities = declared.capabilities(spec.logprobs_mode, spec.gpus)
        self.backend = proof.start(declared.engine(), spec, name, exact=True)
        self.unfinished: dict[int, Rollout] = {}
        self._numbers = itertools.count(1)

    def publish(self, peft_model: Any) -> VersionKey:
        """The adapter takes the way that a trainer's does."""
        config, buffer = adapters.export(peft_model)
        _, stored = LoraChecker(self.spec.model).check(config, unpack(buffer)[0])
        return self.load(from_buffer(to_buffer(stored)))

    def load(self, adapter: Adapter) -> VersionKey:
        version = VersionKey(DEFAULT_POLICY, next(self._numbers))
        proof.require_applied(adapter, self.backend.load_adapter(version, adapter))
        return version

    def sample(
        self,
        prompt: list[int],
        version: VersionKey = proof.BASE,
        n: int = 1,
        seed: int = 0,
        **options: Any,
    ) -> list[Rollout]:
        sampling = SamplingParams(**{"seeded": True, **options})
        samples = [Sample(next(self._numbers), seed + place) for place in range(n)]
        self.backend.add(Generation(version, prompt, sampling, samples))
        return [self.unfinished.setdefault(one.id, Rollout(prompt, sampling)) for one in samples]

    def score(self, token_ids: list[int], start: int, version: VersionKey) -> Rollout:
        task = Scoring(version, token_ids, next(self._numbers), start)
        self.backend.add(task)
        rollout = Rollout(token_ids[:start], SamplingParams(max_tokens=len(token_ids) - start))
        return self.unfinished.setdefault(task.id, rollout)

    def step(self) -> None:
        for result in self.backend.step():
            if result.id not in self.unfinished:  # It was aborted.
                continue
            if isinstance(result, SampleError):
                raise RuntimeError(result.message)
            rollout = self.unfinished[result.id]
            rollout.token_ids.append(result.token_id)
            rollout.logprobs.append(result.logprob)
            if result.finish:
                del self.unfinished[result.id]

    def finish(self) -> None:
        while self.unfinished:
            self.step()

    def abort(self) -> None:
        self.backend.abort(set(self.unfinished))
        self.unfinished.clear()
