"""The model, the adapter and the prompts that every peer gets."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, N, NEW_TOKENS = 8, 200, 8, 64

Batch = list[list[int]]


def base_model(source: str = MODEL) -> Any:
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)


def adapted_model(source: str = MODEL, *, float32_adapter: bool = True) -> Any:
    """Rank 16 on all linear layers, with weights that are not zero."""
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base_model(source), config, autocast_adapter_dtype=float32_adapter)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.005)
    return model.eval()


def batches(file: Path | None) -> Iterator[Batch]:
    """Each batch has new prompts, so that no prefix cache can serve an earlier one."""
    if file is None:
        rng = random.Random(0)
        while True:
            yield [rng.choices(range(100, 30_000), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    prompts = _read_prompts(file)
    while len(batch := list(itertools.islice(prompts, PROMPTS))) == PROMPTS:
        yield batch
    raise SystemExit(f"{file} has too few prompts: each run takes {PROMPTS} new ones")


def _read_prompts(file: Path) -> Iterator[list[int]]:
    """JSON Lines with a `prompt` or a `question`, each made one user turn."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    for number, line in enumerate(file.read_text("utf-8-sig").split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
                messages = [{"role": "user", "content": row.get("prompt") or row["question"]}]
            except (ValueError, KeyError, AttributeError):
                raise SystemExit(f"{file}:{number}: no JSON `prompt` or `question`") from None
            yield tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
