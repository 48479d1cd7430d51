"""Writes the dense model as a GGUF file in float32, with only what tinygrad reads."""

import struct
from pathlib import Path
from typing import Any

ALIGNMENT = 32
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def write(model: Any, file: Path) -> None:
    config = model.config
    facts = {
        "general.architecture": "qwen3",
        "qwen3.block_count": config.num_hidden_layers,
        "qwen3.context_length": config.max_position_embeddings,
        "qwen3.embedding_length": config.hidden_size,
        "qwen3.feed_forward_length": config.intermediate_size,
        "qwen3.attention.head_count": config.num_attention_heads,
        "qwen3.attention.head_count_kv": config.num_key_value_heads,
        "qwen3.attention.key_length": config.head_dim,
        "qwen3.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "qwen3.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "tokenizer.ggml.tokens": [str(id) for id in range(config.vocab_size)],
    }
    tensors = model.state_dict()
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(facts))
    header += b"".join(_text(key) + _typed(value) for key, value in facts.items())
    data = b""
    for name, tensor in tensors.items():
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        sides = tensor.shape[::-1]
        header += _text(name) + struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, 0, len(data))
        data += _padded(tensor.numpy().tobytes())
    file.write_bytes(_padded(header) + data)


def _typed(value: Any) -> bytes:
    """The format's number for the value's type, and then the value."""
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)
