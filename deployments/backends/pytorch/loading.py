"""Reads a checkpoint into a stock transformers model."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from deployments.backends import proof
from deployments.backends.pytorch import quantized
from weights.model.info import ModelInfo, SetupError
from weights.names import is_in_tower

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
        transformers_logging.disable_progress_bar()
        source = folder or self._info.folder()
        try:
            loaded: Any = self._info.auto_class().from_pretrained(
                source,
                trust_remote_code=False,
                config=copy.deepcopy(self._config),  # quantizing changes it
                dtype=self._dtype,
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
        return (model if self._packing else model.to(self._device)).eval().requires_grad_(False)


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
