"""The tail of a step, with drafts and without: python -m benchmarks.drafts --prompts FILE"""

import argparse
import statistics
from pathlib import Path

from benchmarks import contest, peers, workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--n", type=int, nargs="+", default=[2, 8], help="sizes of the last group")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with contest.private() as stack:
        drafting = contest.launch(stack, peers.torch_alone)
        plain = contest.launch(stack, peers.torch_alone, max_draft_sequences=0)
        for n in args.n:
            tail, ratios = workload.grpo_step(args.prompts, groups=1, n=n), []
            for seed in range(100 * n, 100 * n + args.rounds):
                runs = {run: run(tail, seed) for run in [drafting, plain][:: (-1) ** seed]}
                ratios.append(runs[plain][1] / runs[drafting][1])
                print(f"tokens and seconds: {runs[drafting]} with, {runs[plain]} without")
            print(f"n={n}: {statistics.median(ratios):.2f} times as fast with drafts", flush=True)


if __name__ == "__main__":
    main()
