"""Reads a checkpoint into a stock transformers model."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging as transformers_logging

from deployments.backends import proof
from deployments.backends.pytorch import private_api, quantized
from deployments.backends.pytorch.unconverted import Unconverted
from rollgraph.private_api import stop_repacking
from rollgraph.protocol.folders import in_folder
from weights.model.info import ModelInfo, SetupError
from weights.names import is_in_tower

STORED_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
UNPACKED = ("mxfp4", "fp8")  # Trainers unpack these, since their kernels have no backward pass.


class Loader:
    """Owns what every load of one engine's weights has in common."""

    def __init__(
        self, info: ModelInfo, quantization: str | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        info.refuse_remote_model("torch")
        self._info = info
        self._config = info.config()
        self._device = device
        self._dtype = dtype
        self._packing = {}
        if quantization:
            parts = info.without_weights(self._config).named_modules()
            towers = [name for name, _ in parts if is_in_tower(name) and name.count(".") < 2]
            self._packing = quantized.arguments(quantization, dtype, device, towers)
        _check_rope(info, self._config.get_text_config())
        if packed := getattr(self._config, "quantization_config", None):
            self._packing = {"device_map": {"": device}}
            if packed.get("quant_method") in UNPACKED:
                packed["dequantize"] = True

    def read(self, folder: Path | None) -> Any:
        """`folder` is None for the configured checkpoint."""
        model = self._open(folder, self._dtype)
        if self._packing:
            stop_repacking(model)
            private_api.quiet_quantized_products()
        return (model if self._packing else model.to(self._device)).eval().requires_grad_(False)

    def mapped(self, folder: Path | None, has_experts: bool) -> dict[str, Tensor] | None:
        """A checkpoint's state, to copy into a loaded model. It is None if that would not serve.

        In the type that they are stored in, tensors stay in their files until they are read.
        """
        if self._packing:
            return None
        if folder and not has_experts and (as_stored := self._unconverted.state(folder)):
            return as_stored
        stored = {tensor.dtype for tensor in in_folder(folder or self._info.folder()).values()}
        dtype = STORED_TYPES[stored.pop()] if len(stored) == 1 else None
        # Mixed types, and experts that are stored apart, would be a second copy in the same memory.
        if self._device.type != "cuda" and (dtype is None or has_experts):
            return None
        state: dict[str, Tensor] = self._open(folder, dtype or self._dtype).state_dict()
        return state

    @cached_property
    def _unconverted(self) -> Unconverted:
        return Unconverted(self._info.without_weights(self._config))

    def _open(self, folder: Path | None, dtype: torch.dtype) -> Any:
        transformers_logging.disable_progress_bar()
        source = folder or self._info.folder()
        try:
            loaded: Any = self._info.auto_class().from_pretrained(
                source,
                trust_remote_code=False,
                config=copy.deepcopy(self._config),  # quantizing changes it
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
                **self._packing,
            )
        except (ImportError, ValueError) as error:
            raise SetupError(str(proof.refusal("torch", self._info, str(error)))) from error
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers would make them random
            raise SetupError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
        # The configured checkpoint may have more, such as a value head. A trainer drops them too.
        if folder and (unused := sorted(report["unexpected_keys"])):
            raise SetupError(f"the engine did not apply {len(unused)} tensors, such as {unused[0]}")
        return model


def _check_rope(info: ModelInfo, config: Any) -> None:
    """Past its first context, longrope changes the logprobs of tokens that were sampled before."""
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        short = part.get("original_max_position_embeddings", info.max_model_len)
        if part.get("rope_type") == "longrope" and info.max_model_len > short:
            raise SetupError(
                f"under rope_type 'longrope', a token's logprob changes once its sequence is over "
                f"{short} tokens, so a trainer could not match it: set max_model_len: {short}"
            )
