"""The trainers' task: name the larger of two numbers before any other number."""

import itertools
import random
import re
import statistics

from rollgraph import Group, Prompt, Rollout

MAX_TOKENS = 6


def problem(a: int, b: int) -> Prompt:
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Which is larger, {a} or {b}?"},
    ]
    return Prompt(messages, metadata=max(a, b))


def problems(rng: random.Random) -> tuple[list[Prompt], list[Prompt]]:
    """Some to hold out, and the rest to train on."""
    pairs = list(itertools.combinations(range(10, 100), 2))
    rng.shuffle(pairs)
    everything = [problem(*rng.sample(pair, 2)) for pair in pairs]
    return everything[:100], everything[100:]


def reward(group: Group, rollout: Rollout) -> float:
    number = re.search(r"\d+", rollout.text)
    return float(number is not None and int(number[0]) == group.metadata)


def mean_reward(groups: list[Group]) -> float:
    return statistics.mean(reward(group, r) for group in groups for r in group.rollouts)


def advantages(group: Group) -> list[float]:
    rewards = [reward(group, rollout) for rollout in group.rollouts]
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(one - mean) / (spread + 1e-4) for one in rewards]


def worth_training_on(groups: list[Group]) -> list[Group]:
    """A group whose rewards are all alike has no gradient. One is kept for its logprob gap."""
    return [group for group in groups if 0 < mean_reward([group]) < 1] or groups[:1]
