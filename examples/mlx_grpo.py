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
from rollgraph import Batch, Group


def log_ratio(model: nn.Module, batch: Batch) -> mx.array:
    """`Batch.log_ratio` in MLX, without the first column: no logits predict the first token."""
    ids = mx.array(batch.input_ids.numpy())
    temperatures = mx.array(batch.temperatures.numpy())[:, 1:]
    sampler = mx.array(batch.tempered_logprobs.numpy())[:, 1:]
    drawn = temperatures > 0  # Elsewhere the token was not sampled, or had no alternative.
    logits = model(ids[:, :-1]) / mx.where(drawn, temperatures, 1)[..., None]
    trainer = -nn.losses.cross_entropy(logits, ids[:, 1:])
    return mx.where(drawn, trainer - sampler, 0)


def loss(model: nn.Module, groups: list[Group]) -> tuple[mx.array, mx.array]:
    """GRPO's loss, and the mean gap between the sampler's logprobs and ours."""
    batch = rollgraph.to_tensors(groups)
    mask = mx.array(batch.mask.numpy())[:, 1:]
    advantage = mx.array([one for group in groups for one in advantages(group)])[:, None]
    gaps = log_ratio(model, batch)
    objective = mx.exp(gaps) * advantage * mask
    return -objective.sum() / mask.sum(), gaps.abs().sum() / mask.sum()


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
