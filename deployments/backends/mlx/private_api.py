"""All that this backend uses of mlx-lm beyond its public interfaces.

Most of it is stand-ins for a layer and its cache, with the methods that mlx-lm happens to call on
its own. It has no public way to run a model's later layers in other processes. See `pipeline.py`.
"""

import copy
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.utils import _get_classes

Entry = tuple[str, int, tuple[Any, ...]]
"""Something that was done to a cache or an adapter: what, to which, and with what."""


def model_classes(model_type: str) -> tuple[Any, Any] | None:
    """mlx-lm's class for a model, and the one for its config."""
    try:
        classes: tuple[Any, Any] = _get_classes({"model_type": model_type})
    except ValueError:
        return None
    return classes


class Journal:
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


class FarCache:
    """The later shards' caches, with the methods that mlx-lm calls on a layer's."""

    state = ()
    nbytes = 0

    def __init__(self, journal: Journal, made_by: str, *args: Any) -> None:
        self._journal = journal
        self.id = journal.name(self)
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


def repeat(entry: Entry, caches: dict[int, list[Any]]) -> None:
    """Do to a later shard's real caches what was done to a `FarCache`."""
    action, id, args = entry
    if action == "copy":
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


class FarLayer(Module):
    """The later shards' layers, as one last layer of the first shard."""

    use_sliding = False  # Llama asks each of its layers

    def __init__(self, relay: Callable[[mx.array, int], mx.array]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.relay = relay

    def __call__(self, hidden: mx.array, mask: Any, cache: FarCache) -> mx.array:
        return self.relay(hidden, cache.id)
