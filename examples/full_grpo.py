"""GRPO on all of a model's weights, with dynamic sampling and a KL term against version 0.

python full_grpo.py [--url http://127.0.0.1:8000]
"""

import argparse
import random
import statistics
import uuid

import torch
from task import MAX_TOKENS, advantages, mean_reward, problems
from transformers import AutoModelForCausalLM

import rollgraph
from rollgraph import Group

CLIP = 0.2
KL_WEIGHT = 0.02


def has_signal(group: Group) -> bool:
    """A group whose rewards are all alike has no gradient."""
    return 0 < mean_reward([group]) < 1


def backward(client: rollgraph.Client, model: torch.nn.Module, groups: list[Group]) -> float:
    """Compute the gradient of one batch. Returns its KL divergence from the first weights."""
    batch = rollgraph.to_tensors(groups)
    reference = batch.align(client.score(groups, version=0))
    log_ratio = batch.log_ratio(batch.forward(model).logits)
    # The ratio is not 1 for tokens that were carried over from an earlier step.
    ratio = log_ratio.exp()
    advantage = torch.tensor([one for group in groups for one in advantages(group)])[:, None]
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    drift = reference - (batch.tempered_logprobs + log_ratio)
    kl = ratio * (drift.exp() - drift - 1)  # Without the ratio, those tokens would inflate it.
    (KL_WEIGHT * kl - gain)[batch.mask].mean().backward()
    return statistics.mean(kl[batch.mask].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--groups", type=int, default=3, help="kept groups in each step")
    parser.add_argument("--url", help="reach the graph over HTTP, not through Ray")
    args = parser.parse_args()

    held_out, training = problems(random.Random(0))
    # A policy of its own keeps this run apart from others on the graph.
    client = rollgraph.connect(args.url, policy=f"full-{uuid.uuid4().hex[:8]}")
    model = AutoModelForCausalLM.from_pretrained(client.status()["model"], dtype=torch.float32)
    client.publish(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    sampler = client.sampler(training, has_signal, n=6, max_tokens=MAX_TOKENS, seed=0)

    def evaluate() -> float:
        return mean_reward(client.generate(held_out[:32], n=4, max_tokens=MAX_TOKENS, seed=0))

    before = evaluate()
    print(f"held-out reward before training: {before:.2f}", flush=True)
    for step in range(1, args.steps + 1):
        groups = sampler.take(args.groups)
        kl = backward(client, model, groups)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        version = client.publish(model, metadata={"step": step})
        print(
            f"step {step:2}  reward of kept groups {mean_reward(groups):.2f}  "
            f"dropped so far {sampler.dropped}  KL {kl:.1e}  published version {version}",
            flush=True,
        )
    print(f"held-out reward: {before:.2f} before training, {evaluate():.2f} after")
    client.close()


if __name__ == "__main__":
    main()
