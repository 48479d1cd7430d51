"""What our MLX backend adds to a step of mlx-lm's own: python -m benchmarks.mlx_overhead"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load_model

from benchmarks.tiny import save_tiny
from deployments.backends import mlx
from deployments.backends.base import EngineSpec, Generation, Sample, SamplingParams
from weights.adapter import VersionKey
from weights.model.describe import describe

BATCH, STEPS, ROUNDS, PROMPT = 8, 30, 5, list(range(100, 116))


def step_ms(step: Callable[[], object]) -> float:
    for _ in range(4):  # past the prefill
        step()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - began) / STEPS * 1e3


def main(folder: str) -> None:
    save_tiny(Path(folder))
    model, _ = load_model(Path(folder))
    backend = mlx.Options().engine()(EngineSpec(describe(folder, folder, None, None), "float32"))

    def stock(temperature: float) -> float:
        generator = BatchGenerator(model, max_tokens=1000, sampler=make_sampler(temperature))
        generator.insert([PROMPT] * BATCH)
        return step_ms(lambda: [r.logprobs[r.token].item() for r in generator.next()[1]])

    def ours(temperature: float) -> float:
        samples, sampling = (
            [Sample(i, i) for i in range(BATCH)],
            SamplingParams(max_tokens=1000, temperature=temperature),
        )
        backend.add(Generation(VersionKey("default", 0), PROMPT, sampling, samples))
        try:
            return step_ms(backend.step)
        finally:
            backend.abort(set(range(BATCH)))

    for temperature in (1.0, 0.0):
        times: dict[Callable[[float], float], list[float]] = {stock: [], ours: []}
        for _, peer in itertools.product(range(ROUNDS), times):
            times[peer].append(peer(temperature))
        a, b = map(statistics.median, times.values())
        print(
            f"temperature {temperature}: mlx-lm {a:.1f} ms, ours {b:.1f} ms, added {b - a:+.1f} ms"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
