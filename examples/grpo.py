"""GRPO with torch and peft: generate through the graph, train, publish, repeat.

ray job submit --working-dir examples -- python grpo.py
"""

import argparse
import os
import random
import statistics
import uuid

import torch
from peft import LoraConfig, get_peft_model
from task import MAX_TOKENS, advantages, mean_reward, problems, worth_training_on
from transformers import AutoModelForCausalLM

import rollgraph
from rollgraph import Group

CLIP = 0.2


def backward(model: torch.nn.Module, group: Group) -> list[float]:
    """Add one group's gradient. Returns each token's gap between sampler and trainer."""
    batch = rollgraph.to_tensors([group])
    gaps = batch.log_ratio(model(batch.input_ids, batch.attention_mask).logits)[batch.mask]
    advantage = torch.tensor(advantages(group))[:, None].expand_as(batch.mask)[batch.mask]
    ratio = gaps.exp()  # 1, unless the rollouts are from older weights
    (-torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()).backward()
    return list(gaps.abs().tolist())


def update(model: torch.nn.Module, optimizer: torch.optim.Optimizer, groups: list[Group]) -> float:
    """One step. Returns the mean logprob gap."""
    gaps = [gap for group in worth_training_on(groups) for gap in backward(model, group)]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return statistics.mean(gaps)


def set_up(url: str | None) -> tuple[rollgraph.Client, torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    torch.set_num_threads(os.cpu_count() or 1)
    # A policy of its own keeps this run apart from others on the graph.
    client = rollgraph.connect(url, policy=f"grpo-{uuid.uuid4().hex[:8]}")
    base = AutoModelForCausalLM.from_pretrained(client.status()["model"], dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    client.publish(model)  # LoRA starts as the base model
    return client, model, torch.optim.AdamW(model.parameters(), lr=3e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--url", help="reach the graph over HTTP, not through Ray")
    args = parser.parse_args()

    held_out, training = problems(rng := random.Random(0))
    client, model, optimizer = set_up(args.url)

    def evaluate() -> float:
        return mean_reward(client.generate(held_out, n=4, max_tokens=MAX_TOKENS, seed=0))

    before = evaluate()
    print(f"held-out reward before training: {before:.2f}", flush=True)
    for step in range(1, args.steps + 1):
        groups = client.generate(rng.sample(training, 6), n=8, max_tokens=MAX_TOKENS, seed=step)
        gap = update(model, optimizer, groups)
        version = client.publish(model, metadata={"step": step})
        print(
            f"step {step:2}  reward {mean_reward(groups):.2f}  "
            f"logprob gap {gap:.1e}  published version {version}",
            flush=True,
        )
    print(f"held-out reward: {before:.2f} before training, {evaluate():.2f} after")


if __name__ == "__main__":
    main()
