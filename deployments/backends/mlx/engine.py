"""Continuous batching on mlx-lm. A batch has one adapter, so each version has a batch."""

import copy
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import ArraysCache

from deployments.backends.base import (
    EngineSpec,
    Generation,
    Prefill,
    Result,
    Sample,
    SampleError,
    Scoring,
    Task,
    Token,
)
from deployments.backends.grammar import Grammars
from deployments.backends.mlx import Options, twin
from deployments.backends.mlx.budget import GB, default_budget, longest_context
from deployments.backends.mlx.images import image_refusal, salted
from deployments.backends.mlx.model import Model
from deployments.backends.mlx.pipeline import FirstShard
from deployments.backends.mlx.routing import CachedRouting, Routing
from deployments.backends.mlx.sampler import Picks, Row, Sampler, normalized, tempered
from deployments.backends.mlx.scheduler import Chunks, Job, Lane, Scheduler
from weights.adapter import Adapter, VersionKey

BASE = VersionKey("", 0)
NO_ROUTING = "the mlx backend cannot report the routed experts of this model. Try backend: torch"


class MlxBackend:
    """Owns the model, and a lane for each loaded version."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        spec.model.refuse_remote_model("mlx")
        if options.cache_limit_gb is not None:
            mx.set_cache_limit(int(options.cache_limit_gb * GB))
        self._no_images = image_refusal(spec)
        if self._no_images:
            spec = replace(spec, model=replace(spec.model, vision=False))
        self._spec, self._options = spec, options
        self._findings = twin.prove(spec)
        model_class = FirstShard if spec.shards else Model
        self._model = model_class(spec, options.max_kv_size, self._findings.sites)
        self._sampler = Sampler(lambda: self._model.routing)
        self.device = "metal" if mx.metal.is_available() else "cpu"
        self.dtype = self._model.dtype
        self._grammars = Grammars(spec.model)
        self._lanes = {BASE: Lane({})}
        budget = int(options.cache_gb * GB) if options.cache_gb else default_budget()
        self.max_model_len = longest_context(spec, self._model.cache_size, budget)
        self._scheduler = Scheduler(self._model.cache_size, budget, spec.max_sequences)
        self._refused: dict[int, Result] = {}  # by id, until the next step
        counters = "prompt_tokens", "cached_tokens", "computed_tokens", "preemptions"
        self._stats = dict.fromkeys(counters, 0)

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> set[str]:
        lora = self._model.convert(adapter)
        self._lanes[version] = Lane(lora)
        return adapter.keys() & self._model.applied(lora)

    def unload_adapter(self, version: VersionKey) -> None:
        del self._lanes[version]

    def load_weights(self, folder: Path | None) -> None:
        self.sleep()  # first, so that there are never two copies
        self._model.load(folder)

    def sleep(self) -> None:
        self._lanes |= {version: Lane(lane.lora) for version, lane in self._lanes.items()}
        self._model.release()

    def add(self, task: Task) -> None:
        wants_routing = isinstance(task, Generation) and task.sampling.routed_experts
        if wants_routing and not self._findings.reports_routing:
            self._refused |= {id: SampleError(id, NO_ROUTING) for id in task.ids}
        elif task.image_inputs and self._no_images:
            self._refused |= {id: SampleError(id, self._no_images) for id in task.ids}
        else:
            lane = self._lanes[task.version if task.version.number else BASE]
            self._scheduler.add(lane, salted(task))

    def abort(self, ids: set[int]) -> None:
        lanes = list(self._lanes.values())
        self._refused = {id: error for id, error in self._refused.items() if id not in ids}
        self._scheduler.abort(lanes, ids)
        for lane in lanes:
            self._retire(lane, [uid for uid, row in lane.rows.items() if row.id in ids])

    def step(self) -> list[Result]:
        """Every version gets a turn: one chunk of prefill, and a token for each of its rows."""
        results = list(self._refused.values())
        self._refused.clear()
        lanes = list(self._lanes.values())
        self._scheduler.admit(lanes)
        for lane in lanes:
            self._model.use(lane.lora)
            results += self._advance_job(lane)
            if lane.rows:
                self._make_room(lanes)
            if lane.rows:
                results += self._decode(lane)
        return results

    def reset_prefix_cache(self) -> bool:
        for lane in list(self._lanes.values()):
            lane.prompts.trim_to(n_sequences=0)
        return True

    def check(self) -> None:
        if self._spec.shards:
            self._spec.shards.check()

    def stats(self) -> dict[str, int]:
        return dict(self._stats)

    def close(self) -> None:
        self._lanes.clear()

    def _advance_job(self, lane: Lane) -> list[Result]:
        while lane.jobs:
            job = lane.jobs[0]
            if job.chunks is None:
                task = job.task
                if isinstance(task, Scoring):
                    job.chunks = self._score(task)
                else:
                    job.chunks = self._prefill(job, task)
            if (results := next(job.chunks, None)) is not None:
                if results and results[-1].finish:
                    lane.jobs.popleft()
                return results
            lane.jobs.popleft()
        return []

    def _make_room(self, lanes: list[Lane]) -> None:
        while found := self._scheduler.overflow(lanes):
            lane, uid = found
            self._scheduler.put_back(lane, lane.rows[uid])
            self._retire(lane, [uid])
            self._stats["preemptions"] += 1

    def _decode(self, lane: Lane) -> list[Result]:
        responses = lane.generator.next()[1]
        tokens = {r.uid: lane.rows[r.uid].deliver(r.token) for r in responses}
        lane.span += 1
        self._stats["computed_tokens"] += len(tokens)
        self._retire(lane, [uid for uid, token in tokens.items() if token.finish])
        return list(tokens.values())

    def _prefill(self, job: Job, task: Generation) -> Chunks:
        """Compute all but the last token once, then start each sample on a copy of that."""
        lane = job.lane
        *known, last = task.prompt + task.samples[0].token_ids
        found, rest = lane.prompts.fetch_nearest_cache(task.salt, known) if known else (None, [])
        *cache, cached = found or [*self._model.new_cache(), CachedRouting([])]
        routing: list[Routing] = cached.pieces
        size = self._options.prefill_step_size
        self._stats["prompt_tokens"] += len(known) + 1
        self._stats["cached_tokens"] += len(known) - len(rest)
        prefill = Prefill(len(known) - len(rest), time.monotonic())
        for start in range(0, len(rest), size):
            chunk: list[int] = rest[start : start + size]
            self._model.chunk(task, chunk, len(known) - len(rest) + start, cache)
            mx.eval([layer.state for layer in cache], self._model.routing)
            if self._model.routing is not None:
                routing.append(np.array(self._model.routing)[0])
            self._stats["computed_tokens"] += len(chunk)
            yield []
        if rest:
            self._remember(lane, task.salt, known, [*cache, CachedRouting(routing)])
        lane.generator = lane.generator or self._new_generator()
        lane.span = max(lane.span, job.length)
        for sample in task.samples:
            if sample.id in job.ids:
                row = self._row(job, task, sample, routing)
                row.prefill = prefill
                [uid] = lane.generator.insert(
                    [[last]],
                    caches=[copy.deepcopy(cache)],
                    all_tokens=[list(known)],
                    logits_processors=[[partial(self._sampler.process, row)]],
                )
                lane.rows[uid] = row

    def _row(self, job: Job, task: Generation, sample: Sample, routing: list[Routing]) -> Row:
        grammar = task.sampling.grammar
        return Row(
            id=sample.id,
            seed=sample.seed,
            task=task,
            arrival=job.arrival,
            token_ids=list(sample.token_ids),
            drawn=len(sample.token_ids),
            covered=job.covered,
            routing=list(routing),
            cursor=self._grammars.cursor(grammar) if grammar else None,
        )

    def _score(self, task: Scoring) -> Chunks:
        cache, size = self._model.new_cache(), self._options.prefill_step_size
        tokens, top = task.token_ids, task.top_logprobs
        for start in range(0, len(tokens) - 1, size):
            end = min(start + size, len(tokens) - 1)
            logits = self._model.chunk(task, tokens[start:end], start, cache)
            mx.eval([layer.state for layer in cache])
            self._stats["computed_tokens"] += end - start
            first = max(start, task.start - 1)
            results: list[Result] = []
            if following := tokens[first + 1 : end + 1]:
                logprobs = normalized(tempered(logits[first - start :], task.temperature))
                picks = Picks(logprobs, mx.array(following), top)
                results = [picks.token(i, task.id, t, top) for i, t in enumerate(following)]
                if end == len(tokens) - 1 and isinstance(results[-1], Token):
                    results[-1].finish = "length"
            yield results

    def _new_generator(self) -> Any:
        model: Any = self._model
        return BatchGenerator(
            model,
            max_tokens=2**31,  # we decide when a row ends
            sampler=self._sampler,
            completion_batch_size=self._spec.max_sequences,
            prefill_batch_size=self._spec.max_sequences,
            stream=mx.default_stream(mx.default_device()),
        )

    def _retire(self, lane: Lane, uids: list[int]) -> None:
        """Take rows out of the batch, and keep their caches for a next turn."""
        if not uids:
            return
        for uid, (cache, tokens) in lane.generator.remove(uids, return_prompt_caches=True).items():
            row = lane.rows.pop(uid)
            if tokens:
                _detach(cache)
                routing = CachedRouting(row.cached_routing())
                self._remember(lane, row.task.salt, tokens, [*cache, routing])
        if not lane.rows:
            lane.span = 0

    def _remember(self, lane: Lane, salt: str, tokens: list[int], cache: list[Any]) -> None:
        lane.prompts.insert_cache(salt, list(tokens), cache)
        # The version in use has first claim on the budget, and then the newest.
        room = int(self._options.prompt_cache_gb * GB)
        for other in [lane, *(o for o in reversed(list(self._lanes.values())) if o is not lane)]:
            other.prompts.trim_to(n_bytes=room)
            room -= other.prompts.nbytes


def _detach(cache: list[Any]) -> None:
    """Give a row's cache memory of its own, or it would hold the whole batch's."""
    for layer in cache:
        if isinstance(layer, ArraysCache):
            layer.cache = [
                state if state is None else mx.contiguous(state) for state in layer.cache
            ]
    mx.eval([layer.state for layer in cache])
