"""Tokens a second while a whole batch decodes, and the memory that a sleep gives back."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM

from deployments.backends import BACKENDS
from deployments.backends.base import Dtype, EngineSpec
from deployments.backends.proof import BASE
from graphs.check import large_model, path
from graphs.check.engine import Engine
from graphs.check.machine import bandwidth, used_bytes
from graphs.check.models import prompt
from graphs.check.report import GB, Case, Finding, Machine, judged
from graphs.check.shapes import STEPS, Shape, Track
from weights.adapter import VersionKey

WARM_STEPS = 3  # Kernels are compiled in these.
MOST_S = 5.0  # for the timed steps
# What a sleeping engine may keep: its libraries, and on CUDA its context and its graphs.
KEPT_BYTES = {"cuda": 4 << 30, "mps": 1 << 29, "cpu": 1 << 29}


def prepare(shape: Shape, machine: Machine, folder: Path) -> Iterator[Track]:
    yield Track(shape, large_model.write(shape, folder), machine, bandwidth(machine.device))


@torch.inference_mode()
def of_transformers(case: Case, track: Track) -> Iterator[Finding]:
    """Its forward pass on its own cache, and a draw. That is less work than `generate` does."""
    shape, device = track.shape, track.machine.device
    model = AutoModelForCausalLM.from_pretrained(track.model.source, dtype=case.dtype).to(device)
    tokens = torch.tensor([prompt(shape.context, 0, shape.vocab_size)], device=device)
    cache = model(input_ids=tokens, logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(shape.sequences)
    tokens = tokens[:, -1:].repeat(shape.sequences, 1)
    times: list[float] = []
    while len(times) <= WARM_STEPS or not _enough(len(times) - WARM_STEPS, times[WARM_STEPS - 1]):
        logits = model(input_ids=tokens, past_key_values=cache).logits[:, -1]
        tokens = torch.multinomial(logits.float().softmax(-1), 1)
        tokens.tolist()  # This waits for the device.
        times.append(time.perf_counter())
    steps = len(times) - WARM_STEPS
    rate = shape.sequences * steps / (times[-1] - times[WARM_STEPS - 1])
    yield track.finding("speed", case.dtype, rate, shape.context + WARM_STEPS + steps / 2)


def of_backend(case: Case, track: Track) -> Iterator[Finding]:
    shape, machine = track.shape, track.machine
    options: dict[str, Any] = {}
    if case.backend == "torch":
        cache_bytes = shape.cache_bytes(track.model.max_model_len, case.dtype)
        options = {"cache_gb": cache_bytes / (1 << 30)}
    BACKENDS[case.backend](**options).engine()  # Its imports are no part of what it holds.
    at_first = used_bytes(machine.device, case.backend)
    spec = EngineSpec(
        track.model,
        cast(Dtype, case.dtype),
        max_sequences=shape.sequences,
        cpus=machine.cores,
        gpus=machine.gpus(case.backend),
    )
    engine = Engine(case.backend, spec, options)
    try:
        yield path.check(engine.backend, case, machine)
        yield track.finding("speed", case.dtype, *_decode(engine, shape, BASE))
        version = engine.load(large_model.adapter(shape))
        yield track.finding("speed with LoRA", case.dtype, *_decode(engine, shape, version))
        engine.backend.unload_adapter(version)
        yield _memory(engine, case, track, at_first)
    finally:
        engine.backend.close()


def _decode(engine: Engine, shape: Shape, version: VersionKey) -> tuple[float, float]:
    """Tokens a second once every prompt is prefilled, and the mean length meanwhile."""
    prompts = [prompt(shape.context, seed, shape.vocab_size) for seed in range(shape.sequences)]
    rollouts = [
        engine.sample(one, version, seed=seed, max_tokens=shape.max_tokens, seeded=False)[0]
        for seed, one in enumerate(prompts)
    ]

    def counts() -> list[int]:
        return [len(rollout.token_ids) for rollout in rollouts]

    def step() -> None:
        if len(engine.unfinished) < len(rollouts):
            raise RuntimeError(f"it did not run {len(rollouts)} sequences at once")
        engine.step()

    while min(counts()) < WARM_STEPS:
        step()
    start, first = time.perf_counter(), statistics.fmean(counts())
    while (steps := statistics.fmean(counts()) - first) < 1 or not _enough(steps, start):
        step()
    rate = shape.sequences * steps / (time.perf_counter() - start)
    engine.abort()
    return rate, shape.context + first + steps / 2


def _enough(steps: float, start: float) -> bool:
    return steps >= STEPS or time.perf_counter() - start > MOST_S


def _memory(engine: Engine, case: Case, track: Track, at_first: int) -> Finding:
    """A sleep frees the weights and the cache, and a second one frees as much."""
    device, weights = track.machine.device, track.shape.weight_bytes
    if case.backend == "vllm" and device != "cuda":
        return Finding("memory", "skipped", "vLLM frees no memory on a CPU")

    def held() -> int:
        return used_bytes(device, case.backend) - at_first

    awake = held()
    engine.backend.sleep()
    asleep = held()
    engine.backend.load_weights(None)
    engine.sample(prompt(8, 0), max_tokens=2)
    engine.finish()
    engine.backend.sleep()
    again = held()
    most = max(asleep, again)
    passed = awake - most > 0.9 * weights and most < KEPT_BYTES[device]
    detail = f"{awake / GB:.2f} GB awake, {asleep / GB:.2f} asleep, {again / GB:.2f} asleep again"
    return judged("memory", passed, detail, awake=awake, asleep=asleep, asleep_again=again)
