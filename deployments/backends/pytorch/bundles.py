"""Splits a step's attention into bundles, so that shared keys are read once. No tensors.

A *bundle* is some queries and a run of keys. A prefill chunk is one bundle, with all of its past.
Decoding sequences form a tree (a few-shot prefix, then each prompt, then each sample's own
tokens), and each branch is a bundle with the queries of all the sequences below it.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from deployments.backends.pytorch.cache import Slots
from deployments.backends.pytorch.scheduler import Chunk

FEW_QUERIES = 8  # a chunk with more is prefill
WORTH_SHARING = 48  # key reads that a branch must save to be a bundle
MAX_KEYS = 1 << 16  # in one product, which bounds the scratch memory
PRODUCT_COST = 3000  # of starting another product, in pairs of a query and a key


@dataclass(slots=True)
class Bundle:
    rows: list[int]  # the queries' places in the step
    slots: Slots
    first: int = 0  # the position of its first key
    whole: bool = False  # its queries see no other keys


def find(chunks: list[Chunk]) -> list[Bundle]:
    ends = itertools.accumulate(chunk.end - chunk.start for chunk in chunks)
    prefill, decoding = list[Bundle](), list[Bundle]()
    for chunk, end in zip(chunks, ends, strict=True):
        rows = list(range(end - chunk.end + chunk.start, end))
        bundle = Bundle(rows, chunk.sequence.slots, whole=len(rows) > FEW_QUERIES)
        (prefill if bundle.whole else decoding).append(bundle)
    return prefill + _branches(decoding)


def split(chunks: list[Chunk]) -> list[list[Bundle]]:
    """The step's bundles, in batches of like shape."""
    bundles = find(chunks)
    prefill = [bundle for bundle in bundles if bundle.whole]
    wide = [bundle for bundle in bundles if len(bundle.rows) > 1 and not bundle.whole]
    narrow = [bundle for bundle in bundles if len(bundle.rows) == 1]
    return _alike(prefill) + _alike(wide) + _alike(narrow)


def _branches(leaves: list[Bundle]) -> list[Bundle]:
    leaves = sorted(leaves, key=lambda leaf: leaf.slots.tobytes())  # relatives become neighbours
    common = [_common(a, b) for a, b in itertools.pairwise(leaves)]
    bundles, todo = [], [(0, len(leaves), 0)] if leaves else []
    while todo:
        low, high, first = todo.pop()
        slots = leaves[low].slots
        if high - low == 1:
            bundles.append(Bundle(leaves[low].rows, slots[first:], first))
            continue
        fork = min(common[low : high - 1])
        if (high - low - 1) * (fork - first) >= WORTH_SHARING:
            rows = [row for leaf in leaves[low:high] for row in leaf.rows]
            bundles.append(Bundle(rows, slots[first:fork], first))
            first = fork
        cuts = [low, *(i + 1 for i in range(low, high - 1) if common[i] == fork), high]
        todo += [(start, end, first) for start, end in itertools.pairwise(cuts)]
    return bundles


def _common(a: Bundle, b: Bundle) -> int:
    """How many leading slots they share. This step's tokens stay each one's own."""
    most = min(len(a.slots) - len(a.rows), len(b.slots) - len(b.rows))
    differing = np.flatnonzero(a.slots[:most] != b.slots[:most])
    return int(differing[0]) if len(differing) else most


def _alike(bundles: list[Bundle]) -> list[list[Bundle]]:
    """Group bundles for as long as their padding costs less than another product would."""

    def cost(queries: int, keys: int) -> int:
        return (queries + 4) * keys  # reading a key costs about four queries' worth

    groups: list[list[Bundle]] = []
    queries = keys = needed = 0
    for bundle in sorted(bundles, key=lambda b: (-max(len(b.rows), 16), -len(b.slots))):
        size = len(bundle.rows), len(bundle.slots)
        queries, keys, needed = max(queries, size[0]), max(keys, size[1]), needed + cost(*size)
        count = len(groups[-1]) + 1 if groups else 0
        padding = count * cost(queries, keys) - needed
        if count and padding < PRODUCT_COST and count * keys <= MAX_KEYS:
            groups[-1].append(bundle)
        else:
            groups.append([bundle])
            (queries, keys), needed = size, cost(*size)
    return groups
