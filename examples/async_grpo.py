"""GRPO that samples the next batches while it trains on this one.

python async_grpo.py [--url http://127.0.0.1:8000]

A batch is ordered `--staleness` steps before it is trained on, so no token is more versions old
than that. Rollouts that are still running switch to each new version as it comes.
"""

import argparse
import random
from collections import deque

from grpo import set_up, update
from task import MAX_TOKENS, mean_reward, problems

from rollgraph import GroupFuture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--staleness", type=int, default=1)
    parser.add_argument("--url", help="reach the graph over HTTP, not through Ray")
    args = parser.parse_args()

    _, training = problems(rng := random.Random(0))
    client, model, optimizer = set_up(args.url)
    ordered: deque[list[GroupFuture]] = deque()
    version = 1
    for step in range(1, args.steps + 1):
        while len(ordered) <= min(args.staleness, args.steps - step):
            # The batch that is needed first runs first.
            options = {"n": 8, "max_tokens": MAX_TOKENS, "priority": step + len(ordered)}
            prompts = rng.sample(training, 6)
            ordered.append([client.submit(p, on_update="switch", **options) for p in prompts])
        groups = [future.result() for future in ordered.popleft()]
        spans = [span for g in groups for rollout in g.rollouts for span in rollout.weight_versions]
        staleness = version - min(span.version for span in spans)
        gap = update(model, optimizer, groups)
        version = client.publish(model, metadata={"step": step})
        print(
            f"step {step:2}  reward {mean_reward(groups):.2f}  staleness {staleness}  "
            f"logprob gap {gap:.1e}  published version {version}",
            flush=True,
        )


if __name__ == "__main__":
    main()
