"""vLLM's `AsyncLLM`, on an event loop of its own, behind the backend protocol."""

import asyncio
import contextlib
import hashlib
import itertools
import math
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from vllm import AsyncEngineArgs
from vllm import SamplingParams as VllmSamplingParams
from vllm.config import StructuredOutputsConfig
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from deployments.backends.base import (
    NOT_FINITE,
    EngineSpec,
    Generation,
    Result,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
    Task,
    Token,
)
from deployments.backends.vllm import Options
from deployments.backends.vllm.arguments import cpu_environment, engine_arguments
from deployments.backends.vllm.folders import AdapterFolders
from deployments.backends.vllm.images import ImagePrompts
from deployments.backends.vllm.private_api import TEMPERED, logger_into
from rollgraph.protocol.options import UnknownKey
from weights.adapter import Adapter, LoraLayer, VersionKey
from weights.model.info import SetupError

POLL_S = 0.02


class VllmBackend:
    """Owns vLLM's engine, the thread of its event loop, and a request for each sample."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        arguments = _checked(engine_arguments(spec, options), spec)
        if not spec.gpus:
            os.environ.update(cpu_environment(spec, options))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._stats = {"prompt_tokens": 0, "cached_tokens": 0, "computed_tokens": 0}
        self._llm: Any = self._wait(_start(arguments, logger_into(self._stats)))
        self._wait(self._llm.collective_rpc("report_tempered_logprobs"))
        self._processed = spec.logprobs_mode != "raw"
        self.dtype = str(self._llm.model_config.dtype).removeprefix("torch.")
        self._folders, self._numbers = AdapterFolders(), itertools.count(1)
        self._adapters: dict[VersionKey, LoRARequest] = {}
        self._requests: dict[int, tuple[asyncio.Task[None], VersionKey]] = {}  # the loop's own
        self._live: set[int] = set()  # the calling thread's own
        self._cleanups: set[asyncio.Task[None]] = set()
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._max_logprobs = options.max_logprobs
        self._images = ImagePrompts(spec.model)
        self._model, self._asleep = spec.model, False
        self._folder: Path | None = None
        # On the CPU, a request with no adapter silently gets that of another in its batch.
        self._base = None if spec.gpus else self._register(_zero_adapter(self._llm.model_config))

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> None:
        self._adapters[version] = self._register(adapter)

    def unload_adapter(self, version: VersionKey) -> None:
        self._loop.call_soon_threadsafe(self._start_unload, version, self._adapters.pop(version))

    def load_weights(self, folder: Path | None) -> None:
        self._wait(self._settled())
        if self._asleep:
            self._wait(self._llm.wake_up())
        if folder != self._folder:  # it forgets the adapters, and reads each again when it is used
            where = {"weights_path": str(folder or self._model.folder())}
            self._wait(self._llm.collective_rpc("reload_weights", kwargs=where))
        self._wait(self._llm.reset_encoder_cache())
        if not self.reset_prefix_cache():
            raise RuntimeError("vLLM kept the prefixes of the earlier weights")
        self._folder, self._asleep = folder, False

    def sleep(self) -> None:
        self._wait(self._settled())
        self._wait(self._llm.sleep(level=1))  # level 2 would discard the adapters' buffers too
        self._asleep = True

    def add(self, task: Task) -> None:
        lora = self._adapters[task.version] if task.version.number else self._base
        if isinstance(task, Scoring):
            runs = {task.id: partial(self._score, task, lora)}
        else:  # a request each, since with `n` their seeds would overlap other groups'
            runs = {one.id: partial(self._generate, task, one, lora) for one in task.samples}
        self._live.update(runs)
        self._loop.call_soon_threadsafe(self._start_requests, runs, task.version)

    def abort(self, ids: set[int]) -> None:
        self._live -= ids
        self._loop.call_soon_threadsafe(self._cancel, set(ids))

    def step(self) -> list[Result]:
        results = []
        with contextlib.suppress(queue.Empty):
            results.append(self._results.get(timeout=POLL_S))
            while True:
                results.append(self._results.get_nowait())
        self.check()
        self._live -= {r.id for r in results if r.finish}
        return results

    def reset_prefix_cache(self) -> bool:
        return bool(self._wait(self._llm.reset_prefix_cache()))

    def check(self) -> None:
        if self._llm.errored:
            raise RuntimeError("vLLM's engine is dead")

    def stats(self) -> dict[str, int]:
        # vLLM says nothing once it is idle, so its last word on the cache would stand.
        return self._stats | ({} if self._live else {"cache_tokens_used": 0})

    def close(self) -> None:
        self._llm.shutdown()
        self._folders.close()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _settled(self) -> None:
        """Aborts and unloads end on the loop, a little after they are asked for."""
        tasks = [task for task, _ in self._requests.values()]
        await asyncio.gather(*tasks, *self._cleanups, return_exceptions=True)

    def _register(self, adapter: Adapter) -> LoRARequest:
        """vLLM keys weights by id, and its prefix cache by name and path: all three are new."""
        number = next(self._numbers)
        request = LoRARequest(f"v{number}", number, self._folders.write(number, adapter))
        try:
            # Now, when a failure is an exception. Inside a step it would kill the engine.
            self._wait(self._llm.add_lora(request))
        except Exception:
            self._folders.remove(number)
            raise
        return request

    def _start_unload(self, version: VersionKey, lora: LoRARequest) -> None:
        users = [task for task, used in self._requests.values() if used == version]

        async def unload() -> None:
            # A request that is still being aborted would kill the engine without its folder.
            await asyncio.gather(*users, return_exceptions=True)
            with contextlib.suppress(Exception):  # a dead engine is reported by `check`
                await self._llm.remove_lora(lora.lora_int_id)
                self._folders.remove(lora.lora_int_id)

        self._cleanups.add(cleanup := self._loop.create_task(unload()))
        cleanup.add_done_callback(self._cleanups.discard)

    def _start_requests(
        self, runs: Mapping[int, Callable[[], Coroutine[Any, Any, None]]], version: VersionKey
    ) -> None:
        for id, run in runs.items():
            task = self._loop.create_task(run())
            self._requests[id] = task, version
            task.add_done_callback(partial(self._request_ended, id))

    def _request_ended(self, id: int, task: asyncio.Task[None]) -> None:
        del self._requests[id]
        if not task.cancelled() and (error := task.exception()):
            self._results.put(SampleError(id, f"vLLM: {error.__cause__ or error}"))

    def _cancel(self, ids: set[int]) -> None:
        for id in ids & self._requests.keys():
            self._requests[id][0].cancel()

    async def _generate(self, task: Generation, sample: Sample, lora: LoRARequest | None) -> None:
        sampling = task.sampling
        count = len(sample.token_ids)
        grammar = sampling.grammar
        needs_all = sampling.mask and sampling.temperature  # a mask is read off the top logprobs
        top = self._max_logprobs if needs_all else sampling.top_logprobs
        params = VllmSamplingParams(
            max_tokens=sampling.max_tokens - count,
            min_tokens=max(0, sampling.min_tokens - count),
            ignore_eos=True,
            stop_token_ids=sorted(sampling.end_token_ids),
            logit_bias=dict(sampling.logit_bias) or None,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            temperature=sampling.temperature,
            min_p=sampling.min_p,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            seed=_seed(sample.seed, count) if sampling.seeded else None,
            structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            logprobs=top + 1 if top or not sampling.is_tempered else 0,  # one is TEMPERED
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        outputs = self._outputs(sample.id, task.prompt + sample.token_ids, task, params, lora)
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                [part] = output.outputs
                for token_id, table in zip(part.token_ids, part.logprobs or [], strict=True):
                    count += 1
                    finish = sampling.finish(token_id, count)
                    tempered = table.pop(TEMPERED, None)
                    token = _token(sample.id, token_id, table, sampling.top_logprobs, finish)
                    if isinstance(token, Token):
                        self._describe_draw(token, sampling, table, tempered)
                    self._results.put(token)
                    if finish:
                        return
        raise RuntimeError("it ended the request early")

    def _describe_draw(
        self, token: Token, sampling: SamplingParams, table: Mapping[int, Any], tempered: Any
    ) -> None:
        token.temperature = sampling.divisor
        if not sampling.is_tempered:
            certain = self._processed and token.logprob == 0
            token.note_tempered(tempered and tempered.logprob, certain)
        if sampling.mask:
            token.mask = _mask(table) if sampling.temperature else [token.token_id]

    async def _score(self, task: Scoring, lora: LoRARequest | None) -> None:
        params = VllmSamplingParams(
            max_tokens=1, temperature=0, prompt_logprobs=task.top_logprobs, detokenize=False
        )
        parts = self._outputs(task.id, task.token_ids, task, params, lora)
        outputs = [output async for output in parts]
        tables, last = outputs[-1].prompt_logprobs, len(task.token_ids) - 1
        for at in range(task.start, last + 1):
            token_id, finish = task.token_ids[at], "length" if at == last else None
            self._results.put(_token(task.id, token_id, tables[at], task.top_logprobs, finish))

    async def _outputs(
        self,
        id: int,
        prompt: list[int],
        task: Task,
        params: VllmSamplingParams,
        lora: LoRARequest | None,
    ) -> AsyncGenerator[Any, None]:
        """Closing this aborts the request."""
        plain = hashlib.sha256(ascii(task.salt).encode()).hexdigest() if task.salt else None
        given = {"prompt_token_ids": prompt, "cache_salt": plain}
        rendered = await self._images.render(self._llm.renderer, given, task.image_inputs)
        outputs = self._llm.generate(rendered, params, str(id), lora_request=lora)
        async with contextlib.aclosing(outputs):
            output = await anext(outputs)
            self._stats["prompt_tokens"] += len(prompt)
            self._stats["cached_tokens"] += output.num_cached_tokens or 0
            self._stats["computed_tokens"] += len(prompt) - (output.num_cached_tokens or 0)
            yield output
            async for output in outputs:
                self._stats["computed_tokens"] += len(output.outputs[0].token_ids)
                yield output


async def _start(arguments: dict[str, Any], stat_logger: Any) -> Any:
    try:
        grammars = StructuredOutputsConfig(backend="guidance")  # as on the other backends
        engine = AsyncEngineArgs(**arguments, structured_outputs_config=grammars)
        return AsyncLLM.from_engine_args(engine, stat_loggers=[stat_logger])
    except ValueError as error:
        raise SetupError(f"vLLM refused its arguments: {error}") from error


def _checked(arguments: dict[str, Any], spec: EngineSpec) -> dict[str, Any]:
    known = [field.name for field in fields(AsyncEngineArgs)]
    for name in arguments:
        if name not in known:
            raise SetupError(f"engine.{name}: {UnknownKey(name, known)}")
    if current_platform.is_cpu() == bool(spec.gpus):
        built, needs = ("the CPU", "0") if spec.gpus else ("GPUs", "1 or more")
        raise SetupError(f"this vLLM is built for {built}, so the pool needs num_gpus: {needs}")
    return arguments


def _zero_adapter(config: Any) -> Adapter:
    text = config.hf_text_config
    a = np.zeros((1, text.num_attention_heads * config.get_head_size()), np.float32)
    b = np.zeros((text.hidden_size, 1), np.float32)
    decoder = "model" if text is config.hf_config else "model.text_model"
    return {f"{decoder}.layers.0.self_attn.o_proj": LoraLayer(a, b, 1.0)}


def _seed(seed: int, offset: int) -> int:
    """A continuation needs a seed of its own, or it would replay the noise that was used."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=7).digest())


def _token(id: int, token_id: int, table: Mapping[int, Any], top: int, finish: Any) -> Result:
    logprob = table[token_id].logprob
    if not math.isfinite(logprob):
        return SampleError(id, NOT_FINITE)
    token = Token(id, token_id, logprob, finish=finish)
    if top:
        possible = [(t, entry.logprob) for t, entry in table.items() if entry.logprob > -math.inf]
        possible = sorted(possible, key=lambda pair: -pair[1])[:top]
        token.top_token_ids = [other for other, _ in possible]
        token.top_logprobs = [value for _, value in possible]
        # vLLM ranks an entry of the top list by its column, which the worker may have moved.
        ahead = sum(value > logprob for value in token.top_logprobs)
        token.rank = ahead + 1 if ahead < top else table[token_id].rank
    return token


def _mask(table: Mapping[int, Any]) -> list[int]:
    """vLLM's own masks need a GPU, and then refuse every request that has no top_k."""
    possible = sorted(token for token, entry in table.items() if entry.logprob > -math.inf)
    if len(possible) == len(table):
        raise RuntimeError("so many tokens tie that the sampling mask is over max_logprobs")
    return possible
