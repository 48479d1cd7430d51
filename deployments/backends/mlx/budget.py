"""How much memory the caches of running sequences take, and how much they may take."""

import bisect
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import torch
from mlx_lm.models.cache import CacheList, KVCache

from deployments.backends.base import EngineSpec
from deployments.backends.pytorch.device import context_bytes, free_bytes

GB = 1 << 30
# Of the free memory. A batch is copied when it grows or changes, and a trainer may share the Mac.
CACHE_SHARE = 1 / 3


class CacheSize:
    """The bytes of one row of a batch, as measured on a cache that has seen a few tokens."""

    def __init__(self, cache: list[Any]) -> None:
        self._state = 0  # of recurrent layers, which do not grow
        self._per_token: dict[int | None, int] = {}  # by the layers' window
        for layer in _leaves(cache):
            if getattr(layer, "keys", None) is None:
                self._state += layer.nbytes
                continue
            window = getattr(layer, "max_size", None)
            per_token = layer.nbytes // layer.keys.shape[2]
            self._per_token[window] = self._per_token.get(window, 0) + per_token

    def of_row(self, longest: int, span: int = 0) -> int:
        """mlx-lm pads each row to the `longest`, and reserves positions ahead of that.

        It never narrows a window, so there the `span` of the batch's whole life counts.
        """
        size = self._state
        for window, per_token in self._per_token.items():
            if window is None:
                size += per_token * (longest + KVCache.step)
            else:
                size += per_token * min(window, max(longest, span) + KVCache.step)
        return size


def default_budget() -> int:
    """To be called once the model has loaded."""
    return int(_free() * CACHE_SHARE)


def longest_context(spec: EngineSpec, size: CacheSize, budget: int) -> int:
    """One sequence runs even if it is over the budget, so the free memory limits it too."""
    most = max(budget, context_bytes(_free(), spec))
    lengths = range(1, spec.model.max_model_len + 1)
    room = bisect.bisect_right(lengths, most, key=size.of_row)
    return spec.context_within(room, "free some memory")


def _free() -> int:
    free = free_bytes(torch.device("cpu"))
    if working_set := mx.device_info().get("max_recommended_working_set_size"):
        free = min(free, int(working_set) - mx.get_active_memory())
    return max(0, free)


def _leaves(cache: Any) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, CacheList):
            yield from _leaves(layer.caches)
        else:
            yield layer
