"""GRPO on the episodes of agent.py, which is not changed for it.

python agent_grpo.py [--url http://127.0.0.1:8000]
"""

import argparse
import os
import random
import statistics
import uuid
from concurrent.futures import ThreadPoolExecutor

import torch
from agent import episode
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rollgraph
from rollgraph import Trajectory

QUESTIONS, EPISODES = 2, 6  # in a step, and for each question

Played = tuple[list[Trajectory], float]


def play(client: rollgraph.Client, url: str, a: int, b: int) -> Played:
    """One episode. Half the reward is for a right call, and half for passing its result on."""
    session = uuid.uuid4().hex
    with OpenAI(base_url=f"{url}/sessions/{session}/v1", api_key="none") as api:
        answer = episode(api, f"What is {a} times {b}?", turns=2)
    trajectories = client.trajectory(session)
    client.close_session(session)
    last = trajectories[-1]
    given = [token for token, own in zip(last.token_ids, last.mask, strict=True) if not own]
    was_told = str(a * b) in client.detokenize(given)
    return trajectories, (was_told + (was_told and str(a * b) in (answer or ""))) / 2


def backward(model: torch.nn.Module, group: list[Played]) -> None:
    """Add the gradient of one question's episodes."""
    mean = statistics.mean(reward for _, reward in group)
    for trajectories, reward in group:
        if reward != mean:
            batch = rollgraph.to_tensors(trajectories)
            logits = model(batch.input_ids, batch.attention_mask).logits
            ratio = batch.log_ratio(logits)[batch.mask].exp()
            (-(reward - mean) * ratio.sum()).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    rng = random.Random(0)
    torch.manual_seed(0)
    torch.set_num_threads(os.cpu_count() or 1)
    client = rollgraph.connect(args.url)
    base = AutoModelForCausalLM.from_pretrained(client.status()["model"], dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    for step in range(1, args.steps + 1):
        client.publish(model)  # to the policy `default`, which the agent names
        questions = [(rng.randint(12, 99), rng.randint(12, 99)) for _ in range(QUESTIONS)]
        with ThreadPoolExecutor(QUESTIONS * EPISODES) as agents:
            started = [
                [agents.submit(play, client, args.url, *pair) for _ in range(EPISODES)]
                for pair in questions
            ]
        groups = [[future.result() for future in group] for group in started]
        for group in groups:
            backward(model, group)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        reward = statistics.mean(reward for group in groups for _, reward in group)
        print(f"step {step:2}  reward {reward:.2f}", flush=True)
    client.publish(model)


if __name__ == "__main__":
    main()
