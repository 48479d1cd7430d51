"""Drives a backend directly, with no Ray."""

import copy
import itertools
import os
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer

from deployments.backends import BACKENDS
from deployments.backends.base import (
    EngineSpec,
    Generation,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
)
from deployments.backends.proof import require_applied
from deployments.config import load
from deployments.replica.outputs import OutputProcessor
from deployments.router.admission.admission import Admission
from deployments.router.request import GenerateSpec
from deployments.settings import resolve
from rollgraph import Group, Rollout, to_tensors
from rollgraph.client.prompts import continuations, prompt_requests
from rollgraph.export import adapters
from rollgraph.protocol import tensors
from rollgraph.protocol.options import ScoreOptions, parse
from rollgraph.protocol.rollouts import extend
from rollgraph.protocol.wire import GenerateRequest, ScoreRequest
from tests.support.models import TOLERANCE, assert_true_to, gap, ids, logprobs
from weights.adapter import SavedRows, VersionKey, from_buffer, to_buffer
from weights.model.describe import describe
from weights.validate.lora import LoraChecker

ALL = ("torch", "vllm", "mlx")
LIBRARIES = {"torch": [], "vllm": ["vllm"], "mlx": ["mlx_lm"], "tinygrad": ["tinygrad"]}
SMALL_VLLM = {"max_lora_rank": 8, "max_loras": 3, "kv_cache_memory_bytes": 1 << 26}


def each(*backends):
    """As parameters of a test. `make test` has only torch."""
    return [pytest.param(b, marks=[] if b == "torch" else pytest.mark.extended) for b in backends]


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
        logprobs_mode="processed",
        **options,
    ):
        need(*LIBRARIES[backend])
        if backend == "vllm":
            from tests.support import vllm_starts

            vllm_starts.share_imports()
        self.info = describe(source, source, None, context)
        spec = EngineSpec(
            self.info, dtype, logprobs_mode, max_sequences, cpus=1, shards=shards, sharing=sharing
        )
        self.name, self.max_sequences, self.logprobs_mode = backend, max_sequences, logprobs_mode
        self.capabilities = BACKENDS[backend](**options).capabilities(logprobs_mode, gpus=0)
        self.backend = BACKENDS[backend](**options).engine()(spec)
        self._ids, self._numbers = itertools.count(), itertools.count(1)
        self._rollouts = defaultdict(Rollout)
        self.routing = defaultdict(list)  # what each token came with, by the `id` of its rollout
        self.spec = spec

    def load(self, peft_model):
        config, buffer = adapters.export(peft_model)
        _, adapter = LoraChecker(self.info).check(config, tensors.unpack(buffer)[0])
        number = next(self._numbers)
        layers = from_buffer(to_buffer(adapter))
        if self.name == "vllm":  # It cannot take every layer, so leave out those that do nothing.
            layers = {m: x for m, x in layers.items() if isinstance(x, SavedRows) or x.b.any()}
        require_applied(layers, self.backend.load_adapter(VersionKey("default", number), layers))
        return number

    def add(
        self,
        prompt,
        n=1,
        version=0,
        stream=0,
        so_far=(),
        image_inputs=(),
        steering=None,
        **sampling,
    ):
        """Returns a group, which `run` fills."""
        samples = [Sample(next(self._ids), stream + i, list(so_far)) for i in range(n)]
        # vLLM would ignore the seeds, and some draws would then meet a near tie between experts.
        sampling = SamplingParams(**{"max_tokens": 8, "seeded": self.name == "vllm", **sampling})
        key = VersionKey("default", version)
        self.backend.add(Generation(key, prompt, sampling, samples, "", image_inputs, steering))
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
            if isinstance(result, SampleError):
                rollout.finish_reason, rollout.error = "error", result.message
            else:
                rollout.token_ids.append(result.token_id)
                rollout.logprobs.append(result.logprob)
                rollout.finish_reason = result.finish
                if result.routed_experts is not None:
                    self.routing[id(rollout)].append(result.routed_experts)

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


