"""Continuous batching on mlx-lm. A batch has one adapter, so each version has a batch."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import ArraysCache, LRUPromptCache

from deployments.backends.base import (
    EngineSpec,
    Generation,
    Result,
    Sample,
    SampleError,
    Scoring,
    Task,
    Token,
)
from deployments.backends.grammar import Grammars
from deployments.backends.mlx import Options, twin
from deployments.backends.mlx.adapters import Lora
from deployments.backends.mlx.model import Model
from deployments.backends.mlx.pipeline import FirstShard
from deployments.backends.mlx.routing import CachedRouting, Routing
from deployments.backends.mlx.sampler import Picks, Row, Sampler, normalized, tempered
from weights.adapter import Adapter, VersionKey
from weights.model.info import SetupError

GB = 1 << 30
BASE = VersionKey("", 0)
NO_ROUTING = "the mlx backend cannot report the routed experts of this model. Try backend: torch"

Chunks = Iterator[list[Result]]
"""A prefill or a scoring, which computes one chunk each time that it is advanced."""


@dataclass
class _Lane:
    """All that belongs to one version."""

    lora: Lora
    prompts: Any = field(default_factory=lambda: LRUPromptCache(max_size=256))
    generator: Any = None
    rows: dict[int, Row] = field(default_factory=dict)  # by the generator's uid
    prefills: list[tuple[set[int], Chunks]] = field(default_factory=list)  # with the ids they serve


class MlxBackend:
    """Owns the model, and a lane for each loaded version."""

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        spec.model.refuse_remote_model("mlx")
        if options.cache_limit_gb is not None:
            mx.set_cache_limit(int(options.cache_limit_gb * GB))
        if spec.model.vision and (spec.shards or spec.model.quantized):
            raise SetupError("the mlx backend does not run a vision model in shards, or quantized")
        self._spec, self._options = spec, options
        self._findings = twin.prove(spec)
        model_class = FirstShard if spec.shards else Model
        self._model = model_class(spec, options.max_kv_size, self._findings.sites)
        self._sampler = Sampler(lambda: self._model.routing)
        self.dtype = self._model.dtype
        self._grammars = Grammars(spec.model)
        self._lanes = {BASE: _Lane({})}
        self._stats = {"prompt_tokens": 0, "cached_tokens": 0, "computed_tokens": 0}

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> set[str]:
        lora = self._model.convert(adapter)
        self._lanes[version] = _Lane(lora)
        return adapter.keys() & self._model.applied(lora)

    def unload_adapter(self, version: VersionKey) -> None:
        del self._lanes[version]

    def load_weights(self, folder: Path | None) -> None:
        self.sleep()  # first, so that there are never two copies
        self._model.load(folder)

    def sleep(self) -> None:
        self._lanes |= {version: _Lane(lane.lora) for version, lane in self._lanes.items()}
        self._model.release()

    def add(self, task: Task) -> None:
        lane = self._lanes[task.version if task.version.number else BASE]
        if isinstance(task, Scoring):
            lane.prefills.append(({task.id}, self._score(task)))
            return
        if task.sampling.routed_experts and not self._findings.reports_routing:
            errors: list[Result] = [SampleError(id, NO_ROUTING) for id in task.ids]
            lane.prefills += [({error.id}, iter([[error]])) for error in errors]
            return
        fresh = [sample for sample in task.samples if not sample.token_ids]
        for samples in filter(None, [fresh, *([s] for s in task.samples if s.token_ids)]):
            ids = {sample.id for sample in samples}
            lane.prefills.append((ids, self._prefill(lane, task, samples, ids)))

    def abort(self, ids: set[int]) -> None:
        for lane in list(self._lanes.values()):
            for wanted, _ in lane.prefills:
                wanted -= ids
            lane.prefills = [prefill for prefill in lane.prefills if prefill[0]]
            self._retire(lane, [uid for uid, row in lane.rows.items() if row.id in ids])

    def step(self) -> list[Result]:
        """Every version gets a turn: one chunk of prefill, and a token for each of its rows."""
        results: list[Result] = []
        for lane in list(self._lanes.values()):
            self._model.use(lane.lora)
            results += self._advance_prefill(lane)
            if lane.rows:
                responses = lane.generator.next()[1]
                tokens = {r.uid: lane.rows[r.uid].deliver(r.token) for r in responses}
                results += tokens.values()
                self._stats["computed_tokens"] += len(tokens)
                self._retire(lane, [uid for uid, token in tokens.items() if token.finish])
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

    def _advance_prefill(self, lane: _Lane) -> list[Result]:
        while lane.prefills:
            wanted, chunks = lane.prefills[0]
            running = sum(len(other.rows) for other in list(self._lanes.values()))
            if running and running + len(wanted) > self._spec.max_sequences:
                break
            if (results := next(chunks, None)) is not None:
                if results and (results[-1].finish):
                    del lane.prefills[0]
                return results
            del lane.prefills[0]
        return []

    def _prefill(
        self, lane: _Lane, task: Generation, samples: list[Sample], ids: set[int]
    ) -> Chunks:
        """Compute all but the last token once, then start each sample on a copy of that."""
        *known, last = task.prompt + samples[0].token_ids
        found, rest = lane.prompts.fetch_nearest_cache(task.salt, known) if known else (None, [])
        *cache, cached = found or [*self._model.new_cache(), CachedRouting([])]
        routing: list[Routing] = cached.pieces
        size = self._options.prefill_step_size
        self._stats["prompt_tokens"] += len(known) + 1
        self._stats["cached_tokens"] += len(known) - len(rest)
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
        for sample in samples:
            if sample.id in ids:
                row = self._row(task, sample, routing)
                [uid] = lane.generator.insert(
                    [[last]],
                    caches=[copy.deepcopy(cache)],
                    all_tokens=[list(known)],
                    logits_processors=[[partial(self._sampler.process, row)]],
                )
                lane.rows[uid] = row

    def _row(self, task: Generation, sample: Sample, routing: list[Routing]) -> Row:
        count, grammar = len(sample.token_ids), task.sampling.grammar
        return Row(
            id=sample.id,
            seed=sample.seed,
            sampling=task.sampling,
            salt=task.salt,
            prompt_length=len(task.prompt),
            drawn=count,
            delivered=count,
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

    def _retire(self, lane: _Lane, uids: list[int]) -> None:
        """Take rows out of the batch, and keep their caches for a next turn."""
        if not uids:
            return
        for uid, (cache, tokens) in lane.generator.remove(uids, return_prompt_caches=True).items():
            row = lane.rows.pop(uid)
            if tokens:
                _detach(cache)
                routing = CachedRouting(row.cached_routing())
                self._remember(lane, row.salt, tokens, [*cache, routing])

    def _remember(self, lane: _Lane, salt: str, tokens: list[int], cache: list[Any]) -> None:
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
