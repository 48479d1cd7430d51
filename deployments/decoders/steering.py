"""`autothink`'s steering: finds the vector whose context the tokens so far resemble."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from deployments.backends.base import Steering

KEY_TOKENS, KEY_CHARACTERS = 256, 100  # of a context's end
SUFFIXES = (12, 8, 4)
LIKENESS = 0.7
STRENGTHS = {
    "depth_and_thoroughness": 2.5,
    "numerical_accuracy": 2.0,
    "self_correction": 3.0,
    "exploration": 2.0,
    "organization": 1.5,
    "unknown": 1.0,
}

Ints = NDArray[np.int32]


def backwards(rows: list[list[int]], width: int) -> Ints:
    """Each row's last `width` values, last first, and then -1."""
    table = np.full((len(rows), width), -1, np.int32)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row[: -width - 1 : -1]
    return table


@dataclass(frozen=True, eq=False)
class Vectors:
    """A data set, a row for each vector."""

    tokens: Ints  # of the contexts, `backwards`
    characters: Ints
    directions: NDArray[np.float32]  # of length 1
    patterns: list[str]
    prob_deltas: list[float]

    def by_tokens(self, history: list[int]) -> int | None:
        """The row with the longest key that ends `history`, or else that nearly does."""
        agreed = (self.tokens == backwards([history], KEY_TOKENS)).cumsum(1, np.int32)
        whole = _lengths(self.tokens)[:, None]
        keys = np.hstack([whole, np.where(whole >= SUFFIXES, SUFFIXES, 0)])
        shared = np.minimum(keys, len(history))
        needed = np.where(keys > len(history), np.minimum(np.maximum(4, keys // 2), shared), keys)

        def agreeing(counts: Ints) -> Ints:
            return np.take_along_axis(agreed, np.maximum(counts, 1) - 1, 1)

        exact = (needed >= 4) & (agreeing(needed) == needed)
        near = (keys >= 8) & (agreeing(shared) / np.maximum(shared, 1) >= LIKENESS)
        for found in (exact, near):
            if found.any():
                return int((keys * found).max(1).argmax())
        return None

    def by_text(self, text: str) -> int | None:
        [ending] = backwards([list(map(ord, text[-KEY_CHARACTERS:]))], KEY_CHARACTERS)
        same = self.characters == ending
        if (equal := same.all(1)).any():
            return int(equal.argmax())
        shared = np.minimum(_lengths(self.characters), len(text))
        likeness = (same & (ending >= 0)).sum(1) / np.maximum(shared, 1) * (shared >= 20)
        return int(likeness.argmax()) if likeness.max() >= LIKENESS else None


@dataclass(frozen=True)
class Steerer:
    vectors: Vectors
    layer: int
    strengths: Mapping[str, float]

    def match(self, history: list[int], tokenizer: Tokenizer) -> Steering | None:
        vectors = self.vectors
        if (row := vectors.by_tokens(history)) is None:
            row = vectors.by_text(
                tokenizer.decode(history[-KEY_TOKENS:], skip_special_tokens=False)
            )
        if row is None:
            return None
        strength = {**STRENGTHS, **self.strengths}.get(vectors.patterns[row], 2.0)
        scale = min(3, np.clip(strength, 0.1, 2) * np.clip(abs(vectors.prob_deltas[row]), 0.1, 2))
        return Steering(self.layer, (vectors.directions[row] * scale).tolist(), len(history) - 1)


def _lengths(table: Ints) -> Ints:
    counts: Ints = (table >= 0).sum(1)
    return counts
