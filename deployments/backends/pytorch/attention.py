"""Attention over the slot cache, for a step whose tokens are packed into one row.

A *bundle* is some queries and the keys that any of them sees: a prefill chunk with its past, or
a few samples of one prompt with that prompt and their own tokens. So a group's prompt is read
once per bundle and not once per sample. Bundles of like size are padded into one product.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from deployments.backends.pytorch.cache import Slots
from deployments.backends.pytorch.scheduler import Chunk, Sequence

NAME = "rollgraph"
SHARED, NOBODY = -1, -2  # a key's owner, if it is not one query's
MAX_KEYS = 1 << 16  # gathered at a time, which bounds the scratch memory
MAX_SCORES = 1 << 22  # beyond this, a fused kernel does better than plain products


@dataclass
class _Bundle:
    rows: list[int]  # the queries' places in the step
    positions: list[int]
    shared: Slots  # of positions 0, 1, ...
    own: list[Slots]  # each query's own keys, which follow the shared ones

    def __post_init__(self) -> None:
        self.keys = len(self.shared) + sum(map(len, self.own))


class _Batch:
    """Bundles padded to one shape."""

    def __init__(self, bundles: list[_Bundle], cache: Tensor) -> None:
        queries, keys = max(len(b.rows) for b in bundles), max(b.keys for b in bundles)
        keys += -keys % 16  # each new shape costs the CPU a newly compiled kernel
        rows, self._at = np.empty((2, len(bundles), queries), np.int64)
        slots, self._key_at, self._owner = np.empty((3, len(bundles), keys), np.int64)
        self._owner[:] = NOBODY
        self.outputs: dict[int, int] = {}  # a query's row in the step, and in this batch
        for index, bundle in enumerate(bundles):
            # Padding repeats the bundle's own data: a mask can't hide a stranger's NaN.
            padding = queries - len(bundle.rows)
            rows[index] = bundle.rows + bundle.rows[:1] * padding
            self._at[index] = bundle.positions + bundle.positions[:1] * padding
            self.outputs.update((row, index * queries + q) for q, row in enumerate(bundle.rows))
            slots[index], self._key_at[index], end = bundle.shared[0], 0, 0
            for owner, part in enumerate((bundle.shared, *bundle.own), SHARED):
                start, end = end, end + len(part)
                first = 0 if owner == SHARED else len(bundle.shared)
                slots[index, start:end], self._owner[index, start:end] = part, owner
                self._key_at[index, start:end] = np.arange(first, first + len(part))
        self.size = len(bundles) * queries
        self._rows = torch.from_numpy(rows).to(cache.device)
        # Lines of the flattened layer, in the order [keys or values, bundle, head, key].
        heads = cache.shape[3]
        lines = torch.arange(2 * heads, device=cache.device).view(2, 1, heads, 1)
        starts = torch.from_numpy(slots).to(cache.device)[None, :, None, :] * (2 * heads)
        self._lines = starts + lines
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, layer: Tensor, scale: float, window: int | None) -> Tensor:
        """`query` is [tokens, heads, width]. The result is [bundles * queries, heads, width]."""
        (bundles, queries), (_, heads, width) = self._rows.shape, query.shape
        kv_heads = layer.shape[2]
        gathered = layer.view(-1, width).index_select(0, self._lines.view(-1))
        key, value = gathered.view(*self._lines.shape, width)
        # Heads that share a key head become more queries of it.
        query = query.index_select(0, self._rows.view(-1)).view(bundles, queries, kv_heads, -1)
        query = query.transpose(1, 2).reshape(bundles, kv_heads, -1, width)
        mask = self._mask(window, heads // kv_heads, query)
        if query.is_cpu and mask.numel() * kv_heads <= MAX_SCORES:
            # Faster than the CPU's fused kernel. Scores need float32; weights do not.
            scores = torch.add(mask, query.float() @ key.float().mT, alpha=scale)
            output: Tensor = scores.softmax(-1).to(value.dtype) @ value
        else:
            output = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return (
            output.reshape(bundles, kv_heads, queries, -1).transpose(1, 2).reshape(-1, heads, width)
        )

    def _mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor:
        if window not in self._masks:
            at, key_at, owner = (
                torch.from_numpy(a).to(like.device) for a in (self._at, self._key_at, self._owner)
            )
            at, key_at, owner = at[:, :, None], key_at[:, None], owner[:, None]
            query = torch.arange(at.shape[1], device=like.device)[:, None]
            seen = (key_at <= at) & ((owner == SHARED) | (owner == query))
            if window is not None:
                seen &= key_at > at - window
            # A padding query may see nothing, so the mask is finite.
            mask = torch.zeros_like(seen, dtype=like.dtype)
            mask.masked_fill_(~seen, torch.finfo(like.dtype).min)
            self._masks[window] = mask.repeat_interleave(repeats, 1)[:, None]
        return self._masks[window]


class Plan:
    """One step's attention, worked out once for all layers.

    `cache` is [layers, slots, keys or values, heads, width].
    """

    def __init__(self, chunks: list[Chunk], cache: Tensor) -> None:
        self._cache = cache
        new = np.concatenate([chunk.sequence.slots[chunk.start :] for chunk in chunks])
        self._new = torch.from_numpy(new).to(cache.device)
        self._batches = [_Batch(bundles, cache) for bundles in _alike(_bundles(chunks))]
        order, offset = np.empty(len(new), np.int64), 0
        for batch in self._batches:
            order[list(batch.outputs)] = np.array(list(batch.outputs.values())) + offset
            offset += batch.size
        in_order = offset == len(new) and (order == np.arange(offset)).all()
        self._order = None if in_order else torch.from_numpy(order).to(cache.device)

    def attend(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """The inputs and the result are [tokens, heads, width]."""
        layer = self._cache[index]
        layer.index_copy_(0, self._new, torch.stack((key, value), 1))
        parts = [batch.attend(query, layer, scale, window) for batch in self._batches]
        output = parts[0] if len(parts) == 1 else torch.cat(parts)
        return output if self._order is None else output.index_select(0, self._order)


def _bundles(chunks: list[Chunk]) -> list[_Bundle]:
    bundles, row = [], 0
    families: dict[Sequence, list[tuple[int, Chunk]]] = defaultdict(list)
    for chunk in chunks:
        count = chunk.end - chunk.start
        if chunk.sequence.parent:
            families[chunk.sequence.parent].append((row, chunk))
        else:
            rows, positions = range(row, row + count), range(chunk.start, chunk.end)
            bundles.append(_Bundle(list(rows), list(positions), chunk.sequence.slots, []))
        row += count
    for parent, members in families.items():
        # A larger bundle reads the prompt less often, and masks more of its siblings' keys.
        shared = len(parent.slots)
        best = 2 * math.sqrt(shared / (members[0][1].end - shared))
        size = math.ceil(len(members) / math.ceil(len(members) / max(1, round(best))))
        for start in range(0, len(members), size):
            some = members[start : start + size]
            own = [chunk.sequence.slots[shared:] for _, chunk in some]
            starts = [chunk.start for _, chunk in some]
            bundles.append(_Bundle([row for row, _ in some], starts, parent.slots, own))
    return bundles


def _alike(bundles: list[_Bundle]) -> list[list[_Bundle]]:
    """Group bundles for as long as their padding costs less than another product would."""

    def cost(queries: int, keys: int) -> int:
        return (queries + 4) * keys  # gathering a key costs about four queries' worth

    groups: list[list[_Bundle]] = []
    queries = keys = needed = 0
    for bundle in sorted(bundles, key=lambda b: (-max(len(b.rows), 16), -b.keys)):
        own = cost(len(bundle.rows), bundle.keys)
        queries, keys, needed = max(queries, len(bundle.rows)), max(keys, bundle.keys), needed + own
        count = len(groups[-1]) + 1 if groups else 0
        if count and count * cost(queries, keys) - needed < 6000 and count * keys <= MAX_KEYS:
            groups[-1].append(bundle)
        else:
            groups.append([bundle])
            queries, keys, needed = len(bundle.rows), bundle.keys, own
    return groups


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    plan: Plan,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with [1, heads, tokens, width]."""
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return plan.attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(NAME, _attention)
