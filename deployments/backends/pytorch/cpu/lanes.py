"""Splits a step's rows into lanes (see team.h), and works out each one's attention."""

import ctypes
import itertools
from ctypes import c_long, c_void_p

import numpy as np
from numpy.typing import NDArray

from deployments.backends.pytorch import bundles
from deployments.backends.pytorch.bundles import Bundle
from deployments.backends.pytorch.step import Step
from rollgraph.protocol.tensors import Array

ROWS_FOR_A_THREAD = 8  # Each lane reads all the weights. With fewer rows it would wait for memory.
BUNDLE_ROWS, BUNDLE_KEYS = 16, 512  # A larger bundle is cut, so that threads can share it.


class Lane(ctypes.Structure):
    """As in layers.cpp, with the `Plan` of attention.h."""

    _fields_ = (
        *((name, c_long) for name in ("first", "count")),
        *((name, c_void_p) for name in ("bundles", "rows", "slots", "starts", "parts")),
        *((name, c_void_p) for name in ("positions", "queries", "sums", "peaks", "masses")),
        *((name, c_long) for name in ("bundle_count", "heads", "kv_heads", "width")),
    )

    def __init__(
        self, found: list[Bundle], rows: slice, step: Step, queries: Array, kv_heads: int
    ) -> None:
        table, owners = _tasks(found, kv_heads)
        count, heads, width = queries[rows].shape
        slots = np.concatenate([bundle.slots for bundle in found])
        parts = np.argsort(owners, kind="stable")
        starts = np.searchsorted(owners[parts], np.arange(count + 1))
        results = (np.empty((len(owners), heads, size), np.float32) for size in (width, 1, 1))
        inputs = step.positions.numpy()[rows], queries[rows]
        self._arrays = [table, owners, slots, starts, parts, *inputs, *results]
        addresses = (array.ctypes.data for array in self._arrays)
        super().__init__(rows.start, count, *addresses, len(table), heads, kv_heads, width)


def split(step: Step, queries: Array, kv_heads: int, threads: int) -> list[Lane]:
    """Two lanes if each of many chunks has one token, and else one.

    A lane must not read keys that the other writes in this step. Sequences share such keys only
    through the prefix cache, which takes them from prefills, in whole blocks. So the chunk that
    writes them is longer than one token, or it has used up the step's budget and is the last.
    """
    count = len(step.chunks)
    decodes_many = threads > 1 and len(queries) == count >= ROWS_FOR_A_THREAD * threads
    cuts = (0, count // 2, count) if decodes_many else (0, count)
    lanes = []
    for low, high in itertools.pairwise(cuts):
        rows = slice(step.rows[low].start, step.rows[high - 1].stop)
        lanes.append(Lane(bundles.find(step.chunks[low:high]), rows, step, queries, kv_heads))
    return lanes


def _tasks(found: list[Bundle], kv_heads: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The kernel's bundles, and the row of each of their parts."""
    table, owners, key = list[tuple[int, ...]](), list[int](), 0
    for bundle in found:
        size = len(bundle.slots)
        piece = size if bundle.whole else BUNDLE_KEYS
        for start, skipped in itertools.product(
            range(0, len(bundle.rows), BUNDLE_ROWS), range(0, size, piece)
        ):
            rows = bundle.rows[start : start + BUNDLE_ROWS]
            keys = key + skipped, min(piece, size - skipped), bundle.first + skipped
            heads = range(kv_heads if len(rows) > 1 else 1)
            table += [(len(owners), len(rows), *keys, head) for head in heads]
            owners += rows
        key += size
    return np.array(table, np.int64), np.array(owners, np.int64)
