"""One step's tokens, packed into one row, as the model takes them."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.backends.base import Generation
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.transfers import Arrays, upload, upload_one
from weights.adapter import VersionKey


class Queries(NamedTuple):
    """Those of a step's last layer, as its attention took them."""

    values: Tensor  # [rows, heads, width]
    keys: Tensor  # [slots, heads, width], of the whole cache
    scale: float
    window: int | None


class Step:
    def __init__(
        self, chunks: list[Chunk], wanted: list[range], arrays: Arrays, device: torch.device
    ) -> None:
        """`chunks` are sorted by version, and logits are kept for their `wanted` positions.

        `arrays` is what else the step needs on the device. It goes in the same copy.
        """
        self.chunks = chunks
        self.wanted = wanted
        self.rows: list[slice] = []  # of each chunk
        self.runs: list[tuple[VersionKey, slice, slice]] = []  # a version's rows, and kept rows
        self.steering_vectors: dict[int, list[tuple[slice, Tensor]]] = defaultdict(list)  # by layer
        tokens, positions, keep = list[int](), list[int](), list[int]()
        pairs = zip(chunks, wanted, strict=True)
        for version, run in itertools.groupby(pairs, lambda pair: pair[0].sequence.task.version):
            first_token, first_kept = len(tokens), len(keep)
            for chunk, kept in run:
                shift, task = len(tokens) - chunk.start, chunk.sequence.task
                keep += (position + shift for position in kept)
                tokens += chunk.sequence.tokens[chunk.start : chunk.end]
                positions += range(chunk.start, chunk.end)
                self.rows.append(slice(chunk.start + shift, len(tokens)))
                if isinstance(task, Generation) and (steering := task.steering):
                    rows = slice(max(chunk.start, steering.start) + shift, len(tokens))
                    vector = upload_one(steering.vector, np.float32, device)
                    self.steering_vectors[steering.layer].append((rows, vector))
            self.runs.append(
                (version, slice(first_token, len(tokens)), slice(first_kept, len(keep)))
            )
        self.kept = len(keep)
        own = {
            "tokens": np.array(tokens),
            "positions": np.array(positions),
            "keep": np.array(keep or [0]),
            "new_slots": np.concatenate([chunk.sequence.slots[chunk.start :] for chunk in chunks]),
        }
        self.uploaded = upload(own | arrays, device)
        self.tokens, self.positions, self.keep, self.new_slots = (self.uploaded[n] for n in own)

    def steer(self, layer: int, hidden: Tensor) -> None:
        """Add the steering vectors to a layer's output, which is [rows, width]."""
        for rows, vector in self.steering_vectors[layer]:
            hidden[rows] += vector
