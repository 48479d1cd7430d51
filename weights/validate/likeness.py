"""Says whether two sets of weights are the same ones, rounding apart."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rollgraph.protocol.folders import StoredTensor
from rollgraph.protocol.probe import VALUES, Probe, Sample, plain_name
from rollgraph.protocol.tensors import Array
from weights.model.hub_tensors import THREADS

BLOCK = 1 << 21  # values
FLOAT16_GRAIN = 2.0**-24  # The smallest weights lose this much in float16.


class BaseWeights:
    """One set of base weights. It remembers what it has read, since each step asks the same."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = {plain_name(name): tensor for name, tensor in tensors.items()}
        self._starts: dict[str, Array] = {}
        self._confirmed: set[tuple[str, bytes]] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def comparable(self, probe: Probe) -> dict[str, Sample]:
        """Without the tensors that either side has fused or quantized."""
        return {
            name: sample
            for name, sample in probe.samples.items()
            if name in self._tensors and self._tensors[name].shape[1:] == sample.shape[1:]
        }

    def differences(self, samples: Mapping[str, Sample], after_merge: bool) -> list[str]:
        """With `after_merge`, allow for what merging an adapter and unmerging it leaves behind."""
        if unread := list(samples.keys() - self._starts.keys()):
            with ThreadPoolExecutor(THREADS) as threads:
                starts = threads.map(lambda name: self._tensors[name].values(0, VALUES), unread)
                self._starts.update(zip(unread, starts, strict=True))
        return [
            name
            for name, sample in samples.items()
            if not _fits(sample, self._starts[name], after_merge and sample.adapted)
        ]

    def holds(self, name: str, tensor: Array) -> bool:
        """Compares every value."""
        if self._tensors[name].shape != tensor.shape:
            return False
        values = tensor.reshape(-1)
        if (seen := (name, hashlib.sha256(values.data).digest())) not in self._confirmed:
            for start in range(0, len(values), BLOCK):
                ours = self._tensors[name].values(start, BLOCK)
                theirs = values[start:][:BLOCK]
                if not (np.array_equal(ours, theirs) or _round_alike(ours, theirs)):
                    return False
            self._confirmed.add(seen)
        return True


def _fits(sample: Sample, ours: Array, after_merge: bool) -> bool:
    theirs = sample.values[: len(ours)]
    ours = ours[: len(theirs)]
    if after_merge and np.linalg.norm(theirs - ours) <= np.linalg.norm(_rounding(theirs)):
        return True
    # For some families, mlx-lm adds 1 to the weights of the norms as it loads them.
    shifts = (0, 1, -1) if len(sample.shape) == 1 else (0,)
    return any(_round_alike(ours, theirs, shift) for shift in shifts)


def _round_alike(ours: Array, theirs: Array, shift: int = 0) -> bool:
    """Whether each pair of values can be two roundings of one number."""
    gaps = np.abs(ours.astype(np.float64) + shift - theirs)
    allowed = _rounding(ours).astype(np.float64) + _rounding(theirs)
    return bool((gaps < np.maximum(allowed, FLOAT16_GRAIN)).all())


def _rounding(values: Array) -> Array:
    """How far rounding can have moved each value. Their bits say which type they have been in."""
    sizes = np.abs(values)
    if not (values.view(np.uint32) & 0xFFFF).any():  # bfloat16 is the upper half of float32
        return np.asarray(np.spacing(sizes) * 2**15, np.float32)
    with np.errstate(over="ignore"):
        halves = sizes.astype(np.float16)
    spacing = np.spacing(halves if (halves == sizes).all() else sizes)
    return spacing.astype(np.float32) / np.float32(2)
