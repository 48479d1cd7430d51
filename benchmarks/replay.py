"""The gap on a mixture of experts, with routing replay and without: python -m benchmarks.replay

The torch engine samples from a tiny random model in bfloat16, and transformers scores the same
tokens with the same weights.
"""

import os
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig
from transformers.utils.logging import disable_progress_bar

from benchmarks.ties import BASE, run
from benchmarks.workload import MODEL
from deployments.backends import pytorch
from deployments.backends.base import EngineSpec, Generation, Sample, SamplingParams
from rollgraph import replay_routing
from weights.model.describe import describe

PROMPTS, PROMPT_TOKENS, N, TOKENS = 4, 32, 4, 128
WIDTH = 128
CONFIG = Qwen3MoeConfig(
    vocab_size=49152,
    hidden_size=WIDTH,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=64,
    norm_topk_prob=True,
    initializer_range=WIDTH**-0.5,  # A layer's outputs are then as large as its inputs.
)


class Row(NamedTuple):
    token_ids: Tensor  # of the prompt and the output
    logprobs: Tensor  # of the output
    routed_experts: Tensor


def sample(folder: str) -> list[Row]:
    spec = EngineSpec(describe(folder, folder, None, 256), "bfloat16", cpus=os.cpu_count() or 1)
    engine = pytorch.Options().engine()(spec)
    sampling = SamplingParams(max_tokens=TOKENS, seeded=True, routed_experts=True)
    tasks = [
        Generation(BASE, prompt, sampling, [Sample(id, id) for id in range(i * N, i * N + N)])
        for i, prompt in enumerate(torch.randint(20, 49152, (PROMPTS, PROMPT_TOKENS)).tolist())
    ]
    sampled = run(engine, tasks)
    engine.close()
    rows = []
    for task in tasks:
        for tokens in (sampled[id] for id in task.ids):
            token_ids = torch.tensor(task.prompt + [token.token_id for token in tokens])
            logprobs = torch.tensor([token.logprob for token in tokens])
            routing = np.concatenate([token.routed_experts for token in tokens])
            rows.append(Row(token_ids, logprobs, torch.from_numpy(routing)))
    return rows


@torch.no_grad()
def gaps(model: Any, row: Row) -> Tensor:
    logits = model(row.token_ids[None, :-1], logits_to_keep=TOKENS).logits[0].float()
    return (logits.log_softmax(-1)[range(TOKENS), row.token_ids[-TOKENS:]] - row.logprobs).abs()


def replayed_gaps(model: Any, row: Row) -> Tensor:
    with replay_routing(model, row.routed_experts[None]):
        return gaps(model, row)


def main() -> None:
    disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        rows = sample(folder)
        for dtype in ("bfloat16", "float32"):
            trainer = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            for name, measure in (("without", gaps), ("with", replayed_gaps)):
                found = torch.cat([measure(trainer, row) for row in rows])
                print(
                    f"a trainer in {dtype}, {name} replay, {len(found)} tokens: "
                    f"mean gap {found.mean():.2g}, largest {found.max():.2g}"
                )


if __name__ == "__main__":
    main()
