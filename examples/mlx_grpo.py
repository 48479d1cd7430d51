"""GRPO in MLX, for a Mac.

rollgraph serve HuggingFaceTB/SmolLM2-135M-Instruct --backend mlx --dtype float32
python mlx_grpo.py
"""

import argparse
import random
import uuid

import mlx.core as mx
from mlx import nn, optimizers
from mlx_lm import load
from mlx_lm.tuner import linear_to_lora_layers
from task import MAX_TOKENS, advantages, mean_reward, problems, worth_training_on

import rollgraph
from rollgraph import Group


def loss(model: nn.Module, groups: list[Group]) -> tuple[mx.array, mx.array]:
    """GRPO's loss, and the mean gap between the sampler's logprobs and ours."""
    terms, gaps = [], []
    for group in groups:
        width = max(len(rollout.token_ids) for rollout in group.rollouts)
        tokens = mx.array([r.token_ids + [0] * (width - len(r.token_ids)) for r in group.rollouts])
        prompt = mx.repeat(mx.array([group.prompt_token_ids]), len(tokens), 0)
        logits = model(mx.concatenate([prompt, tokens[:, :-1]], 1))[:, -width:]
        logprobs = -nn.losses.cross_entropy(logits, tokens)
        for own, rollout, advantage in zip(
            logprobs, group.rollouts, advantages(group), strict=True
        ):
            gaps.append(own[: len(rollout.logprobs)] - mx.array(rollout.logprobs))
            terms.append(-mx.exp(gaps[-1]) * advantage)
    return mx.concatenate(terms).mean(), mx.concatenate(gaps).abs().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    _, training = problems(rng := random.Random(0))
    client = rollgraph.connect(args.url, policy=f"mlx-{uuid.uuid4().hex[:8]}")
    model, _ = load(client.status()["model"])
    model.set_dtype(mx.float32)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0})
    optimizer = optimizers.AdamW(3e-4, bias_correction=True)
    client.publish(model)
    for step in range(1, args.steps + 1):
        groups = client.generate(rng.sample(training, 6), n=8, max_tokens=MAX_TOKENS, seed=step)
        (_, gap), gradients = nn.value_and_grad(model, loss)(model, worth_training_on(groups))
        optimizer.update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])
        mx.eval(model.parameters(), optimizer.state)
        version = client.publish(model, metadata={"step": step})
        print(
            f"step {step:2}  reward {mean_reward(groups):.2f}  "
            f"logprob gap {gap.item():.1e}  published version {version}",
            flush=True,
        )


if __name__ == "__main__":
    main()
