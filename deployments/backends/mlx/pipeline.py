"""One model over several processes, each with a run of its layers.

The first shard runs the whole engine, and has the embeddings and the head, so a token is sampled
once. To it, the other shards are one last layer with one cache. mlx-lm's own pipeline would need
every rank to batch and sample in lockstep, and does not cover Llama or Qwen3.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn.layers.linear import Identity

from deployments.backends.base import EngineSpec
from deployments.backends.mlx.adapters import Lora
from deployments.backends.mlx.layers import layer_index
from deployments.backends.mlx.model import Model
from deployments.backends.mlx.private_api import Entry, FarCache, FarLayer, Journal, repeat
from deployments.backends.mlx.routing import Routing
from deployments.backends.mlx.sites import Sites
from deployments.backends.proof import require_applied
from rollgraph.protocol.tensors import Buffer
from weights.adapter import Adapter
from weights.model.info import SetupError


class _Relayed(NamedTuple):
    """What one shard hands to the next."""

    hidden: Buffer
    experts: dict[int, Routing]  # those that the later shards have chosen so far, by layer


class _Shard(Model):
    def __init__(
        self, spec: EngineSpec, max_kv_size: int | None, sites: Sites, count: int, rank: int
    ) -> None:
        self._count, self._rank = count, rank
        super().__init__(spec, max_kv_size, sites)

    def _select(self, model: Any) -> None:
        layers = model.model.layers
        if len(layers) < self._count:
            raise SetupError(f"shards is {self._count}, and the model has {len(layers)} layers")
        # Rounding down gives the first shard, which has the embeddings too, the fewest.
        start, end = (len(layers) * rank // self._count for rank in (self._rank, self._rank + 1))
        self._own = range(start, end)
        model.model.layers = layers[start:end]

    def _holds(self, path: str) -> bool:
        layer = layer_index(path)
        return layer in self._own or (layer < 0 and self._rank == 0)


class FirstShard(_Shard):
    def __init__(self, spec: EngineSpec, max_kv_size: int | None, sites: Sites) -> None:
        assert spec.shards
        self._others, self._journal = spec.shards, Journal()
        self._lora_id: int | None = None
        self._started = False
        count = spec.shards.count + 1
        super().__init__(spec, max_kv_size, sites, count, 0)
        alone = replace(spec, shards=None)
        self._others.start(partial(LaterShard, alone, max_kv_size, sites, count))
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
        return [*super().new_cache()[:-1], FarCache(self._journal, "new")]

    def _select(self, model: Any) -> None:
        super()._select(model)
        model.model.layers.append(FarLayer(self.relay))

    def relay(self, hidden: mx.array, cache_id: int) -> mx.array:
        args = self._journal.take(), cache_id, self._lora_id
        last = self._others.relay("forward", _Relayed(_bytes(hidden), {}), *args)
        self._recorder.chosen |= {layer: mx.array(each) for layer, each in last.experts.items()}
        return mx.array(last.hidden).view(hidden.dtype)


class LaterShard(_Shard):
    def __init__(
        self, spec: EngineSpec, max_kv_size: int | None, sites: Sites, count: int, rank: int
    ) -> None:
        self._caches: dict[int, list[Any]] = {}
        self._loras: dict[int | None, Lora] = {None: {}}
        super().__init__(spec, max_kv_size, sites, count, rank)

    def add_adapter(self, id: int, adapter: Adapter) -> None:
        self._loras[id] = self.convert(adapter)
        require_applied(adapter, self.applied(self._loras[id]))

    def forward(
        self, given: _Relayed, journal: list[Entry], cache_id: int, lora_id: int | None
    ) -> _Relayed:
        self.replay(journal)
        self.use(self._loras[lora_id])
        states = mx.array(given.hidden).view(getattr(mx, self.dtype))
        hidden = _bytes(self._model.model(states, self._caches[cache_id]))
        experts = {layer: np.array(each) for layer, each in self._recorder.chosen.items()}
        return _Relayed(hidden, given.experts | experts)

    def replay(self, journal: list[Entry]) -> None:
        for entry in journal:
            action, id, _ = entry
            if action == "drop":
                self._caches.pop(id, None)
                self._loras.pop(id, None)
            elif action == "new":
                self._caches[id] = self.new_cache()
            else:
                repeat(entry, self._caches)

    def _select(self, model: Any) -> None:
        super()._select(model)
        model.model.embed_tokens = model.model.norm = Identity()
        model.pop("lm_head", None)


class LocalShards:
    """`Shards` that all live in this process, for a model that is small."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._parts: list[Any] = []

    def start(self, create: Callable[[int], Any]) -> None:
        self._parts = [create(rank + 1) for rank in range(self.count)]

    def call(self, method: str, *args: Any) -> None:
        for part in self._parts:
            getattr(part, method)(*args)

    def relay(self, method: str, value: Any, *args: Any) -> Any:
        for part in self._parts:
            value = getattr(part, method)(value, *args)
        return value

    def load_weights(self) -> None:
        self.call("load", None)

    def check(self) -> None:
        """They cannot die alone."""


class _SplitLora(Lora):
    id: int


def _bytes(array: mx.array) -> Buffer:
    """numpy has no bfloat16."""
    return np.array(array.view(mx.uint8))
