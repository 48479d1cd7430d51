"""Loads a stock transformers model and runs one step's tokens through it."""

import contextlib
import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import logging as transformers_logging

from deployments.backends.pytorch import Options, attention, quantized
from deployments.backends.pytorch.cpu import library
from deployments.backends.pytorch.cpu.layers import Layers, suits
from deployments.backends.pytorch.cpu.linear import KernelProjection
from deployments.backends.pytorch.linear import (
    Float32Head,
    Lora,
    Projection,
    Routing,
    in_float32,
    replace_linears,
)
from deployments.backends.pytorch.sharing import SharedParameters
from deployments.backends.pytorch.step import Queries, Step
from deployments.backends.vision_cache import VisionEncoderCache
from rollgraph.protocol.tensors import Array
from weights.adapter import Adapter, VersionKey
from weights.model.info import ModelInfo, SetupError

# Each is tested against transformers. Others may mix tokens in ways that our attention doesn't.
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "olmo2", "granite"),
    *("gemma", "gemma3_text", "phi3", "gpt2", "gpt_neox"),
)


class Model:
    def __init__(
        self,
        info: ModelInfo,
        options: Options,
        device: torch.device,
        dtype: torch.dtype,
        shares: bool,
    ) -> None:
        info.refuse_remote_model("torch")
        whole = AutoConfig.from_pretrained(
            info.source, revision=info.revision, trust_remote_code=False
        )
        self._info, self._config, self._device, self._dtype = info, whole, device, dtype
        self._quantization = options.quantization
        _check_supported(whole)
        config = whole.get_text_config()
        self._routing = Routing()
        self.adapters: dict[VersionKey, Lora] = {}
        self._heads = heads = config.num_attention_heads
        self.layers: int = config.num_hidden_layers
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or heads
        self.head_width: int = getattr(config, "head_dim", None) or config.hidden_size // heads
        self._shares = shares
        on_kernels = options.kernels and device.type == "cpu" and dtype != torch.float16
        self._kernels = library.for_this_cpu() if on_kernels else None
        self._fused: Layers | None = None
        self._vision_cache: VisionEncoderCache[Tensor] | None = None
        self.shared: SharedParameters | None = None
        self.load(None)

    def load(self, folder: Path | None) -> None:
        if self.shared:
            self.shared.overwrite(self._read(folder).state_dict())
            return
        self._model = model = self._read(folder)
        if self._info.vision:
            self._vision_cache = VisionEncoderCache(self._info, partial(_encode_tiles, model))
        self._projections = replace_linears(model, self._routing, self._projection)
        text = self._config.get_text_config()
        if self._kernels and suits(self._kernels, text, self.head_width):
            self._fused = Layers(self._kernels, model, self._projections)
        if self._shares:
            self.shared = SharedParameters(model, self._projections)
            return
        for tensor in model.parameters():  # let go of the mapped checkpoint, which may change
            tensor.data = tensor.data.clone() if tensor.is_cpu else tensor.data

    def release(self) -> None:
        if not self.shared:
            self._model = self._fused = self._vision_cache = None
            for projection in self._projections:
                projection.release()

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> None:
        if unknown := set(adapter).difference(*(p.widths for p in self._projections)):
            raise ValueError(f"the model has no linear layer {min(unknown)}")
        self.adapters[version] = {
            p.name: lora for p in self._projections if (lora := p.fuse(adapter))
        }

    def forward(self, step: Step, cache: Tensor) -> tuple[Tensor, Queries]:
        """The logits of the step's kept rows."""
        adapted = [(run, self.adapters[run[0]]) for run in step.runs if run[0].number]
        self._routing.body = [(rows, lora) for (_, rows, _), lora in adapted]
        self._routing.head = [(kept, lora) for (_, _, kept), lora in adapted]
        logits, queries = (self._fused or self._stock)(step, self._embed(step), cache)
        self._routing.body, self._routing.head = [], []
        return logits[: step.kept], queries

    def _embed(self, step: Step) -> Tensor:
        embedded: Tensor = self._model.get_input_embeddings()(step.tokens)
        if vision_cache := self._vision_cache:
            for chunk, rows in zip(step.chunks, step.rows, strict=True):
                image_inputs = chunk.sequence.task.image_inputs
                for places, values in vision_cache.within(image_inputs, chunk.start, chunk.end):
                    embedded[rows][places] = values
        return embedded

    def _stock(self, step: Step, embedded: Tensor, cache: Tensor) -> tuple[Tensor, Queries]:
        plan = attention.Plan(step, self._heads, cache)
        with contextlib.ExitStack() as hooks:
            for layer in step.steering_vectors:
                decoder = self._model.get_decoder()
                block = (decoder.h if hasattr(decoder, "h") else decoder.layers)[layer]
                hooks.enter_context(block.register_forward_hook(partial(_steer, step, layer)))
            output = self._model(
                inputs_embeds=embedded[None],
                position_ids=step.positions[None],
                logits_to_keep=step.keep,
                use_cache=False,
                plan=plan,
            )
        return output.logits[0], plan.last

    def _projection(self, layers: dict[str, Any], routing: Routing, is_head: bool) -> Projection:
        pack = not self._shares  # A trainer must find the weights as transformers lays them out.
        kernels = self._kernels if pack else None
        if is_head and self._dtype != torch.float32:
            if kernels:  # They keep the weights in bfloat16, and compute in float32.
                widened = {name: in_float32(layer) for name, layer in layers.items()}
                return KernelProjection(kernels, widened, routing, is_head)
            return Float32Head(layers, routing, is_head, pack and self._device.type != "cuda")
        if self._quantization:
            return quantized.projection(self._dtype, layers, routing, is_head)
        if kernels and self._dtype == torch.float32:
            return KernelProjection(kernels, layers, routing, is_head)
        return Projection(layers, routing, is_head, pack)

    def _read(self, folder: Path | None) -> Any:
        transformers_logging.disable_progress_bar()
        on_text = {"text_config": attention.NAME, "vision_config": "sdpa"}
        packing = quantized.arguments(self._quantization, self._dtype, self._device)
        loaded: Any = self._info.auto_class().from_pretrained(
            folder or self._info.folder(),
            trust_remote_code=False,
            config=copy.deepcopy(self._config),  # quantizing changes it
            dtype=self._dtype,
            use_safetensors=True,
            attn_implementation=on_text if self._info.vision else attention.NAME,
            output_loading_info=True,
            **packing,
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers would make them random
            raise SetupError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
        return (model if packing else model.to(self._device)).eval().requires_grad_(False)


def _encode_tiles(model: Any, tiles: Array) -> Tensor:
    """One at a time, which bounds the memory."""
    pixels = torch.from_numpy(tiles).to(model.device).split(1)
    return torch.cat([model.get_image_features(one[None]).pooler_output[0] for one in pixels])


def _steer(step: Step, layer: int, _block: Any, _inputs: Any, output: Any) -> None:
    step.steer(layer, (output[0] if isinstance(output, tuple) else output)[0])


def _check_supported(whole: Any) -> None:
    config = whole.get_text_config()
    if config.model_type not in FAMILIES:
        raise SetupError(
            f"the torch backend does not run {config.model_type!r} models; "
            f"it runs {', '.join(FAMILIES)}"
        )
    for key in ("quantization_config", "use_bidirectional_attention", "add_cross_attention"):
        if getattr(whole, key, None):
            raise SetupError(f"the torch backend does not run a model with {key}")
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if part.get("rope_type") in ("dynamic", "longrope"):
            raise SetupError(
                f"the torch backend does not run rope_type {part['rope_type']!r}, "
                "under which a token's logprob depends on the longest sequence in its batch"
            )
