"""The layers of Llama and its near relatives, in five kernels and four products each."""

import ctypes
from ctypes import CDLL, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.backends.pytorch import attention, bundles
from deployments.backends.pytorch.linear import Projection
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.step import Queries, Step

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
NO_WINDOW = 1 << 30
BUNDLE_ROWS = 16  # a longer bundle is cut, so that threads can share it


def suits(kernels: CDLL, config: Any, layers: list[attention.Layer]) -> bool:
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        return False
    widths = config.hidden_size, config.intermediate_size, layers[0].width
    return not any(width % kernels.lanes() for width in widths)


class _Plan(ctypes.Structure):
    """As in attention.cpp: one step's attention, worked out once for all layers."""

    _fields_ = (
        *((name, c_void_p) for name in ("bundles", "rows", "slots", "starts", "parts")),
        *((name, c_void_p) for name in ("positions", "queries", "sums", "peaks", "masses")),
        *((name, c_long) for name in ("bundle_count", "row_count", "heads", "kv_heads")),
        *((name, c_long) for name in ("width", "narrow")),
    )

    def __init__(self, chunks: list[Chunk], at: Tensor, queries: Tensor, cache: Tensor) -> None:
        found, table, rows, keys = bundles.find(chunks), [], list[int](), 0
        for bundle in found:
            for start in range(0, len(bundle.rows), BUNDLE_ROWS):
                own = bundle.rows[start : start + BUNDLE_ROWS]
                table.append((len(rows), len(own), keys, len(bundle.slots), bundle.first))
                rows += own
            keys += len(bundle.slots)
        count, heads, width = queries.shape
        owners, slots = np.array(rows), np.concatenate([bundle.slots for bundle in found])
        parts = np.argsort(owners, kind="stable")
        starts = np.searchsorted(owners[parts], np.arange(count + 1))
        indices = map(torch.from_numpy, (np.array(table), owners, slots, starts, parts))
        results = (queries.new_empty(len(rows), heads, size) for size in (width, 1, 1))
        self._tensors = [*indices, at, queries, *results]
        sizes = len(table), count, heads, cache.shape[2], width, cache.dtype == torch.bfloat16
        super().__init__(*(tensor.data_ptr() for tensor in self._tensors), *sizes)


class Layers:
    """Runs a transformers decoder's weights. Its residual stream is float32 in either type."""

    def __init__(
        self, kernels: CDLL, model: Any, projections: list[Projection], calls: list[attention.Layer]
    ) -> None:
        self._kernels, self._decoder = kernels, model.get_decoder()
        self._config = self._decoder.config
        by_layer = {model.get_submodule(p.name): p.product for p in projections}
        self._head = by_layer[model.get_output_embeddings()]
        self._layers = []
        for layer, call in zip(self._decoder.layers, calls, strict=True):
            attn, mlp = layer.self_attn, layer.mlp
            products = [
                by_layer[m] for m in (attn.q_proj, attn.o_proj, mlp.gate_proj, mlp.down_proj)
            ]
            norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
            own = (attn.q_norm.weight, attn.k_norm.weight) if hasattr(attn, "q_norm") else ()
            self._layers.append((products, norms, own, call.window or NO_WINDOW))

    def __call__(
        self, step: Step, embedded: Tensor, caches: list[Tensor]
    ) -> tuple[Tensor, Queries]:
        """The logits of the kept rows."""
        kernels, config, threads = self._kernels, self._config, torch.get_num_threads()
        stream, cache = embedded.float(), caches[-1]  # All the layers have one shape.
        cos, sin = (t.contiguous() for t in self._decoder.rotary_emb(stream, step.positions[None]))
        rows, heads, (kv_heads, width) = len(stream), config.num_attention_heads, cache.shape[2:]
        inner, epsilon = config.intermediate_size, config.rms_norm_eps
        how = cache.dtype == torch.bfloat16, threads
        queries = stream.new_empty(rows, heads, width)
        normed, mixed, gated = (
            cache.new_empty(rows, size) for size in (config.hidden_size, heads * width, inner)
        )
        plan = _Plan(step.chunks, step.positions, queries, cache)
        slots = step.new_slots
        rotation = [tensor.data_ptr() for tensor in (cos, sin, slots, queries)]
        sizes = rows, heads, kv_heads, width, width**-0.5, epsilon

        def add_and_norm(change: Tensor | None, weight: Tensor) -> Tensor:
            added = None if change is None else change.data_ptr()
            tensors = stream.data_ptr(), added, weight.data_ptr(), normed.data_ptr()
            kernels.add_and_norm(*tensors, *stream.shape, epsilon, *how)
            return normed

        change = None
        for index, ((qkv, out, gate_up, down), norms, own, window) in enumerate(self._layers):
            kv, head_norms = caches[index].data_ptr(), [w.data_ptr() for w in own] or [None, None]
            y = qkv(add_and_norm(change, norms[0]))
            kernels.rotate(y.data_ptr(), *head_norms, *rotation, kv, *sizes, *how)
            kernels.attend(ctypes.addressof(plan), kv, window, mixed.data_ptr(), threads)
            y = gate_up(add_and_norm(out(mixed), norms[1]))
            kernels.gate(y.data_ptr(), gated.data_ptr(), rows, inner, *how)
            change = down(gated)
            if index in step.steering_vectors:
                step.steer(index, stream)
        hidden = add_and_norm(change, self._decoder.norm.weight)
        return self._head(hidden[step.keep]), Queries(queries, cache[:, 0], 1.0, window)
