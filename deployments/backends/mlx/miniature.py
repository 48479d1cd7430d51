"""A small random model that has all the layers and all the options of a large one.

Only sizes change. Each head keeps its width, so the rotary frequencies are the real ones.
"""

import re
from typing import Any

import torch

from weights.model.info import ModelInfo
from weights.names import is_in_tower

VOCABULARY = 128
WINDOW = 12
HEADS = 2
MOST_PARAMETERS = 200_000_000

# The most that a config's key may be, by its name.
_LIMITS = {
    r"vocab_size.*": VOCABULARY,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim|ff_dim|lora_rank).*|n_inner": 32,
    r"hidden_size_per_layer_input": 32,
    r"(num|n|moe_num)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_topk": 2,
    r"n_group|linear_num_value_heads": 2,
    r"linear_num_key_heads": 1,
    r"(pad|bos|eos)_token_id": 0,
    r".*softcapping": 0.5,  # so that small logits reach it
}
# These count positions. A short sequence must reach them, if a real one can.
POSITIONS = ("sliding_window", "attention_chunk_size", "floor_scale")
_LEFT_OUT = ("quantization", "quantization_config", "auto_map", "dtype")


def build(info: ModelInfo) -> Any:
    """transformers' model, of the checkpoint's own class but with no towers."""
    whole = info.config()
    keys = _without(whole.to_dict(), _LEFT_OUT)
    if info.multimodal:
        text = next(key for key in keys if getattr(whole, key, None) is whole.get_text_config())
        keys[text] = _shrunk(keys[text], whole.get_text_config(), info.max_model_len)
    else:
        keys = _shrunk(keys, whole, info.max_model_len)
    # The faster kinds leave out softcapping, and need widths that are multiples of four.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = info.without_weights(type(whole).from_dict(keys, **plain))
    for name, _ in list(model.named_modules()):
        parent, _, child = name.rpartition(".")
        if is_in_tower(name) and not is_in_tower(parent):
            setattr(model.get_submodule(parent), child, None)
    if (size := model.num_parameters()) > MOST_PARAMETERS:
        raise ValueError(f"its smallest form still has {size:,} parameters")
    model.to_empty(device="cpu").float().eval()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        _randomize(model)
    return model


def _without(keys: dict[str, Any], unwanted: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in unwanted}


def _shrunk(keys: dict[str, Any], text: Any, context: int) -> dict[str, Any]:
    small = _without(keys, _LEFT_OUT)
    for key, value in small.items():
        limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key))
        if isinstance(value, int | float):
            small[key] = min([value, *limits])
        if key in POSITIONS and value and value < context:
            small[key] = min(value, WINDOW)
    if keys.get("topk_group"):
        small["topk_group"] = 1 if keys["topk_group"] < keys["n_group"] else small["n_group"]
    if (rope := keys.get("rope_parameters")) and rope.get("llama_4_scaling_beta"):
        small["rope_parameters"] = rope | {"original_max_position_embeddings": WINDOW}
    return small | _narrowed(keys, text.attribute_map)


def _narrowed(keys: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """Fewer heads, and the widths that follow from their number."""
    heads_key = aliases.get("num_attention_heads", "num_attention_heads")
    heads = keys.get(heads_key) or 0
    if heads <= HEADS:
        return {}
    widths = aliases.get("hidden_size", "hidden_size"), "mamba_n_heads", "mamba_d_ssm"
    narrow = {key: keys[key] * HEADS // heads for key in widths if keys.get(key)}
    narrow[heads_key] = HEADS
    if shared := keys.get("num_key_value_heads"):
        narrow["num_key_value_heads"] = HEADS if shared == heads else 1
    if overrides := keys.get("per_layer_config"):
        narrow["per_layer_config"] = {
            layer: _without(own, ("num_key_value_heads",)) for layer, own in overrides.items()
        }
    return narrow


def _randomize(model: Any) -> None:
    """Weights that keep every signal near 1, so that a fault in any layer reaches the logits."""
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.init_weights()  # It also fills the buffers, and ties the head.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():  # Zeros and ones would hide a tensor that is dropped.
            tensor += 0.1 * torch.randn_like(tensor)
    model.get_input_embeddings().weight.normal_(0, 0.03)  # small, so that a norm's epsilon counts
    for module in model.modules():
        # Gemma 4 leaves its scores unscaled. So sharp an attention would amplify rounding.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_proj"):
            getattr(module, "q_norm", module.q_proj).weight *= module.head_dim**-0.5
