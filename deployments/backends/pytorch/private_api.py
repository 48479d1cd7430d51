"""What the torch engine uses of torch and bitsandbytes beyond their public API."""

import logging
from typing import Any

import torch
from torch import Tensor

# The public attention does not return the log-sum-exp, which is needed to merge partial results.
cpu_flash_attention = torch._scaled_dot_product_flash_attention_for_cpu


def can_pack(weight: Tensor) -> bool:
    """oneDNN is faster on weights laid out its way once, and `linear` does that at every call."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def packed(weight: Tensor) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def packed_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return y


def share_cuda(tensor: Tensor) -> Any:
    """The values of `CUDA_FIELDS`. torch's public way gives a pickle, and a bridge file is JSON."""
    return tensor.untyped_storage()._share_cuda_()


def adjust_quantized(layer: Any) -> None:
    """bitsandbytes has a setting for neither of these."""
    # This shortcut rounds the scales and inputs to bfloat16, which a trainer's layer does not do.
    layer.support_avx512bf16_for_cpu = False
    # It would log a warning for every product.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
