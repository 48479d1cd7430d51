"""How far sampled logprobs are from transformers + peft in float32: python -m benchmarks.gap

An engine samples answers under an adapter, and the reference scores the same tokens.
"""

import argparse
import os
from typing import get_args

import torch
from transformers import AutoTokenizer

from benchmarks.ties import run
from benchmarks.workload import MODEL, adapted_model
from deployments.backends import AUTO, BACKENDS
from deployments.backends.base import Dtype, EngineSpec, Generation, Sample, SamplingParams
from rollgraph.export import adapters
from rollgraph.protocol import tensors
from weights.adapter import VersionKey
from weights.model.describe import describe
from weights.validate.lora import LoraChecker

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train covers 120 km in 90 minutes. How fast does it go?",
    "Tell me a short story about a fox.",
)
N, TOKENS = 4, 64
VERSION = VersionKey("default", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=AUTO, default="torch")
    parser.add_argument("--dtype", choices=get_args(Dtype), default="bfloat16")
    parser.add_argument("--gpus", type=int, default=0)
    args = parser.parse_args()

    info = describe(MODEL, MODEL, None, 512)
    spec = EngineSpec(info, args.dtype, cpus=os.cpu_count() or 1, gpus=args.gpus)
    engine = BACKENDS[args.backend]().engine()(spec)
    reference = adapted_model()
    config, buffer = adapters.export(reference)
    engine.load_adapter(VERSION, LoraChecker(info).check(config, tensors.unpack(buffer)[0])[1])

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tasks = []
    for number, question in enumerate(QUESTIONS):
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        samples = [Sample(id, id) for id in range(number * N, number * N + N)]
        sampling = SamplingParams(max_tokens=TOKENS, seeded=True)
        tasks.append(Generation(VERSION, tokenizer.encode(str(text)), sampling, samples))
    sampled = run(engine, tasks)
    engine.close()

    parts = []
    for task in tasks:
        for id in task.ids:
            output = [token.token_id for token in sampled[id]]
            with torch.no_grad():
                logits = reference(torch.tensor([task.prompt + output])).logits
            true = logits[0, -TOKENS - 1 : -1].log_softmax(-1)[range(TOKENS), output]
            parts.append(true - torch.tensor([token.logprob for token in sampled[id]]))
    gaps = torch.cat(parts).abs()
    print(
        f"{args.backend} in {engine.dtype}, {len(gaps)} tokens: "
        f"mean gap {gaps.mean():.2g}, largest {gaps.max():.2g}"
    )


if __name__ == "__main__":
    main()
