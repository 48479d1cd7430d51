"""The fast path: one forward pass for a whole step, with our attention and our recurrent layers."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from deployments.backends.base import EngineSpec
from deployments.backends.pytorch import Options, attention, device, quantized
from deployments.backends.pytorch.bundle_attention import BundlePlan
from deployments.backends.pytorch.cpu import library
from deployments.backends.pytorch.cpu.layers import Layers, suits
from deployments.backends.pytorch.cpu.linear import KernelProjection
from deployments.backends.pytorch.images import Images, position_ids
from deployments.backends.pytorch.linear import (
    AdapterRuns,
    Float32Head,
    Projection,
    is_plain,
    replace_linears,
)
from deployments.backends.pytorch.model import Model
from deployments.backends.pytorch.recurrent import RecurrentLayers
from deployments.backends.pytorch.scheduler import Chunk
from deployments.backends.pytorch.step import Queries, Step
from deployments.backends.pytorch.survey import survey
from deployments.backends.pytorch.transfers import Arrays


class BatchedModel(Model):
    """Owns the keys and values of every slot, and the recurrent layers' states."""

    shares_prefixes = True

    def __init__(self, spec: EngineSpec, options: Options) -> None:
        super().__init__(spec, options)
        on_kernels = options.kernels and self.device.type == "cpu" and self.dtype != torch.float16
        self.kernels = library.for_this_cpu() if on_kernels else None
        self._layers: list[attention.Layer] = []
        self._cache: list[Tensor] = []  # for each of those
        self._recurrent = RecurrentLayers()
        self._fused: Layers | None = None
        self.load(None)
        own = [layer for layer in self._layers if layer.borrows is None]
        self.slot_bytes = sum(math.prod(layer.slot) for layer in own) * self.dtype.itemsize
        self.state_bytes = self._recurrent.state_bytes

    def reserve(self, slots: int, states: int) -> None:
        super().reserve(slots, states)
        self._recurrent.reserve(states)
        self._cache = []
        for layer in self._layers:
            if layer.borrows is None:
                self._cache.append(device.reserve((slots, *layer.slot), self.dtype, self.device))
            else:
                self._cache.append(self._cache[layer.borrows])

    def arrays(self, chunks: list[Chunk]) -> Arrays:
        return self._recurrent.arrays(chunks)

    def release(self) -> None:
        super().release()
        self._cache = []
        self._recurrent.release()
        if not self.shared:
            self._fused = self.images = None

    def forward(self, step: Step) -> tuple[Tensor, Queries]:
        embeddings = self._model.get_input_embeddings()
        images = self.images.placed(step) if self.images else contextlib.nullcontext()
        with images, self.adapters.applied(step.runs):
            if self._fused:
                logits, queries = self._fused(step, embeddings(step.tokens[None])[0], self._cache)
            else:
                logits, queries = self._stock(step)
        self.experts.record(step)
        return logits[: step.kept], queries

    def plain_logprobs(self, token_ids: list[int], start: int) -> list[float]:
        with attention.switched(self._model, self._stock_attention):
            return super().plain_logprobs(token_ids, start)

    def _prepare(self, model: Any) -> list[Projection]:
        self._recurrent.attach(model)
        if not self._layers:  # Other weights have the same layers.
            self._layers = survey(model, self._recurrent, self._info.max_model_len)
        self._stock_attention = attention.switch(model, attention.NAME)
        if self._info.vision:
            self.images = Images(self._info, model, self.adapters)
        projections = replace_linears(model, self.adapters.runs, self._projection)
        if self.kernels and suits(self.kernels, model.config.get_text_config(), self._layers):
            self._fused = Layers(self.kernels, model, projections, self._layers, self.adapters.runs)
        return projections

    def _plan(self, step: Step) -> attention.Plan:
        return BundlePlan(step, self._layers, self._cache)

    def _stock(self, step: Step) -> tuple[Tensor, Queries]:
        plan = self._plan(step)
        with attention.through(plan.attend), self._recurrent.running(step), self._steered(step):
            output = self._model(
                input_ids=step.tokens[None],
                position_ids=position_ids(step),
                logits_to_keep=step.keep,
                use_cache=False,
            )
        return output.logits[0], plan.last

    def _projection(self, layers: dict[str, Any], runs: AdapterRuns, is_head: bool) -> Projection:
        if not all(map(is_plain, layers.values())):
            return quantized.Quantized(self.dtype, layers, runs, is_head)
        pack = not self._shares  # A trainer must find the weights as transformers lays them out.
        kernels = self.kernels if pack else None
        is_bfloat16 = self.dtype == torch.bfloat16
        # Our kernels do not use AMX, and torch's bfloat16 products do.
        if kernels and (is_head or not (is_bfloat16 and library.has_amx())):
            rounds_inputs = is_bfloat16 and library.multiplies_pairs(kernels)
            return KernelProjection(kernels, layers, runs, is_head, rounds_inputs)
        if is_head and self.dtype != torch.float32:
            return Float32Head(layers, runs, is_head, pack and self.device.type != "cuda")
        return Projection(layers, runs, is_head, pack)
