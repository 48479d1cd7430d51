"""Runs the layers of Llama and its near relatives in one call of layers.cpp."""

import ctypes
from collections.abc import Callable
from ctypes import CDLL, c_double, c_long, c_void_p
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.backends.pytorch import attention
from deployments.backends.pytorch.cpu import lanes
from deployments.backends.pytorch.cpu.linear import KernelProjection
from deployments.backends.pytorch.linear import AdapterRuns, Lora, Projection
from deployments.backends.pytorch.step import Queries, Step

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
NO_WINDOW = 1 << 30
STAGES = 10  # of a layer, as in layers.cpp
PRODUCT_STAGES = {
    "self_attn.q_proj": 1,
    "self_attn.o_proj": 5,
    "mlp.gate_proj": 7,
    "mlp.down_proj": 9,
}


def suits(kernels: CDLL, config: Any, layers: list[attention.Layer]) -> bool:
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        return False
    widths = config.hidden_size, config.intermediate_size, layers[0].width
    return not any(width % kernels.lanes() for width in widths)


class _Pass(ctypes.Structure):
    """As in layers.cpp."""

    _fields_ = (
        *((name, c_void_p) for name in ("layers", "runs", "lanes", "last_norm", "slots")),
        *((name, c_void_p) for name in ("cos", "sin", "stream", "x", "y", "low")),
        *((name, c_long) for name in ("layer_count", "run_count", "lane_count", "hidden", "inner")),
        *((name, c_long) for name in ("x_stride", "y_stride", "low_stride", "narrow")),
        ("epsilon", c_double),
    )


class Layers:
    """Runs a transformers decoder's weights. Its residual stream is float32 in either type."""

    def __init__(
        self,
        kernels: CDLL,
        model: Any,
        projections: list[Projection],
        calls: list[attention.Layer],
        runs: AdapterRuns,
    ) -> None:
        self._kernels, self._decoder, self._runs = kernels, model.get_decoder(), runs
        by_layer = {model.get_submodule(p.name): p for p in projections}
        self._head = by_layer[model.get_output_embeddings()]
        self._windows = [call.window or NO_WINDOW for call in calls]
        self._products: dict[int, Projection] = {}  # by stage
        self._norms: list[list[Tensor | None]] = []
        for index, layer in enumerate(self._decoder.layers):
            for name, stage in PRODUCT_STAGES.items():
                self._products[index * STAGES + stage] = by_layer[layer.get_submodule(name)]
            norms = [layer.input_layernorm, layer.post_attention_layernorm]
            norms += [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
            self._norms.append([norm and norm.weight for norm in norms])
        # torch runs the others: quantized, shared with a trainer, or on AMX.
        self._own = {s: p for s, p in self._products.items() if isinstance(p, KernelProjection)}
        self._x_width = max(p.depth for p in self._products.values())
        self._y_width = max(p.width for p in self._products.values())

    def __call__(
        self, step: Step, embedded: Tensor, caches: list[Tensor]
    ) -> tuple[Tensor, Queries]:
        """The logits of the kept rows."""
        config, threads = self._decoder.config, torch.get_num_threads()
        stream, cache = embedded.float(), caches[-1]  # All the layers have one shape.
        cos, sin = (t.contiguous() for t in self._decoder.rotary_emb(stream, step.positions[None]))
        (rows, hidden), (kv_heads, width) = stream.shape, cache.shape[2:]
        queries = stream.new_empty(rows, config.num_attention_heads, width)
        adapters = [(run, *self._adapter_table(lora)) for run, lora in self._runs.body]
        rank = max((rank for _, _, rank in adapters), default=0)
        x, y, low = (self._buffer(rows, size) for size in (self._x_width, self._y_width, rank))
        runs = np.array([(r.start, r.stop, table.ctypes.data) for r, table, _ in adapters])
        layers, found = (
            self._layer_table(caches),
            lanes.split(step, queries.numpy(), kv_heads, threads),
        )
        lane_table = (lanes.Lane * len(found))(*found)
        tensors = self._decoder.norm.weight, step.new_slots, cos, sin, stream, x, y, low
        whole = _Pass(
            *(layers.ctypes.data, runs.ctypes.data, ctypes.addressof(lane_table)),
            *(tensor.data_ptr() for tensor in tensors),
            *(len(layers), len(runs), len(found), hidden, config.intermediate_size),
            *(x.stride(0), y.stride(0), low.stride(0), cache.dtype == torch.bfloat16),
            config.rms_norm_eps,
        )
        stage = 0
        for stop, resume, act in self._interruptions(step, stream, x, y, cache.dtype):
            if stage < stop:
                self._kernels.forward(ctypes.addressof(whole), stage, stop, threads)
            act()
            stage = resume
        self._kernels.forward(ctypes.addressof(whole), stage, len(layers) * STAGES + 1, threads)
        logits = self._head.product(x[step.keep, :hidden])
        return logits, Queries(queries, cache[:, 0], 1.0, self._windows[-1])

    def _interruptions(
        self, step: Step, stream: Tensor, x: Tensor, y: Tensor, dtype: torch.dtype
    ) -> list[tuple[int, int, Callable[[], object]]]:
        """What torch does in the pass, with the stages at which the kernels stop and go on."""

        def multiply(product: Projection) -> None:
            y[:, : product.width] = product.product(x[:, : product.depth].to(dtype).contiguous())

        acts = [
            (stage, stage + 1, partial(multiply, self._products[stage]))
            for stage in self._products.keys() - self._own.keys()
        ]
        for layer in step.steering_vectors:
            end = (layer + 1) * STAGES
            acts.append((end, end, partial(step.steer, layer, stream)))
        return sorted(acts, key=lambda act: act[:2])

    def _buffer(self, rows: int, width: int) -> Tensor:
        """Products write whole panels. One more keeps the rows out of each other's cache sets."""
        panel = self._kernels.panel_width()
        return torch.empty(rows, width + -width % panel + panel, dtype=torch.float32)

    def _layer_table(self, caches: list[Tensor]) -> NDArray[np.int64]:
        """Made for each step, since new weights may lie elsewhere."""
        matrices = [self._own[s].matrix.address if s in self._own else 0 for s in self._products]
        norms = [[0 if w is None else w.data_ptr() for w in own] for own in self._norms]
        columns = norms, [cache.data_ptr() for cache in caches], self._windows
        return np.column_stack((np.reshape(matrices, (len(caches), -1)), *columns))

    def _adapter_table(self, lora: Lora) -> tuple[NDArray[np.int64], int]:
        """The addresses of A and B for each product, and the largest rank."""
        addresses, rank = list[int](), 0
        for stage, product in self._products.items():
            if stage in self._own and (pair := lora.get(product.name)):
                addresses += pair[0].address, pair[1].address
                rank = max(rank, pair[0].width)
            else:
                addresses += 0, 0
        return np.array(addresses, np.int64), rank
