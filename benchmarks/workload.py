"""The model, the adapter and the workloads that every peer gets."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from deployments.backends.pytorch.device import pick_dtype

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE = pick_dtype("auto", torch.device("cpu"))
DTYPE_NAME: Any = str(DTYPE).removeprefix("torch.")
SHOTS = 3
AGENTS, TURNS, SYSTEM_TOKENS, TOOL_TOKENS, TURN_TOKENS = 16, 4, 200, 40, 50

Batch = list[list[int]]


def base_model(source: str = MODEL) -> Any:
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(source, dtype=DTYPE)


def adapted_model(source: str = MODEL, *, float32_adapter: bool = True) -> Any:
    """Rank 16 on all linear layers, with weights that are not zero."""
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base_model(source), config, autocast_adapter_dtype=float32_adapter)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.005)
    return model.eval()


@dataclass(frozen=True)
class Request:
    prompts: Batch
    n: int
    max_tokens: int
    ignore_eos: bool = True


Complete = Callable[[Request], Awaitable[Batch]]
"""A peer: returns each sample's tokens."""
Workload = Callable[[Complete, random.Random], Awaitable[int]]
"""Draws new prompts, so that no cache serves an earlier run. Returns the tokens that it got."""


def random_ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(100, 30_000), k=count)


async def warm_up(complete: Complete, rng: random.Random) -> int:
    return len(await complete(Request([list(range(100, 116))], 8, 4)))


async def equal_lengths(complete: Complete, rng: random.Random) -> int:
    prompts = [random_ids(rng, 200) for _ in range(8)]
    return sum(map(len, await complete(Request(prompts, 8, 64))))


async def few_long(max_tokens: int, complete: Complete, rng: random.Random) -> int:
    prompts = [random_ids(rng, 150) for _ in range(2)]
    return sum(map(len, await complete(Request(prompts, 8, max_tokens))))


def grpo_step(file: Path, groups: int = 32, n: int = 8) -> Workload:
    prompts = _few_shot_prompts(file)
    if len(prompts) < groups:
        raise SystemExit(f"{file} has too few rows: a step takes {groups}, after {SHOTS} examples")

    return partial(_grpo_step, prompts, groups, n)


async def _grpo_step(
    prompts: Batch, groups: int, n: int, complete: Complete, rng: random.Random
) -> int:
    return sum(map(len, await complete(Request(rng.sample(prompts, groups), n, 256, False))))


async def agents(complete: Complete, rng: random.Random) -> int:
    system = random_ids(rng, SYSTEM_TOKENS)

    async def agent(inputs: Batch) -> int:
        history, count = system, 0
        for said in inputs:
            [output] = await complete(Request([history + said], 1, TURN_TOKENS))
            history, count = history + said + output, count + len(output)
        return count

    scripts = [[random_ids(rng, TOOL_TOKENS) for _ in range(TURNS)] for _ in range(AGENTS)]
    return sum(await asyncio.gather(*map(agent, scripts)))


async def separate_requests(complete: Complete, rng: random.Random) -> int:
    at_a_time = asyncio.Semaphore(64)

    async def one(prompt: list[int]) -> int:
        async with at_a_time:
            return len((await complete(Request([prompt], 1, 128)))[0])

    return sum(await asyncio.gather(*(one(random_ids(rng, 32)) for _ in range(256))))


def _few_shot_prompts(file: Path) -> Batch:
    """JSON Lines with a `question` and an `answer`. The first rows become the examples."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    turns = []
    for number, line in enumerate(file.read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                row = json.loads(line)
                turns.append({"role": "user", "content": row["question"]})
                turns.append({"role": "assistant", "content": row["answer"]})
        except (ValueError, KeyError, TypeError):
            raise SystemExit(f"{file}:{number}: no JSON `question` and `answer`") from None
    chats = [[*turns[: 2 * SHOTS], question] for question in turns[2 * SHOTS :: 2]]
    return [
        tokenizer.apply_chat_template(c, add_generation_prompt=True)["input_ids"] for c in chats
    ]
