"""vLLM's `AsyncLLM`, on an event loop of its own, behind the backend protocol."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import itertools
import os
import queue
import shutil
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import SamplingParams as VllmSamplingParams
from vllm.lora.request import LoRARequest

from deployments.backends.base import (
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
from deployments.backends.proof import Unproven
from deployments.backends.scratch import scratch_folder
from deployments.backends.vllm import Options
from deployments.backends.vllm.arguments import cpu_environment, engine_arguments
from deployments.backends.vllm.checkpoint import Checkpoints
from deployments.backends.vllm.folders import AdapterFolders, names_in_file
from deployments.backends.vllm.images import ImagePrompts
from deployments.backends.vllm.private_api import TEMPERED, Routes, logger_into, take_routing
from deployments.backends.vllm.startup import ErrorLog, check_arguments, start
from deployments.backends.vllm.tokens import masks_from, sampling_params, token_from
from rollgraph.process import progress
from weights.adapter import Adapter, ExpertsLora, SavedRows, VersionKey
from weights.model.info import SetupError

POLL_S = 0.02
RELOAD_GAP = 0.05  # the mean change of logprobs that a GPU's unordered sums can explain


class VllmBackend:
    """Owns vLLM's engine, the thread of its event loop, and a request for each sample."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        arguments = engine_arguments(spec, options)
        check_arguments(arguments, spec)
        if not spec.gpus:
            os.environ.update(cpu_environment(spec, options))
        self._scratch = scratch_folder()
        self._log = ErrorLog(self._scratch)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._stats = {"prompt_tokens": 0, "cached_tokens": 0, "computed_tokens": 0}
        try:
            self._llm = self._start(arguments, spec)
        except Exception:
            self._release()
            raise
        try:
            room = self._llm.model_config.max_model_len
            self.max_model_len = spec.context_within(room, "give vLLM more memory")
        except SetupError:
            self.close()
            raise
        self._processed = spec.logprobs_mode != "raw"
        self.device = str(self._llm.vllm_config.device_config.device_type)
        self.dtype = str(self._llm.model_config.dtype).removeprefix("torch.")
        self._folders = AdapterFolders(self._scratch)
        self._numbers = itertools.count(1)
        self._adapters: dict[VersionKey, LoRARequest | None] = {}  # None for an empty one
        self._requests: dict[int, tuple[asyncio.Task[None], VersionKey]] = {}  # the loop's own
        self._live: set[int] = set()  # the calling thread's own
        self._cleanups: set[asyncio.Task[None]] = set()
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._images = ImagePrompts(spec.model)
        self._checkpoints = Checkpoints(spec.model)
        self._asleep = False
        self._rehearsed = False
        self._folder: Path | None = None

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> set[str]:
        names = {
            module: names_in_file(module, layer)[0]
            for module, layer in adapter.items()
            if not isinstance(layer, SavedRows)
        }
        if not names:
            self._adapters[version] = None
            return set()
        # vLLM keys weights by id, and its prefix cache by name and path: all three are new.
        number = next(self._numbers)
        path = self._folders.write(number, adapter)
        request: dict[str, Any] = {
            "lora_name": f"v{number}",
            "lora_int_id": number,
            "lora_path": path,
            "is_3d_lora_weight": any(isinstance(x, ExpertsLora) for x in adapter.values()),
        }
        try:
            # Now, when a failure is an exception. Inside a step it would kill the engine.
            applied = self._ask_workers("add_and_read_lora", request, names)
        except Exception:
            self._folders.remove(number)
            self.check()
            self._log.clear()
            raise
        self._adapters[version] = LoRARequest(**request)
        return applied

    def unload_adapter(self, version: VersionKey) -> None:
        if lora := self._adapters.pop(version):
            self._loop.call_soon_threadsafe(self._start_unload, version, lora)

    def load_weights(self, folder: Path | None) -> None:
        self._wait(self._settled())
        if self._asleep:
            self._wait(self._llm.wake_up())
        if folder != self._folder:
            if not self._rehearsed:
                self._rehearse_reload()
            self._reload(folder)
        self._wait(self._llm.reset_encoder_cache())
        if not self.reset_prefix_cache():
            raise RuntimeError("vLLM kept the prefixes of the earlier weights")
        self._folder, self._asleep = folder, False

    def sleep(self) -> None:
        self._wait(self._settled())
        self._wait(self._llm.sleep(level=1))  # level 2 would discard the adapters' buffers too
        self._asleep = True

    def add(self, task: Task) -> None:
        lora = self._adapters[task.version] if task.version.number else None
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
            raise RuntimeError(f"vLLM's engine is dead: {self._log.cause() or 'it was killed'}")

    def stats(self) -> dict[str, int]:
        # vLLM says nothing once it is idle, so its last word on the cache would stand.
        return self._stats | ({} if self._live else {"cache_tokens_used": 0})

    def close(self) -> None:
        self._llm.shutdown()
        self._release()

    def _start(self, arguments: dict[str, Any], spec: EngineSpec) -> Any:
        work = start(arguments, spec, self._log, logger_into(self._stats))
        starting = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not concurrent.futures.wait([starting], timeout=0.5).done:
            if self._log.has_loaded_weights():
                progress.say("compiling vLLM's kernels, and sizing its cache")
        return starting.result()

    def _release(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _settled(self) -> None:
        """Aborts and unloads end on the loop, a little after they are asked for."""
        tasks = [task for task, _ in self._requests.values()]
        await asyncio.gather(*tasks, *self._cleanups, return_exceptions=True)

    def _reload(self, folder: Path | None) -> None:
        sources = self._checkpoints.sources(folder)
        self._checkpoints.require_taken(sources, self._ask_workers("reload_from", sources))

    def _rehearse_reload(self) -> None:
        """A reload runs other code of vLLM's than a start, so it must first give the same model."""
        before = self._wait(self._some_logprobs())
        self._reload(None)
        gap = np.abs(self._wait(self._some_logprobs()) - before).mean()
        if not gap <= RELOAD_GAP:
            raise Unproven(
                f"vLLM cannot change this model's weights: loading the same ones again moved "
                f"its logprobs by {gap:.3g}. The torch backend can"
            )
        self._rehearsed = True

    async def _some_logprobs(self) -> NDArray[np.float64]:
        prompt = list(range(min(32, self._llm.model_config.max_model_len - 1)))
        params = VllmSamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        [rendered] = await self._llm.renderer.render_cmpl_async([{"prompt_token_ids": prompt}])
        outputs = [output async for output in self._llm.generate(rendered, params, "rehearsal")]
        tables = outputs[-1].prompt_logprobs
        return np.array([tables[token][token].logprob for token in prompt[1:]])

    def _ask_workers(self, method: str, *args: Any) -> set[str]:
        """The names that any worker answers with. Each may have only some layers or experts."""
        return set().union(*self._wait(self._llm.collective_rpc(method, args=args)))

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
        params = sampling_params(task, sample)
        routing = _Routing(len(task.prompt) + count) if sampling.routed_experts else None
        outputs = self._outputs(sample.id, task.prompt + sample.token_ids, task, params, lora)
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                [part] = output.outputs
                if routing:
                    routing.extend(take_routing(self._llm, output))
                draws = part.token_ids, part.logprobs or [], masks_from(sampling, part)
                for token_id, table, mask in zip(*draws, strict=True):
                    count += 1
                    finish = sampling.finish(token_id, count)
                    tempered = table.pop(TEMPERED, None)
                    token = token_from(sample.id, token_id, table, sampling.top_logprobs, finish)
                    if isinstance(token, Token):
                        self._describe_draw(token, sampling, tempered)
                        token.mask = mask
                        token.routed_experts = routing.for_next_token() if routing else None
                    self._results.put(token)
                    if finish:
                        return
        raise RuntimeError("it ended the request early")

    def _describe_draw(self, token: Token, sampling: SamplingParams, tempered: Any) -> None:
        token.temperature = sampling.divisor
        if not sampling.is_tempered:
            certain = self._processed and token.logprob == 0
            token.note_tempered(tempered and tempered.logprob, certain)

    async def _score(self, task: Scoring, lora: LoRARequest | None) -> None:
        params = VllmSamplingParams(
            max_tokens=1, temperature=0, prompt_logprobs=task.top_logprobs, detokenize=False
        )
        parts = self._outputs(task.id, task.token_ids, task, params, lora)
        outputs = [output async for output in parts]
        tables, last = outputs[-1].prompt_logprobs, len(task.token_ids) - 1
        for at in range(task.start, last + 1):
            token_id, finish = task.token_ids[at], "length" if at == last else None
            self._results.put(token_from(task.id, token_id, tables[at], task.top_logprobs, finish))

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


class _Routing:
    """Owns the rows of one sample's routing that no token has carried yet."""

    def __init__(self, prompt_length: int) -> None:
        self._rows: Routes | None = None
        self._due = prompt_length

    def extend(self, chunks: list[Routes]) -> None:
        if chunks:
            self._rows = np.concatenate(chunks if self._rows is None else [self._rows, *chunks])

    def for_next_token(self) -> Routes:
        if self._rows is None or len(self._rows) < self._due:
            raise RuntimeError("it gave a token without its routed experts")
        rows, self._rows = np.split(self._rows, [self._due])
        self._due = 1
        return rows
