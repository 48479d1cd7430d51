"""Agents' prompt tokens that come from cache, on two replicas: python -m benchmarks.caching"""

import statistics
import time

import rollgraph
from benchmarks import contest, peers, workload
from benchmarks.workload import AGENTS, MODEL, SYSTEM_TOKENS, TOOL_TOKENS, TURN_TOKENS, TURNS

ROUNDS = 3
# With one endless cache: the system prompt is computed once, and a turn computes only what is new
# to it, and the last token of the turn before, which was sampled and never fed back.
LATER_TURNS = sum(
    SYSTEM_TOKENS + turn * (TOOL_TOKENS + TURN_TOKENS) - 1 for turn in range(1, TURNS)
)
MOST = (AGENTS - 1) * SYSTEM_TOKENS + AGENTS * LATER_TURNS


def counts(client: rollgraph.Client, name: str) -> list[int]:
    return [replica["stats"][name] for replica in client.status()["replicas"]]


def main() -> None:
    with contest.private() as stack:
        server = stack.enter_context(contest.graph(replicas=2))
        client = stack.enter_context(rollgraph.connect(server.url))
        run, shares = contest.launch(stack, peers.over_http, server.url, MODEL), []
        for seed in range(ROUNDS):
            before = sum(counts(client, "cached_tokens"))
            run(workload.agents, seed)
            time.sleep(0.5)  # for the last reports
            shares.append((sum(counts(client, "cached_tokens")) - before) / MOST)
            print(f"{shares[-1]:.3f}; computed so far by each: {counts(client, 'computed_tokens')}")
    print(f"{statistics.median(shares):.1%} of the most possible, {MOST} tokens")


if __name__ == "__main__":
    main()
