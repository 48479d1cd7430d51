"""Records the experts that each position uses, and keeps that record with a cached prefix."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP
from numpy.typing import NDArray

from deployments.backends.mlx.layers import Wrapper, layer_index, replace_layers

Routing = NDArray[np.unsignedinteger]
"""[positions, layers, k]"""


class Recorder:
    """Owns the choices of the last forward pass."""

    def __init__(self, layers: int) -> None:
        self.chosen: dict[int, mx.array] = {}  # [rows, positions, k], by layer
        self._layers = layers

    def watch(self, model: Any) -> None:
        watched = {
            path: _Watched(module, layer_index(path), self)
            for path, module in model.named_modules()
            if isinstance(module, SwitchGLU | SwitchMLP)
        }
        replace_layers(model, watched)

    def take(self, rows: int) -> mx.array | None:
        """[rows, positions, layers, k], not yet evaluated. None if the model has no experts."""
        chosen, self.chosen = self.chosen, {}
        if not chosen:
            return None
        dense = mx.zeros_like(next(iter(chosen.values())))
        stacked = mx.stack([chosen.get(layer, dense) for layer in range(self._layers)], axis=-2)
        return stacked.reshape(rows, -1, *stacked.shape[-2:])


class _Watched(Wrapper):
    def __init__(self, inner: Any, layer: int, recorder: Recorder) -> None:
        super().__init__(inner)
        self.layer = layer
        self.recorder = recorder
        experts = (inner.get("down_proj") or inner.fc2).num_experts
        self.index_type = mx.uint8 if experts <= 256 else mx.uint16

    def __call__(self, x: mx.array, indices: mx.array) -> Any:
        self.recorder.chosen[self.layer] = indices.astype(self.index_type)
        return self.inner(x, indices)


@dataclass
class CachedRouting:
    """A prefix's routing. In the prompt cache it passes for one more layer, to be cut with them."""

    pieces: list[Routing]  # none, if the model has no experts

    def __post_init__(self) -> None:
        self.pieces = [np.concatenate(self.pieces)] if self.pieces else []

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> None:
        self.pieces = [piece[: len(piece) - count] for piece in self.pieces]
