"""How often rounding changes a seeded float32 rollout on torch: python -m benchmarks.ties

Each rollout is sampled in a full batch, then again in another batch shape and continued from its
middle. A rollout that differs counts as one tie, and its tokens count up to there.
"""

import argparse
import os
from collections import defaultdict

from benchmarks.workload import MODEL
from deployments.backends import pytorch
from deployments.backends.base import Backend, EngineSpec, Generation, Sample, SamplingParams, Token
from weights.adapter import VersionKey
from weights.model.describe import describe

TOKENS, N = 32, 16
BASE = VersionKey("default", 0)


def run(engine: Backend, tasks: list[Generation]) -> dict[int, list[Token]]:
    tokens, left = defaultdict(list), sum(len(task.samples) for task in tasks)
    for task in tasks:
        engine.add(task)
    while left:
        for result in engine.step():
            assert isinstance(result, Token)
            tokens[result.id].append(result)
            left -= bool(result.finish)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=64)
    groups = parser.parse_args().groups

    model, sampling = describe(MODEL, MODEL, None, None), SamplingParams(max_tokens=TOKENS)
    first, second = (
        pytorch.Options().engine()(
            EngineSpec(model, "float32", "processed", size, os.cpu_count() or 1)
        )
        for size in (128, 100)
    )
    prompts = [[504, 1000 + 37 * group] for group in range(groups)]
    whole = run(
        first,
        [
            Generation(BASE, p, sampling, [Sample(i, i) for i in range(g * N, g * N + N)])
            for g, p in enumerate(prompts)
        ],
    )
    kept = {i: [token.token_id for token in tokens[: 1 + i % 8]] for i, tokens in whole.items()}
    again = run(
        second,
        [Generation(BASE, prompts[i // N], sampling, [Sample(i, i, k)]) for i, k in kept.items()],
    )

    ties, gaps = 0, []
    for i, tokens in again.items():
        for a, b in zip(whole[i][len(kept[i]) :], tokens, strict=True):
            if a.token_id != b.token_id:
                ties += 1
                break
            gaps.append(abs(a.logprob - b.logprob))
    print(
        f"{ties} ties in {len(gaps) + ties} tokens; mean logprob change {sum(gaps) / len(gaps):.1e}"
    )


if __name__ == "__main__":
    main()
