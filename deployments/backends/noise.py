"""Random draws that depend on a sample's seed and its token's position alone.

A token is drawn in two races: between blocks of the vocabulary, then inside the winning block.
Rounding changes a race only when its two leaders all but tie, so a seeded rollout comes out the
same in any batch. A cumulative sum over the vocabulary would have a tie at every boundary.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK = 256
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def race_times(
    seeds: Sequence[int], positions: Sequence[int], vocab_size: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Exponential noise for the two races of each row. The largest mass / time wins."""
    blocks = -(-vocab_size // BLOCK)
    keys = _mix(np.array(seeds, np.uint64) + _mix(np.array(positions, np.uint64) + _GOLDEN))
    bits = _mix(keys[:, None] + np.arange(1, blocks + BLOCK + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52  # never 0 or 1
    times = (-np.log(uniform)).astype(np.float32)
    return times[:, :blocks], times[:, blocks:]


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
