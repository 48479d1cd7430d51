"""One model over several processes, each with a run of its layers.

The first shard runs the whole engine, and has the embeddings and the head, so a token is sampled
once. To it, the other shards are one last layer with one cache. mlx-lm's own pipeline would need
every rank to batch and sample in lockstep, and does not cover Llama or Qwen3.
"""

import copy
import itertools
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Identity

from deployments.backends.base import EngineSpec
from deployments.backends.mlx.model import Lora, Model
from rollgraph.protocol.tensors import Buffer
from weights.adapter import Adapter
from weights.model.info import SetupError

Entry = tuple[str, int, tuple[Any, ...]]
"""Something that was done to a cache or an adapter: what, to which, and with what."""


class _Shard(Model):
    def __init__(self, spec: EngineSpec, max_kv_size: int | None, count: int, rank: int) -> None:
        self._count, self._rank = count, rank
        super().__init__(spec, max_kv_size)

    def _select(self, model: Any) -> None:
        layers = model.model.layers
        if len(layers) < self._count:
            raise SetupError(f"shards is {self._count}, and the model has {len(layers)} layers")
        # Rounding down gives the first shard, which has the embeddings too, the fewest.
        start, end = (len(layers) * rank // self._count for rank in (self._rank, self._rank + 1))
        self._own = tuple(f"model.layers.{index}." for index in range(start, end))
        model.model.layers = layers[start:end]

    def _holds(self, path: str) -> bool:
        return path.startswith(self._own)


class FirstShard(_Shard):
    def __init__(self, spec: EngineSpec, max_kv_size: int | None) -> None:
        assert spec.shards
        self._others, self._journal = spec.shards, _Journal()
        self._lora_id: int | None = None
        self._started = False
        count = spec.shards.count + 1
        super().__init__(spec, max_kv_size, count, 0)
        self._others.start(partial(LaterShard, replace(spec, shards=None), max_kv_size, count))
        self._started = True

    def load(self, folder: Path | None) -> None:
        super().load(folder)
        if self._started:
            self._others.load_weights()

    def release(self) -> None:
        super().release()
        self._others.call("replay", self._journal.take())
        self._others.call("release")

    def convert(self, adapter: Adapter) -> Lora:
        lora = _SplitLora(super().convert(adapter))
        lora.id = self._journal.name(lora)
        self._others.call("add_adapter", lora.id, adapter)
        return lora

    def use(self, lora: Lora) -> None:
        super().use(lora)
        self._lora_id = lora.id if isinstance(lora, _SplitLora) else None

    def new_cache(self) -> list[Any]:
        return [*super().new_cache()[:-1], _FarCache(self._journal, "new")]

    def _select(self, model: Any) -> None:
        super()._select(model)
        model.model.layers.append(_Relay(self))

    def relay(self, hidden: mx.array, cache_id: int) -> mx.array:
        args = self._journal.take(), cache_id, self._lora_id
        return mx.array(self._others.relay("forward", _bytes(hidden), *args)).view(hidden.dtype)


class LaterShard(_Shard):
    def __init__(self, spec: EngineSpec, max_kv_size: int | None, count: int, rank: int) -> None:
        self._caches: dict[int, list[Any]] = {}
        self._loras: dict[int | None, Lora] = {None: {}}
        super().__init__(spec, max_kv_size, count, rank)

    def add_adapter(self, id: int, adapter: Adapter) -> None:
        self._loras[id] = self.convert(adapter)

    def forward(
        self, hidden: Buffer, journal: list[Entry], cache_id: int, lora_id: int | None
    ) -> Buffer:
        self.replay(journal)
        self.use(self._loras[lora_id])
        states = mx.array(hidden).view(getattr(mx, self.dtype))
        return _bytes(self._model.model(states, self._caches[cache_id]))

    def replay(self, journal: list[Entry]) -> None:
        caches = self._caches
        for action, id, args in journal:
            if action == "drop":
                caches.pop(id, None)
                self._loras.pop(id, None)
            elif action == "new":
                caches[id] = self.new_cache()
            elif action == "copy":
                caches[id] = copy.deepcopy(caches[args[0]])
            elif action == "merge":
                by_layer = zip(*(caches[part] for part in args), strict=True)
                caches[id] = [parts[0].merge(list(parts)) for parts in by_layer]
            elif action == "extract":
                caches[id] = [layer.extract(args[1]) for layer in caches[args[0]]]
                mx.eval([layer.state for layer in caches[id]])  # or it would hold the whole batch's
            elif action == "extend":
                for layer, other in zip(caches[id], caches[args[0]], strict=True):
                    layer.extend(other)
            elif action == "prepare":
                for layer in caches[id]:
                    layer.prepare(**args[0])
            else:
                for layer in caches[id]:
                    getattr(layer, action)(*args)

    def _select(self, model: Any) -> None:
        super()._select(model)
        model.model.embed_tokens = model.model.norm = Identity()
        model.pop("lm_head", None)


class _Journal:
    """What the later shards have yet to hear of. It travels with the next hidden states."""

    def __init__(self) -> None:
        self._entries: deque[Entry] = deque()
        self._ids = itertools.count()

    def name(self, thing: object) -> int:
        """The shards keep their parts of `thing` for as long as it lives."""
        weakref.finalize(thing, self.note, "drop", id := next(self._ids))
        return id

    def note(self, action: str, id: int, *args: Any) -> None:
        self._entries.append((action, id, args))

    def take(self) -> list[Entry]:
        return [self._entries.popleft() for _ in range(len(self._entries))]


class _FarCache:
    """The later shards' caches, with the methods that mlx-lm calls on a layer's."""

    state, nbytes = (), 0

    def __init__(self, journal: _Journal, made_by: str, *args: Any) -> None:
        self._journal, self.id = journal, journal.name(self)
        journal.note(made_by, self.id, *args)

    def __deepcopy__(self, _: object) -> Self:
        return type(self)(self._journal, "copy", self.id)

    def merge(self, parts: list[Self]) -> Self:
        return type(self)(self._journal, "merge", *(part.id for part in parts))

    def extract(self, row: int) -> Self:
        return type(self)(self._journal, "extract", self.id, row)

    def extend(self, other: Self) -> None:
        self._journal.note("extend", self.id, other.id)

    def filter(self, rows: list[int]) -> None:
        self._journal.note("filter", self.id, list(rows))

    def prepare(self, **padding: Any) -> None:
        self._journal.note("prepare", self.id, padding)

    def finalize(self) -> None:
        self._journal.note("finalize", self.id)

    def trim(self, count: int) -> None:
        self._journal.note("trim", self.id, count)

    def is_trimmable(self) -> bool:
        return True  # the first shard's own layers answer for all


class _Relay(Module):
    use_sliding = False  # Llama asks each of its layers

    def __init__(self, shard: FirstShard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shard = shard

    def __call__(self, hidden: mx.array, mask: Any, cache: _FarCache) -> mx.array:
        return self.shard.relay(hidden, cache.id)


class _SplitLora(Lora):
    id: int


def _bytes(array: mx.array) -> Buffer:
    """numpy has no bfloat16."""
    return np.array(array.view(mx.uint8))
