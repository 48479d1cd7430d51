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
from collections.abc import Coroutine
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
    Scoring,
    Task,
)
from deployments.backends.proof import Unproven
from deployments.backends.scratch import scratch_folder
from deployments.backends.vllm import Options
from deployments.backends.vllm.arguments import cpu_environment, engine_arguments
from deployments.backends.vllm.checkpoint import Checkpoints
from deployments.backends.vllm.folders import AdapterFolders, names_in_file
from deployments.backends.vllm.images import ImagePrompts
from deployments.backends.vllm.startup import ErrorLog, check_arguments, start
from deployments.backends.vllm.tokens import (
    Reader,
    SampleReader,
    ScoreReader,
    sampling_params,
    scoring_params,
)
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
        self._readers: dict[str, Reader] = {}  # the loop's own, by the name of their request
        self._results: queue.SimpleQueue[list[Result]] = queue.SimpleQueue()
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
        self._live.update(task.ids)
        self._loop.call_soon_threadsafe(self._start_requests, task, lora)

    def abort(self, ids: set[int]) -> None:
        self._live -= ids
        self._loop.call_soon_threadsafe(self._cancel, set(ids))

    def step(self) -> list[Result]:
        results: list[Result] = []
        with contextlib.suppress(queue.Empty):
            results += self._results.get(timeout=POLL_S)
        while not self._results.empty():
            results += self._results.get()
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
        work = start(arguments, spec, self._log, self._stats, self._readers, self._results.put)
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

    def _start_requests(self, task: Task, lora: LoRARequest | None) -> None:
        """A request for each sample, since with `n` their seeds would overlap other groups'."""
        runs = (
            [self._score(task, lora)]
            if isinstance(task, Scoring)
            else [self._generate(task, sample, lora) for sample in task.samples]
        )
        for id, run in zip(task.ids, runs, strict=True):
            request = self._loop.create_task(run)
            self._requests[id] = request, task.version
            request.add_done_callback(partial(self._request_ended, id))

    def _request_ended(self, id: int, request: asyncio.Task[None]) -> None:
        del self._requests[id]
        self._readers.pop(str(id), None)
        if not request.cancelled() and (error := request.exception()):
            self._results.put([SampleError(id, f"vLLM: {error.__cause__ or error}")])

    def _cancel(self, ids: set[int]) -> None:
        for id in ids & self._requests.keys():
            self._requests[id][0].cancel()

    async def _generate(self, task: Generation, sample: Sample, lora: LoRARequest | None) -> None:
        self._readers[str(sample.id)] = SampleReader(task, sample, self._processed, self._stats)
        prompt = task.prompt + sample.token_ids
        await self._run(str(sample.id), prompt, task, sampling_params(task, sample), lora)

    async def _score(self, task: Scoring, lora: LoRARequest | None) -> None:
        self._readers[str(task.id)] = ScoreReader(task, self._stats)
        await self._run(str(task.id), task.token_ids, task, scoring_params(task), lora)

    async def _run(
        self,
        name: str,
        prompt: list[int],
        task: Task,
        params: VllmSamplingParams,
        lora: LoRARequest | None,
    ) -> None:
        """Lasts as long as the request, and aborts it if cancelled. Its reader gets the tokens."""
        plain = hashlib.sha256(ascii(task.salt).encode()).hexdigest() if task.salt else None
        given = {"prompt_token_ids": prompt, "cache_salt": plain}
        rendered = await self._images.render(self._llm.renderer, given, task.image_inputs)
        async for _ in self._llm.generate(rendered, params, name, lora_request=lora):
            pass
        if not self._readers[name].ended:
            raise RuntimeError("it ended the request early")