class Pool:
    """An engine that takes a client's options, through the real admission, decoders and ledger.

    It runs on the calling thread. A `version` is a number that `load` gave, and is 0 by default.
    """

    repeatable = True  # a call with no seed draws the same each time

    def __init__(self, engine, **config):
        self.engine, self.backend, self.load = engine, engine.backend, engine.load
        self.name, self.capabilities = engine.name, engine.capabilities
        config |= {"model": "m", "logprobs_mode": engine.logprobs_mode}
        settings = resolve(load(config), Path.cwd(), cluster_has_gpus=False)[0]
        pool = SimpleNamespace(kinds={self.name: self.capabilities}, failure=None)
        pool.max_model_len = engine.backend.max_model_len
        self.admission = Admission(engine.info, settings, {self.name: pool})
        self._tokenizer = Tokenizer.from_str(engine.info.tokenizer_json)
        self._stepper = engine.backend
        self._outputs = OutputProcessor(self._tokenizer)
        self._caller = SimpleNamespace(stream=False)
        self._tickets = itertools.count(1 << 20)  # The engine's own ids stay below these.
        self._rollouts = {}

    def generate(self, prompts, **options):
        groups = self.start(prompts, **options)
        self.run()
        return groups

    def one(self, prompt, **options):
        return self.generate([prompt], **options)[0].rollouts[0]

    def start(self, prompts, **options):
        """Returns groups, which `step` and `run` fill."""
        return self._admit(prompt_requests(prompts, options)[0])

    def continue_rollouts(self, groups, **options):
        groups = self._admit(continuations(groups, options))
        self.run()
        return groups

    def score(self, sequences, start=1, **options):
        starts = [start] * len(sequences) if isinstance(start, int) else start
        message = ScoreRequest(sequences, starts, parse(ScoreOptions, options))
        scores = [
            self._add(request)[0] for request in self.admission.scoring(message, self._caller)
        ]
        self.run()
        return scores

    def step(self):
        if ended := self._outputs.record(self._stepper.step()):
            self._stepper.abort(ended)
        for progress in self._outputs.take():
            if progress.fault:  # as the router does when no other replica can take it
                progress.delta.finish_reason, progress.delta.error = "error", progress.fault
            extend(self._rollouts[progress.id], progress.delta)

    def run(self):
        while self._outputs:
            self.step()

    def abort(self):
        """End all the work."""
        unfinished = self._outputs.hand_back(self._outputs.live_ids)
        self._stepper.abort(unfinished)
        self._outputs.take()
        for attempt_id in unfinished:
            self._rollouts[attempt_id].finish_reason = "abort"

    def _admit(self, prompts):
        requests, _ = self.admission.generation(GenerateRequest("", prompts), self._caller, {})
        return [
            Group(
                index=request.spec.index,
                prompt_token_ids=request.spec.prompt,
                rollouts=self._add(request),
                policy="default",
                options=request.spec.options.model_dump(),
                logprobs_mode=request.spec.sampling.logprobs_mode,
                repeat=request.spec.repeat,
                image_layout=request.spec.image_layout,
            )
            for request in requests
        ]

    def _add(self, request):
        if self.repeatable and isinstance(request.spec, GenerateSpec):
            request.spec = replace(request.spec, entropy="")
        request.version = VersionKey("default", request.spec.options.version or 0)
        if attempts := {next(self._tickets): sample for sample in request.waiting}:
            self._rollouts |= {
                attempt_id: sample.rollout for attempt_id, sample in attempts.items()
            }
            work = replace(
                request.assignment(attempts), stream=True
            )  # The ledger then holds nothing back.
            self._outputs.open(work)
            if work.decoder:
                self._stepper = work.decoder.start(
                    work.task, self._stepper, self._tokenizer, self.engine.max_sequences
                )
            else:
                self._stepper.add(work.task)
        return [sample.rollout for sample in request.samples]


def log_ratios(model, items):
    """Those of the sampled tokens, as a trainer computes them."""
    batch = to_tensors(items)
    with torch.no_grad():
        return batch.log_ratio(batch.forward(model).logits)[batch.mask]


def assert_ratio_is_1(model, items):
    ratios = log_ratios(model, items)
    assert len(ratios)
    assert ratios.abs().max() < TOLERANCE


def interrupted(group, count):
    """`group` as it was after `count` tokens."""
    group = copy.deepcopy(group)
    for rollout in group.rollouts:
        del rollout.token_ids[count:], rollout.logprobs[count:]
        rollout.logprob_offsets = rollout.logprob_offsets and rollout.logprob_offsets[:count]
        rollout.finish_reason, rollout.stop_reason, rollout.weight_versions = "abort", None, []
    return group
