"""The checks of what an engine computes, on a tiny model."""

import json
import math
import multiprocessing
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from tokenizers import Tokenizer

from deployments.backends.base import Dtype, EngineSpec, Sharing, SharingBackend
from deployments.backends.proof import BASE
from graphs.check import gguf, models, path, trainer
from graphs.check.engine import Engine, Rollout
from graphs.check.models import prompt
from graphs.check.reference import compare
from graphs.check.report import Case, Finding, Machine, first_line, judged
from weights.adapter import VersionKey
from weights.model.describe import describe
from weights.model.info import Gguf

SEQUENCES = 16
TOKENS = 12
# Small batches cut prompts into parts, and small caches let engines share a GPU.
OPTIONS: dict[str, dict[str, Any]] = {
    "torch": {"max_batch_tokens": 96, "cache_gb": 0.25},
    "vllm": {"kv_cache_memory_bytes": 1 << 28, "max_lora_rank": models.RANK},
    "mlx": {"prefill_step_size": 96},
    "tinygrad": {},
}
GPU_SHARE = 0.1
# Each is strong enough that leaving it out moves logprobs further than 16 bits do.
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 20},
    "top_p": {"top_p": 0.5},
    "min_p": {"min_p": 0.1},
    "logit_bias": {"logit_bias": {5: 5.0, 6: -5.0}},
    "repetition_penalty": {"repetition_penalty": 0.5},
    "frequency_penalty": {"frequency_penalty": -1.0, "logit_bias": {5: 5.0}},
    "presence_penalty": {"presence_penalty": 2.0, "logit_bias": {5: 7.0}},
}
PATTERN = "[a-f]{3}[0-9]{3}"
DRAWS = 256
MOST_DEVIATIONS = 5  # of a token's count from its expected one


def check(case: Case, machine: Machine, folder: Path) -> Iterator[Finding]:
    bench = _Bench(case, machine, folder)
    checks = {"logprobs": bench.logprobs, "mixed adapters": bench.mixed_adapters}
    if case.model == "dense":  # The sampler is the same for every model.
        checks |= {"sampler's options": bench.options, "draws": bench.draws}
        checks |= {"constraint": bench.constraint}
    checks |= {"seeds": bench.seeds, "sleep and wake": bench.sleep}
    try:
        yield path.check(bench.engine.backend, case, machine)
        for name, run in checks.items():
            yield _attempt(name, run)
            bench.engine.abort()
    finally:
        bench.engine.backend.close()


def check_sharing(case: Case, machine: Machine, folder: Path) -> Iterator[Finding]:
    """A second process changes the engine's weights in place."""
    bench = _Bench(case, machine, folder, "announced")
    backend = cast(SharingBackend, bench.engine.backend)
    bridge = folder / "bridge.json"
    bridge.write_text(json.dumps(backend.describe_weights() | {"replica": trainer.REPLICA}))
    before = bench.sampled()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second:
        second.submit(trainer.step_on_shared_weights, str(bridge)).result()
    backend.reset_prefix_cache()
    pairs = (bench.base, before), (trainer.stepped(bench.base), bench.sampled())
    yield compare("shared weights", case.dtype, pairs)


def _attempt(name: str, run: Callable[[str], Finding]) -> Finding:
    try:
        return run(name)
    except Exception as error:
        traceback.print_exc()
        return Finding(name, "FAILED", first_line(error))


