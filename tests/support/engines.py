"""Drives a backend directly, with no Ray."""

import itertools
import os
from collections import defaultdict
from importlib.util import find_spec

import pytest

from deployments.backends import BACKENDS
from deployments.backends.base import EngineSpec, Fault, Generation, Sample, Sampling, Scoring
from rollgraph import Group, Rollout, _adapters, _tensors
from tests.support.models import TOLERANCE, assert_true_to, gap, ids, logprobs
from weights.adapter import VersionKey, from_buffer, to_buffer
from weights.base_model import describe
from weights.lora import LoraChecker

ALL = ("torch", "vllm", "mlx")


def need(*modules):
    """Skip where an engine cannot be installed, but never in CI."""
    if missing := [module for module in modules if not find_spec(module)]:
        assert not os.environ.get("CI"), f"{missing} must be installed"
        pytest.skip(f"{missing} not installed", allow_module_level=True)


class Engine:
    def __init__(
        self,
        source,
        backend="torch",
        max_sequences=64,
        context=None,
        dtype="float32",
        shards=None,
        sharing=None,
        **options,
    ):
        self.info = describe(source, source, None, context)
        spec = EngineSpec(
            self.info, dtype, max_sequences=max_sequences, cpus=2, shards=shards, sharing=sharing
        )
        self.backend = BACKENDS[backend](**options).engine()(spec)
        self._ids, self._numbers = itertools.count(), itertools.count(1)
        self._rollouts = defaultdict(Rollout)

    def load(self, peft_model):
        config, buffer = _adapters.export(peft_model)
        _, adapter = LoraChecker(self.info).check(config, _tensors.unpack(buffer)[0])
        number = next(self._numbers)
        self.backend.load_adapter(VersionKey("default", number), from_buffer(to_buffer(adapter)))
        return number

    def add(
        self, prompt, n=1, version=0, stream=0, so_far=(), pictures=(), steering=None, **sampling
    ):
        """Returns a group, which `run` fills."""
        samples = [Sample(next(self._ids), stream + i, list(so_far)) for i in range(n)]
        sampling = Sampling(**{"max_tokens": 8, **sampling})
        salt = str(hash(tuple(picture.data for picture in pictures))) if pictures else ""
        key = VersionKey("default", version)
        self.backend.add(Generation(key, prompt, sampling, samples, salt, pictures, steering))
        rollouts = [self._rollouts[sample.id] for sample in samples]
        return Group(
            index=0,
            prompt_token_ids=prompt,
            rollouts=rollouts,
            policy="default",
            options={},
            logprobs_mode=sampling.logprobs_mode,
        )

    def score(self, token_ids, version=0, **options):
        task = Scoring(VersionKey("default", version), token_ids, next(self._ids), **options)
        self.backend.add(task)
        return self._rollouts[task.id]

    def step(self):
        for result in self.backend.step():
            rollout = self._rollouts[result.id]
            if isinstance(result, Fault):
                rollout.finish_reason, rollout.error = "error", result.message
            else:
                rollout.token_ids.append(result.token_id)
                rollout.logprobs.append(result.logprob)
                rollout.finish_reason = result.finish

    def run(self):
        while not all(rollout.finish_reason for rollout in self._rollouts.values()):
            self.step()
        self._rollouts.clear()
        return self.backend.stats()

    def assert_matches(self, model, adapter):
        """Base and adapter rollouts and a scoring, all at once, match the reference."""
        version, sequence = self.load(adapter), ids(40, 2)
        base = self.add(ids(37), n=3, max_tokens=12)
        adapted = self.add(ids(21, 1), n=5, version=version, temperature=0.7, max_tokens=12)
        scored = self.score(sequence, version, start=3)
        self.run()
        assert_true_to(model.base, base)
        assert_true_to(adapter, adapted, 0.7, unlike=model.base)
        assert gap(scored.logprobs, logprobs(adapter, sequence[:3], sequence[3:])) < TOLERANCE
