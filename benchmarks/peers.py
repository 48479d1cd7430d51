"""Ways to generate a batch's rollouts. Each yields a function that returns the token count."""

import asyncio
import contextlib
import itertools
import os
import random
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch

import rollgraph
from benchmarks.workload import MODEL, NEW_TOKENS, Batch, N, adapted_model
from deployments.backends import pytorch, vllm
from deployments.backends.base import EngineSpec, Generation, Sample, Sampling, Token
from deployments.backends.pytorch.device import keep_freed_memory
from deployments.backends.vllm.arguments import cpu_environment, engine_arguments
from rollgraph import _adapters, _tensors
from weights.adapter import VersionKey
from weights.base_model import describe
from weights.lora import LoraChecker

Generate = Callable[[Batch], int]


@contextlib.contextmanager
def transformers_peft() -> Iterator[Generate]:
    """Tuned: a bfloat16 adapter, our allocator settings, and not even asked for logprobs."""
    keep_freed_memory()
    model = adapted_model(float32_adapter=False)

    @torch.inference_mode()
    def generate(batch: Batch) -> int:
        width = max(map(len, batch))
        output = model.generate(
            input_ids=torch.tensor([[0] * (width - len(p)) + p for p in batch]),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in batch]),
            do_sample=True,
            top_k=0,
            num_return_sequences=N,
            max_new_tokens=NEW_TOKENS,
            min_new_tokens=NEW_TOKENS,
        )
        return int(output[:, width:].numel())

    yield generate


@contextlib.contextmanager
def torch_alone() -> Iterator[Generate]:
    """Our torch backend, called directly."""
    model, version = describe(MODEL, MODEL, None, None), VersionKey("default", 1)
    spec = EngineSpec(model, "bfloat16", cpus=os.cpu_count() or 1)
    config, buffer = _adapters.export(adapted_model())
    _, adapter = LoraChecker(model).check(config, _tensors.unpack(buffer)[0])
    ids = itertools.count()
    with contextlib.closing(pytorch.Options().engine()(spec)) as running:
        running.load_adapter(version, adapter)

        def generate(batch: Batch) -> int:
            for prompt in batch:
                samples = [Sample(next(ids), random.getrandbits(64)) for _ in range(N)]
                running.add(Generation(version, prompt, Sampling(max_tokens=NEW_TOKENS), samples))
            tokens = 0
            while tokens < len(batch) * N * NEW_TOKENS:
                results = running.step()
                assert all(isinstance(result, Token) for result in results)
                tokens += len(results)
            return tokens

        yield generate


@contextlib.contextmanager
def vllm_alone() -> Iterator[Generate]:
    """`AsyncLLM` with the arguments that a pool gives it, and none of our code in between."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    spec = EngineSpec(describe(MODEL, MODEL, None, None), "bfloat16", cpus=os.cpu_count() or 1)
    os.environ.update(cpu_environment(spec, vllm.Options()), VLLM_LOGGING_LEVEL="ERROR")
    arguments = AsyncEngineArgs(**engine_arguments(spec, vllm.Options()))
    final = {"output_kind": RequestOutputKind.FINAL_ONLY, "detokenize": False}
    params = SamplingParams(n=N, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, **final)

    async def start() -> Any:
        return AsyncLLM.from_engine_args(arguments)

    async def group(prompt: list[int]) -> int:
        [rendered] = await llm.renderer.render_cmpl_async([{"prompt_token_ids": prompt}])
        outputs = llm.generate(rendered, params, uuid.uuid4().hex, lora_request=lora)
        return sum([len(part.token_ids) async for output in outputs for part in output.outputs])

    async def generate(batch: Batch) -> int:
        return sum(await asyncio.gather(*map(group, batch)))

    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as loop:
        adapted_model().save_pretrained(folder)
        llm, lora = loop.run(start()), LoRARequest("adapter", 1, folder)
        try:
            yield lambda batch: loop.run(generate(batch))
        finally:
            llm.shutdown()


@contextlib.contextmanager
def graph(url: str) -> Iterator[Generate]:
    """The whole graph: client, HTTP proxy, ingress, router and replica."""
    with rollgraph.connect(url) as client:
        client.publish(adapted_model())

        def generate(batch: Batch) -> int:
            groups = client.generate(batch, n=N, max_tokens=NEW_TOKENS, ignore_eos=True)
            return sum(len(rollout.logprobs) for group in groups for rollout in group.rollouts)

        yield generate