class _Bench:
    """Owns one engine and the models that it should match. Each check is given its name."""

    def __init__(
        self, case: Case, machine: Machine, folder: Path, sharing: Sharing | None = None
    ) -> None:
        torch.set_num_threads(1)
        self._case = case
        self._folder = folder
        source = folder / "model"
        self.base = models.build(case.model, source)
        info = describe(case.model, str(source), None, None)
        if case.backend == "tinygrad":
            gguf.write(self.base, file := folder / "model.gguf")
            info = replace(info, gguf=Gguf(str(file), None, file))
        spec = EngineSpec(
            info,
            cast(Dtype, case.dtype),
            max_sequences=SEQUENCES,
            gpus=GPU_SHARE * machine.gpus(case.backend),
            sharing=sharing,
        )
        self.engine = Engine(case.backend, spec, OPTIONS[case.backend])

    def sampled(self, version: VersionKey = BASE) -> list[Rollout]:
        rollouts = self.engine.sample(prompt(40, 0), version, n=3, max_tokens=TOKENS)
        self.engine.finish()
        return rollouts

    def logprobs(self, name: str) -> Finding:
        """Prompts of unlike lengths and a scoring at once, and then a turn on a cached prefix."""
        engine = self.engine
        long = engine.sample(prompt(150, 1), n=2, max_tokens=TOKENS)
        short = engine.sample(prompt(3, 2), n=2, max_tokens=TOKENS)
        scored = engine.score(prompt(40, 3), 5, BASE)
        engine.finish()
        later = engine.sample(long[0].prompt + long[0].token_ids, n=2, max_tokens=2 * TOKENS)
        engine.finish()
        groups = long + short, [scored], later
        return compare(name, self._case.dtype, [(self.base, group) for group in groups])

    def mixed_adapters(self, name: str) -> Finding:
        """Two adapters and the base in one batch. They have one prompt, but must not share it."""
        if not self.engine.capabilities.takes_weights:
            return Finding(name, "skipped", "this backend takes no adapters")
        pairs = [
            (model, self.engine.sample(prompt(70, 4), version, n=3, max_tokens=TOKENS))
            for version, model in [(BASE, self.base), *self._adapters.items()]
        ]
        self.engine.finish()
        return compare(name, self._case.dtype, pairs)

    def options(self, name: str) -> Finding:
        groups = {
            option: self.engine.sample(prompt(60, 5), n=2, max_tokens=TOKENS, **values)
            for option, values in SAMPLING.items()
        }
        self.engine.finish()
        dtype = self._case.dtype
        found = [compare(option, dtype, [(self.base, group)]) for option, group in groups.items()]
        if wrong := [f"{one.check}: {one.detail}" for one in found if one.outcome != "ok"]:
            return Finding(name, "FAILED", "; ".join(wrong))
        return Finding(name, "ok", f"{len(found)} options in one batch")

    def draws(self, name: str) -> Finding:
        """Tokens come as often as their logprobs say, with a seed and without one."""
        rollouts = []
        for seed in range(0, DRAWS, SEQUENCES):
            options = {"max_tokens": 1, "top_k": 4, "temperature": 0.3, "seeded": 2 * seed < DRAWS}
            rollouts += self.engine.sample(prompt(2, 6), BASE, SEQUENCES, seed, **options)
        self.engine.finish()
        counts = Counter(rollout.token_ids[0] for rollout in rollouts)
        chances = {rollout.token_ids[0]: math.exp(rollout.logprobs[0]) for rollout in rollouts}
        worst = max(
            abs(counts[token] - DRAWS * chance) / math.sqrt(DRAWS * chance * (1 - chance) + 1)
            for token, chance in chances.items()
        )
        detail = f"counts are within {worst:.1f} standard deviations, limit {MOST_DEVIATIONS}"
        return judged(name, worst < MOST_DEVIATIONS and len(counts) > 1, detail, deviations=worst)

    def constraint(self, name: str) -> Finding:
        options = {"grammar": f"start: /{PATTERN}/", "end_token_ids": frozenset({0})}
        rollouts = self.engine.sample(prompt(5, 7), BASE, 4, 0, max_tokens=TOKENS, **options)
        self.engine.finish()
        tokenizer = Tokenizer.from_str(self.engine.spec.model.tokenizer_json)
        texts = [tokenizer.decode(rollout.token_ids) for rollout in rollouts]
        matched = sum(bool(re.fullmatch(PATTERN, text)) for text in texts)
        return judged(name, matched == len(texts), f"{matched} of {len(texts)} match a regex")

    def seeds(self, name: str) -> Finding:
        def drawn(seed: int, others: int = 0) -> list[int]:
            self.engine.backend.reset_prefix_cache()
            for other in range(others):
                self.engine.sample(prompt(5 + other, other), max_tokens=TOKENS)
            [rollout] = self.engine.sample(prompt(20, 8), seed=seed, max_tokens=TOKENS)
            self.engine.finish()
            return rollout.token_ids

        first = drawn(1)
        # In 16 bits, the batch changes the rounding, and so it may change a draw.
        others = 3 if self._case.dtype == "float32" else 0
        if drawn(1, others) != first:
            return Finding(name, "FAILED", "one seed gave two different rollouts")
        if drawn(2) == first:
            return Finding(name, "FAILED", "two seeds gave the same rollout")
        return Finding(name, "ok", "a seed repeats" + (", in a batch too" if others else ""))

    def sleep(self, name: str) -> Finding:
        """It wakes with other full weights, and then with the first ones and an earlier adapter."""
        backend, pairs = self.engine.backend, []
        version, model = BASE, self.base
        if self.engine.capabilities.takes_weights:
            version, model = next(iter(self._adapters.items()))
            self.sampled()  # A prefix that stayed in the cache would be wrong afterwards.
            other = models.build(self._case.model, self._folder / "other", seed=1)
            backend.sleep()
            backend.load_weights(self._folder / "other")
            pairs.append((other, self.sampled()))
        backend.sleep()
        backend.load_weights(None)
        return compare(name, self._case.dtype, [*pairs, (model, self.sampled(version))])

    @cached_property
    def _adapters(self) -> dict[VersionKey, Any]:
        capabilities = self.engine.capabilities
        made = (models.adapted(self.base, capabilities, seed=rank, rank=rank) for rank in (8, 4))
        return {self.engine.publish(model): model for model in made}
