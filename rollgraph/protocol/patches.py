"""A patch has the elements of a 16-bit tensor that a step has changed: mostly a few percent.

The tensor is cut into blocks, so that any part of it can be patched alone. A patch begins with a
32-bit number for each block: how many entries there are up to that block's end. Each entry is two
16-bit numbers: a place in its block, and the new bits.
"""

import hashlib
from typing import Protocol

import numpy as np

from rollgraph.protocol.tensors import Buffer

BLOCK = 1 << 16  # elements
RUN_BYTES = 8 * BLOCK * 2  # Tensors are worked on in runs that fit a processor's cache.


class Hasher(Protocol):
    def update(self, data: memoryview, /) -> None: ...

    def hexdigest(self) -> str: ...


def hasher(like: str = "") -> Hasher:
    """For a tensor's bytes. XXH3 runs at the speed of memory; format 1 stored SHA-256 digests."""
    import xxhash  # An engine imports this package, and may not have it.

    return hashlib.sha256() if len(like) == 64 else xxhash.xxh3_128()


def digest_of(data: Buffer) -> str:
    digest = hasher()
    digest.update(data.data)
    return digest.hexdigest()


class Differ:
    """Owns a patch that is being made. It takes the tensor in order, in runs of whole blocks."""

    def __init__(self) -> None:
        self.entries = 0
        self._ends: list[Buffer] = []
        self._parts: list[Buffer] = []

    def add(self, old: Buffer, new: Buffer) -> None:
        bits = new.view("<u2")
        places = np.flatnonzero(old.view("<u2") != bits)
        ends = np.searchsorted(places, np.arange(BLOCK, len(bits) + BLOCK, BLOCK)) + self.entries
        self._ends.append(ends.astype("<u4").view(np.uint8))
        entries = np.stack((places.astype("<u2"), bits[places]), 1)  # The cast drops the block.
        self._parts.append(entries.reshape(-1).view(np.uint8))
        self.entries += len(places)

    def patch(self) -> Buffer:
        return np.concatenate(self._ends + self._parts)


def apply(patch: Buffer, size: int, data: Buffer, start: int) -> None:
    """Change `data`, which is a tensor of `size` bytes from byte `start` on."""
    ends, entries = _parts(patch, size)
    bits, first = data.view("<u2"), start // 2
    low, high = first // BLOCK, -(-(first + len(bits)) // BLOCK)
    bounds = np.concatenate((ends[low - 1 : low] if low else [0], ends[low:high]), dtype=np.int64)
    own = entries[bounds[0] : bounds[-1]]
    places = np.repeat(np.arange(low, high) * BLOCK - first, np.diff(bounds)) + own[:, 0]
    inside = (places >= 0) & (places < len(bits))
    bits[places[inside]] = own[:, 1][inside]


def new_bits(patch: Buffer, size: int) -> Buffer:
    """The values that it writes. Raises `ValueError` if it is no patch for a tensor of `size`."""
    ends, entries = _parts(patch, size)
    if len(ends) * BLOCK * 2 < size or ends[-1] != len(entries) or (ends[1:] < ends[:-1]).any():
        raise ValueError("its blocks do not add up")
    return entries[:, 1].copy().view(np.uint8)


def _parts(patch: Buffer, size: int) -> tuple[np.ndarray, np.ndarray]:
    head = 4 * -(-size // (2 * BLOCK))
    return patch[:head].view("<u4"), patch[head:].view("<u2").reshape(-1, 2)
