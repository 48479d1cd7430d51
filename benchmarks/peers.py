"""Ways to generate a workload's rollouts."""

import asyncio
import contextlib
import itertools
import os
import random
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
import torch

from benchmarks.workload import (
    DTYPE,
    DTYPE_NAME,
    MODEL,
    Batch,
    Complete,
    Request,
    adapted_model,
    base_model,
)
from deployments.backends import pytorch, vllm
from deployments.backends.base import EngineSpec, Generation, Sample, SamplingParams, Token
from deployments.backends.pytorch.cpu import library
from deployments.backends.pytorch.cpu.linear import KernelProjection
from deployments.backends.pytorch.linear import AdapterRuns, Projection, replace_linears
from deployments.backends.vllm.arguments import cpu_environment, engine_arguments
from rollgraph.export import adapters
from rollgraph.process.memory import keep_freed_memory
from rollgraph.protocol import tensors
from weights.adapter import VersionKey
from weights.model.describe import describe
from weights.validate.lora import LoraChecker

MAX_SEQUENCES, CACHE_GB = 256, 4  # for every engine: enough to run a whole step at once


@contextlib.contextmanager
def over_http(url: str, model: str) -> Iterator[Complete]:
    """The completions route, which the graph and `vllm serve` both have."""
    tls = httpx.create_ssl_context()  # slow, and each client would make one

    async def complete(request: Request) -> Batch:
        body = {"model": model, "prompt": request.prompts, "n": request.n, "temperature": 1}
        body |= {"max_tokens": request.max_tokens, "ignore_eos": request.ignore_eos}
        body |= {"logprobs": 0, "return_token_ids": True}
        async with httpx.AsyncClient(timeout=3600, verify=tls) as http:
            reply = await http.post(f"{url}/v1/completions", json=body)
        if reply.is_error:  # httpx's own error cannot leave a peer's process
            raise RuntimeError(f"{url} answered {reply.status_code}: {reply.text}")
        choices = reply.json()["choices"]
        assert all(len(c["logprobs"]["token_logprobs"]) == len(c["token_ids"]) for c in choices)
        return [choice["token_ids"] for choice in choices]

    yield complete


@contextlib.contextmanager
def transformers_peft(source: str) -> Iterator[Complete]:
    """Tuned: an adapter in the model's type, our allocator settings, and no logprobs."""
    keep_freed_memory()
    model = adapted_model(source, float32_adapter=False)
    eos = model.config.eos_token_id

    @torch.inference_mode()
    def generate(request: Request) -> Batch:
        batch, width = request.prompts, max(map(len, request.prompts))
        outputs = model.generate(
            input_ids=torch.tensor([[0] * (width - len(p)) + p for p in batch]),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in batch]),
            do_sample=True,
            top_k=0,
            num_return_sequences=request.n,
            max_new_tokens=request.max_tokens,
            min_new_tokens=request.max_tokens if request.ignore_eos else 0,
        )[:, width:].tolist()
        return [out[: out.index(eos) + 1] if eos in out else out for out in outputs]

    yield _batching(generate)


@contextlib.contextmanager
def torch_alone(source: str = MODEL, **options: Any) -> Iterator[Complete]:
    """Our torch backend, called directly."""
    model, version = describe(source, source, None, None), VersionKey("default", 1)
    spec = EngineSpec(model, DTYPE_NAME, max_sequences=MAX_SEQUENCES, cpus=os.cpu_count() or 1)
    config, buffer = adapters.export(adapted_model(source))
    _, adapter = LoraChecker(model).check(config, tensors.unpack(buffer)[0])
    ids = itertools.count()
    with contextlib.closing(pytorch.Options(cache_gb=CACHE_GB, **options).engine()(spec)) as engine:
        engine.load_adapter(version, adapter)

        def generate(request: Request) -> Batch:
            ends = frozenset() if request.ignore_eos else model.end_token_ids
            sampling = SamplingParams(max_tokens=request.max_tokens, end_token_ids=ends)
            outputs: dict[int, list[int]] = {}
            for prompt in request.prompts:
                rng = random.Random(str(prompt))  # so that two settings sample the same tokens
                samples = [Sample(next(ids), rng.getrandbits(64)) for _ in range(request.n)]
                engine.add(Generation(version, prompt, sampling, samples))
                outputs |= {sample.id: [] for sample in samples}
            unfinished = len(outputs)
            while unfinished:
                for token in engine.step():
                    assert isinstance(token, Token)
                    outputs[token.id].append(token.token_id)
                    unfinished -= bool(token.finish)
            return list(outputs.values())

        yield _batching(generate)


