"""Base weights in 4 or 8 bits, through bitsandbytes. Adapters stay in the model's type, on top."""

from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from deployments.backends.pytorch.linear import AdapterRuns, Projection


def arguments(
    quantization: str, dtype: torch.dtype, device: torch.device, towers: list[str]
) -> dict[str, Any]:
    """For `from_pretrained`. As QLoRA loads a model, so that a trainer can have the same one."""
    config = BitsAndBytesConfig(
        load_in_4bit=quantization == "4bit",
        load_in_8bit=quantization == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_threshold=0.0,  # with outliers apart, a logprob would depend on its batch
        llm_int8_skip_modules=["lm_head", "embed_out", *towers],
    )
    return {"quantization_config": config, "device_map": {"": device}}


class Quantized(Projection):
    """Calls the layers themselves, which know how their weights are packed."""

    def __init__(
        self, dtype: torch.dtype, layers: dict[str, Any], runs: AdapterRuns, is_head: bool
    ) -> None:
        self._like = torch.empty(0, dtype=dtype, device=next(iter(layers.values())).weight.device)
        super().__init__(layers, runs, is_head)

    def release(self) -> None:
        self._layers.clear()

    def _take(self, layers: dict[str, Any], pack: bool) -> None:
        self._layers = list(layers.values())

    def _base_product(self, rows: Tensor) -> Tensor:
        return torch.cat([layer(rows) for layer in self._layers], -1)
