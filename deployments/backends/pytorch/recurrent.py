"""Gated delta layers, the linear attention of hybrid models, over a step of many sequences.

Such a layer keeps no keys. For each sequence it has a *state*: a matrix for each head, and the last
few inputs of its convolution. `states.py` decides which state a chunk reads and which it writes.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from deployments.backends.pytorch import device, private_api
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.states import ZERO
from deployments.backends.pytorch.step import Step
from deployments.backends.pytorch.transfers import Arrays

Forward = Callable[[int, Any, Tensor], Tensor]  # a layer's place, the layer, and its input


class RecurrentLayers:
    """Owns the states of all the layers. Outside `running`, each layer runs its stock code."""

    def __init__(self) -> None:
        self.state_bytes = 0
        self._shapes: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
        self._states: list[tuple[Tensor, Tensor]] = []
        self._forward: Forward | None = None

    def attach(self, model: Any) -> None:
        self._device, self._dtype, self._shapes = model.device, model.dtype, []
        for index, layer in enumerate(filter(_is_gated_delta, model.modules())):
            layer.forward = partial(self._call, index, layer, layer.forward)
            inputs = layer.conv_kernel_size - 1, layer.conv_dim
            self._shapes.append((inputs, (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)))
        self.state_bytes = sum(
            math.prod(inputs) * self._dtype.itemsize + math.prod(matrices) * 4
            for inputs, matrices in self._shapes
        )

    def reserve(self, count: int) -> None:
        """The matrices are in float32, since they are sums over a whole sequence."""
        self._states = []
        for shapes in self._shapes:
            inputs, matrices = (
                device.reserve((count + 1, *shape), dtype, self._device)
                for shape, dtype in zip(shapes, (self._dtype, torch.float32), strict=True)
            )
            inputs[ZERO] = matrices[ZERO] = 0
            self._states.append((inputs, matrices))

    def release(self) -> None:
        self._states = []

    def arrays(self, chunks: list[Chunk]) -> Arrays:
        return _indices(chunks, self._states[0][0].shape[1]) if self._states else {}

    def running(self, step: Step) -> contextlib.AbstractContextManager[None]:
        return self._replaced(_Plan(step, self._states).forward if self._states else None)

    def bypassed(self) -> contextlib.AbstractContextManager[None]:
        """Each layer gives back its input, so no token meets another in it."""
        return self._replaced(lambda index, layer, hidden: hidden)

    @contextlib.contextmanager
    def _replaced(self, forward: Forward | None) -> Iterator[None]:
        self._forward = forward
        try:
            yield
        finally:
            self._forward = None

    def _call(self, index: int, layer: Any, stock: Any, hidden_states: Tensor, **more: Any) -> Any:
        if self._forward is None:
            return stock(hidden_states, **more)
        return self._forward(index, layer, hidden_states)


def _indices(chunks: list[Chunk], kept: int) -> Arrays:
    """`kept` is how many inputs of the convolution a state has."""
    counts = np.array([chunk.end - chunk.start for chunk in chunks])
    first_rows = np.cumsum(counts) - counts
    # The convolution reads a table of every chunk's kept inputs, and then the step's own.
    taps, tails = [], []
    for index, (first, count) in enumerate(zip(first_rows, counts, strict=True)):
        old = np.arange(index * kept, (index + 1) * kept)
        line = np.concatenate((old, np.arange(first, first + count) + len(chunks) * kept))
        taps.append(np.lib.stride_tricks.sliding_window_view(line, kept + 1))
        tails.append(line[-kept:])
    states = np.array([(chunk.state_in, chunk.state_out) for chunk in chunks]).T
    return {
        "taps": np.concatenate(taps).T,
        "tails": np.array(tails),
        "states": states,
        "states_in_order": states[:, np.argsort(counts > 1, kind="stable")],  # decoding first
        "decoding": first_rows[counts == 1],
    }


class _Plan:
    """One step's work, with the same indices for all layers."""

    def __init__(self, step: Step, states: list[tuple[Tensor, Tensor]]) -> None:
        self._states = states
        self._prefills = [rows for rows in step.rows if rows.stop - rows.start > 1]
        self._taps = step.uploaded["taps"]
        self._tails = step.uploaded["tails"]
        self._read, self._write = step.uploaded["states"]
        self._read_in_order, self._write_in_order = step.uploaded["states_in_order"]
        self._decoding = step.uploaded["decoding"]

    def forward(self, index: int, layer: Any, hidden: Tensor) -> Tensor:
        """Every state is read before any is written: one chunk's source may be another's target."""
        kept_inputs, matrices = self._states[index]
        mixed, gate, strength, decay = _project(layer, hidden)
        mixed = self._convolve(layer, mixed, kept_inputs)
        query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        repeats = layer.num_v_heads // layer.num_k_heads
        query, key = (
            x.unflatten(1, (-1, layer.head_k_dim)).repeat_interleave(repeats, 1)
            for x in (query, key)
        )
        value = value.unflatten(1, (-1, layer.head_v_dim))
        decay = -layer.A_log.float().exp() * torch.nn.functional.softplus(
            decay.float() + layer.dt_bias
        )
        inputs = query, key, value, decay, strength.sigmoid()
        states, output = matrices[self._read_in_order], torch.empty_like(value)
        if count := len(self._decoding):
            own = (x[self._decoding].float() for x in inputs)
            output[self._decoding] = _decode(states[:count], *own).to(output.dtype)
        for place, rows in enumerate(self._prefills, count):
            own = (x[None, rows] for x in inputs)
            output[rows], states[place] = private_api.delta_rule(states[place], *own)
        matrices[self._write_in_order] = states
        width = layer.head_v_dim
        normed = layer.norm(output.reshape(-1, width), gate.reshape(-1, width))
        result: Tensor = layer.out_proj(normed.reshape(1, len(output), -1))
        return result

    def _convolve(self, layer: Any, mixed: Tensor, kept_inputs: Tensor) -> Tensor:
        table = torch.cat((kept_inputs[self._read].flatten(0, 1), mixed))
        kept_inputs[self._write] = table[self._tails]
        result = torch.zeros_like(mixed, dtype=torch.float32)
        for rows, weights in zip(self._taps, layer.conv1d.weight[:, 0].T, strict=True):
            result.addcmul_(table[rows], weights)
        activated: Tensor = ACT2FN[layer.activation](result.to(mixed.dtype))
        return activated


def _is_gated_delta(module: Any) -> bool:
    """Qwen3-Next and Qwen3.5 lay out their projections in two ways."""
    projects = hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_qkv")
    return projects and type(module).__name__.endswith("GatedDeltaNet")


def _project(layer: Any, hidden: Tensor) -> list[Tensor]:
    """For each row: its query, key and value together, its gate, its strength and its decay."""
    if hasattr(layer, "in_proj_qkv"):
        parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        return [project(hidden)[0] for project in parts]
    fused = layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    split = [part[0].flatten(1) for part in layer.fix_query_key_value_ordering(*fused)]
    return [torch.cat(split[:3], -1), *split[3:]]


def _decode(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor
) -> Tensor:
    """One token for each of `states`, which it changes in place."""
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = query[:, :, None] * query.shape[-1] ** -0.5, key[:, :, None]
    states.mul_(decay.exp()[..., None, None])
    correction = (value[:, :, None] - key @ states) * strength[..., None, None]
    return torch.matmul(query, states.addcmul_(key.mT, correction))[:, :, 0]