@contextlib.contextmanager
def products_alone(source: str) -> Iterator[Complete]:
    """The limit: the base model's matrix products, as the engine does them, and nothing else."""
    keep_freed_memory()
    model = base_model(source).requires_grad_(False)
    widths = {n: m.in_features for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    kernels = library.for_this_cpu() if torch.float32 == DTYPE else None
    make = partial(KernelProjection, kernels) if kernels else Projection
    products = replace_linears(model, AdapterRuns(), make)

    @torch.inference_mode()
    def step(rows: int, sampled: int) -> None:
        inputs = {width: torch.ones(rows, width, dtype=DTYPE) for width in set(widths.values())}
        for product in products:
            name = next(iter(product.widths))
            product(inputs[widths[name]][: sampled if name == "lm_head" else rows])

    def generate(request: Request) -> Batch:
        samples = len(request.prompts) * request.n
        step(sum(map(len, request.prompts)), len(request.prompts))
        for _ in range(request.max_tokens - 1):
            step(samples, samples)
        return [[0] * request.max_tokens] * samples

    yield _batching(generate)


@contextlib.contextmanager
def vllm_alone(source: str) -> Iterator[Complete]:
    """`AsyncLLM` with the arguments that a pool gives it, and none of our code in between."""
    from vllm import AsyncEngineArgs
    from vllm import SamplingParams as VllmSamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    spec = EngineSpec(describe(source, source, None, None), DTYPE_NAME, cpus=os.cpu_count() or 1)
    os.environ.update(cpu_environment(spec, vllm.Options()), VLLM_LOGGING_LEVEL="ERROR")
    # With masks on, vLLM refuses a request that has no `top_k`.
    arguments = engine_arguments(spec, vllm.Options()) | {"return_sampling_mask": False}
    final = {"output_kind": RequestOutputKind.FINAL_ONLY, "detokenize": False, "logprobs": 0}

    async def start() -> Any:
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        await llm.collective_rpc("tune_for_cpu")  # as a pool does
        return llm

    async def group(prompt: list[int], request: Request) -> Batch:
        params = VllmSamplingParams(
            n=request.n, max_tokens=request.max_tokens, ignore_eos=request.ignore_eos, **final
        )
        [rendered] = await llm.renderer.render_cmpl_async([{"prompt_token_ids": prompt}])
        outputs = llm.generate(rendered, params, uuid.uuid4().hex, lora_request=lora)
        return [list(part.token_ids) async for output in outputs for part in output.outputs]

    async def complete(request: Request) -> Batch:
        groups = await asyncio.gather(*(group(prompt, request) for prompt in request.prompts))
        return list(itertools.chain(*groups))

    with tempfile.TemporaryDirectory() as folder:
        adapted_model(source).save_pretrained(folder)
        llm = asyncio.get_event_loop().run_until_complete(start())
        lora = LoRARequest("adapter", 1, folder)
        try:
            yield complete
        finally:
            llm.shutdown()


def _batching(generate: Callable[[Request], Batch]) -> Complete:
    """For a peer with no queue: requests that are made together run as one batch."""
    gathered: list[tuple[Request, asyncio.Future[Batch]]] = []

    def run() -> None:
        batch, gathered[:] = list(gathered), []
        prompts = [prompt for request, _ in batch for prompt in request.prompts]
        try:
            outputs = iter(generate(replace(batch[0][0], prompts=prompts)))
        except Exception as error:
            return batch[0][1].set_exception(error)
        for request, future in batch:
            future.set_result([next(outputs) for _ in request.prompts * request.n])

    async def complete(request: Request) -> Batch:
        loop = asyncio.get_running_loop()
        if not gathered:
            loop.call_later(0.005, run)
        gathered.append((request, future := loop.create_future()))
        return await future

    return complete
