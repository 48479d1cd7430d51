"""Replaces vLLM's LoRA for the CPU, which copies an adapter's matrices once for each token."""

from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


def install() -> None:
    PunicaWrapperCPU.add_lora_linear = _add_lora_linear  # type: ignore[method-assign,assignment]


def _add_lora_linear(
    self: Any,
    y: Tensor,
    x: Tensor,
    lora_a_stacked: tuple[Tensor, ...],
    lora_b_stacked: tuple[Tensor, ...],
    scale: float,
    output_slices: tuple[int, ...],
) -> None:
    """Two products for each adapter in the batch. Slot -1 is the base model's."""
    x, y = x.view(-1, x.shape[-1]).to(y.dtype), y.view(-1, y.shape[-1])
    row_slots = self.token_lora_indices
    slots = set(row_slots.tolist())
    parts = y[:, : sum(output_slices)].split(list(output_slices), 1)
    for slot in slots - {-1}:
        rows = slice(None) if len(slots) == 1 else row_slots == slot
        inputs = x[rows]
        for a, b, part in zip(lora_a_stacked, lora_b_stacked, parts, strict=True):
            low, up = inputs @ a[slot, 0].to(y.dtype).T, b[slot, 0].to(y.dtype).T
            if len(slots) == 1:
                part.addmm_(low, up, alpha=scale)
            else:
                part[rows] += low @ up * scale
