"""What the torch engine uses of torch, transformers and bitsandbytes beyond their public API."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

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


def attention_name(config: Any) -> str:
    """The function that a loaded model uses. It can be set in public, but not read."""
    return str(config._attn_implementation)


def is_experts(module: Any) -> bool:
    """Whether it keeps its experts' weights together, as `use_experts_implementation` has them."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_post_expert_norm")


def activate_experts(module: Any, x: Tensor) -> Tensor:
    y: Tensor = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    return y


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix. transformers has this for every device."""
    return moe._grouped_mm(rows, weights, ends)


def delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """One sequence's outputs and its new state. It uses flash-linear-attention, if installed."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    output, state = torch_chunk_gated_delta_rule(
        query,
        key,
        value,
        g=decay,
        beta=strength,
        initial_state=state[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], state[0]


def quiet_quantized_products() -> None:
    """bitsandbytes would log a warning for every product, and has no setting for that."""
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
