"""Attention over the slot cache, in torch's own operations. It is tuned for a CPU.

Each batch of bundles (see `bundles.py`) is padded into one product. A query that is in several
bundles gets their results, weighted by the share of its attention that each one holds.
"""

import functools
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deployments.backends.pytorch.attention import Layer, Plan
from deployments.backends.pytorch.bundles import Bundle, split
from deployments.backends.pytorch.private_api import cpu_flash_attention
from deployments.backends.pytorch.step import Step

FAR = 1 << 40  # the position of a padding key: after every query

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class _Batch:
    """Bundles padded to one shape. Heads that share a key head become more queries of it.

    Tensors are read as *lines*: one head of one token. Each is found by an index that is worked
    out once, since on a CPU the number of operations in a layer costs more than their size.
    """

    def __init__(self, bundles: list[Bundle], at: Tensor, layer: Layer, cache: Tensor) -> None:
        queries, keys = max(len(b.rows) for b in bundles), max(len(b.slots) for b in bundles)
        if cache.dtype != torch.float32:
            keys += -keys % 16  # each new shape costs the CPU a newly compiled kernel
        rows = np.empty((len(bundles), queries), np.int64)
        slots, key_at = np.full((2, len(bundles), keys), FAR)
        for index, bundle in enumerate(bundles):
            # Padding repeats the bundle's own data: a mask can't hide a stranger's NaN.
            rows[index] = bundle.rows + bundle.rows[:1] * (queries - len(bundle.rows))
            count = len(bundle.slots)
            slots[index, :count], slots[index, count:] = bundle.slots, bundle.slots[-1]
            key_at[index, :count] = np.arange(bundle.first, bundle.first + count)
        heads, kv_heads, width = layer.heads, layer.kv_heads, layer.width
        self._repeats = heads // kv_heads
        self._shape = len(bundles), kv_heads, queries * self._repeats, width
        # In the order [bundle, key head, query, head of that key head], as the results will be.
        lines = rows[:, None, :, None] * heads + np.arange(heads).reshape(kv_heads, 1, -1)
        real = np.arange(queries) < np.array([len(b.rows) for b in bundles])[:, None]
        self.answers = np.where(real[:, None, :, None], lines, -1).ravel()
        self._queries, own_rows, starts, self._key_at = (
            torch.from_numpy(a).to(cache.device) for a in (lines.ravel(), rows, slots, key_at)
        )
        self._at = at[own_rows]
        self._whole = bundles[0].whole and not layer.sinks  # then the mass is not needed
        # In the order [keys or values, bundle, head, key].
        within = torch.arange(2 * kv_heads, device=cache.device).view(2, 1, kv_heads, 1)
        self._lines = starts[None, :, None, :] * (2 * kv_heads) + within
        self._in_place = queries == 1 and reads_in_place(cache)
        self._pattern: Tensor | None = None
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, query: Tensor, layer: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Tensor]:
        """A line of output for each line of query, and the log-sum-exp of its scores."""
        query = query.index_select(0, self._queries)
        attend = self._sparse if self._in_place else self._dense
        return attend(query, layer, self._mask(window, query), scale)

    def _dense(
        self, query: Tensor, layer: Tensor, mask: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        key, value = functional.embedding(self._lines, layer)
        folded = query.view(self._shape)
        if query.is_cpu and query.dtype == torch.float32:  # this kernel gives the mass too
            output, mass = cpu_flash_attention(folded, key, value, attn_mask=mask, scale=scale)
        elif self._whole:
            output = functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
            mass = query.new_zeros(len(query), dtype=torch.float32)
        else:  # scores need float32; weights do not
            weights, mass = _softmax(folded.float() @ key.float().mT, mask, scale)
            output = weights.to(value.dtype) @ value
        return output.reshape(query.shape), mass.reshape(-1)

    def _sparse(
        self, query: Tensor, layer: Tensor, mask: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Keys that one query reads are not worth gathering: both products index the cache."""
        keys, values = self._lines_by_query
        if self._pattern is None:
            starts, zeros = torch.arange(len(keys) + 1) * keys.shape[1], torch.zeros(keys.numel())
            size = len(keys), len(layer)
            self._pattern = torch.sparse_csr_tensor(
                starts, keys.view(-1), zeros, size, check_invariants=False
            )
        scores = torch.sparse.sampled_addmm(self._pattern, query, layer.T).values()
        weights, mass = _softmax(scores.view(*self._shape[:-1], -1), mask, scale)
        return _weighted_sums(layer, values, weights), mass.view(-1)

    @functools.cached_property
    def _lines_by_query(self) -> tuple[Tensor, ...]:
        return self._lines.repeat_interleave(self._repeats, 2).flatten(1, 2).unbind()

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self._masks:
            behind = self._at[:, :, None] - self._key_at[:, None]
            hidden = (behind < 0) | (behind >= (window or FAR))
            # A query may see nothing of a bundle, so the mask is finite.
            mask = torch.zeros_like(hidden, dtype=like.dtype if self._whole else torch.float32)
            mask.masked_fill_(hidden, torch.finfo(mask.dtype).min)
            self._masks[window] = mask.repeat_interleave(self._repeats, 1)[:, None]
        return self._masks[window]


def reads_in_place(cache: Tensor) -> bool:
    """torch's sparse product has no 16-bit form."""
    return cache.is_cpu and cache.dtype == torch.float32


def _softmax(scores: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    scores = torch.add(mask, scores, alpha=scale, out=scores)
    weights = scores.softmax(-1)
    return weights, scores.amax(-1) - weights.amax(-1).log_()


def _weighted_sums(lines: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """One line for each row of `chosen`."""
    weights = weights.view(chosen.shape)
    return functional.embedding_bag(chosen, lines, mode="sum", per_sample_weights=weights)


class _Batches:
    """A step's batches for the layers of one shape, and how their results are merged."""

    def __init__(self, split: list[list[Bundle]], at: Tensor, layer: Layer, cache: Tensor) -> None:
        self._batches = [_Batch(bundles, at, layer, cache) for bundles in split]
        # For each line of query, where its parts are among the batches' results.
        answers = np.concatenate([batch.answers for batch in self._batches])
        places = np.argsort(answers, kind="stable")[np.count_nonzero(answers < 0) :]
        counts = np.bincount(answers[places])[:, None]
        depth, first = np.arange(counts.max()), np.cumsum(counts)[:, None] - counts
        parts = places[first + np.minimum(depth, counts - 1)]
        self._parts, self._padding = (
            torch.from_numpy(array).to(cache.device) for array in (parts, depth >= counts)
        )

    def attend(
        self, query: Tensor, cache: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """The query and the result are [tokens, heads, width]."""
        width = query.shape[-1]
        lines = query.reshape(-1, width), cache.view(-1, width)
        results = [batch.attend(*lines, scale, window) for batch in self._batches]
        outputs, masses = zip(*results, strict=True)
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        if self._parts.shape[1] == 1 and sinks is None:
            return functional.embedding(self._parts, joined).view(query.shape)
        mass = torch.cat(masses)[self._parts].masked_fill_(self._padding, -torch.inf)
        if sinks is None:
            shares = mass.softmax(1)
        else:
            with_sinks = torch.cat((mass, sinks.repeat(len(query))[:, None]), 1)
            shares = with_sinks.softmax(1)[:, :-1].contiguous()
        return _weighted_sums(joined.float(), self._parts, shares).to(query.dtype).view(query.shape)


class BundlePlan(Plan):
    def __init__(self, step: Step, layers: list[Layer], caches: list[Tensor]) -> None:
        super().__init__(step, layers, caches)
        self._positions = step.positions
        self._split = split(step.chunks)
        self._by_shape: dict[tuple[int, ...], _Batches] = {}

    def _read(
        self, layer: Layer, query: Tensor, cache: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        shape = layer.heads, layer.sinks, *layer.slot
        if shape not in self._by_shape:
            self._by_shape[shape] = _Batches(self._split, self._positions, layer, cache)
        return self._by_shape[shape].attend(query, cache, scale, layer.window, sinks)
