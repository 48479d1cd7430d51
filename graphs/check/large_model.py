"""A checkpoint and an adapter of a real model's size, made without building the model."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from graphs.check.models import save_tokenizer
from graphs.check.shapes import HEAD_WIDTH, KV_HEADS, Shape
from rollgraph.protocol.folders import WEIGHTS_FILE
from rollgraph.protocol.tensors import header_bytes
from weights.adapter import Adapter, LoraLayer
from weights.model.describe import describe
from weights.model.info import ModelInfo

# Random values are made once, and runs of this many are cut from them at random places.
RANDOM_VALUES = 1 << 22
RANK = 16


def write(shape: Shape, folder: Path) -> ModelInfo:
    config = AutoConfig.for_model(
        "qwen3",
        architectures=["Qwen3ForCausalLM"],
        dtype="bfloat16",
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.inner_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_WIDTH,
        tie_word_embeddings=shape.tied,
    )
    # A twin with no weights is described, since that takes a digest of them.
    twin = folder / "twin"
    for each in (folder, twin):
        config.save_pretrained(each)
        save_tokenizer(each)
    (twin / WEIGHTS_FILE).touch()
    info = describe(shape.name, str(twin), None, shape.context + shape.max_tokens + 1)
    shutil.rmtree(twin)
    _write_weights(shape, folder / WEIGHTS_FILE)
    return replace(info, source=str(folder))


def adapter(shape: Shape) -> Adapter:
    """LoRA on every linear layer of the decoder."""
    random = np.random.default_rng(0)
    return {
        name: LoraLayer(
            random.standard_normal((RANK, sides[1]), np.float32),
            random.standard_normal((sides[0], RANK), np.float32),
            scale=1e-3,
        )
        for name, sides in shape.tensors.items()
        if name.endswith("_proj")
    }


def _write_weights(shape: Shape, path: Path) -> None:
    header, end = {}, 0
    for name, sides in shape.tensors.items():
        start, end = end, end + 2 * math.prod(sides)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": sides, "data_offsets": [start, end]}
    torch.manual_seed(0)
    values = (torch.randn(2 * RANDOM_VALUES) / math.sqrt(shape.width)).bfloat16()
    places = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(header_bytes({"__metadata__": {"format": "pt"}, **header}))
        for sides in shape.tensors.values():
            count = math.prod(sides)
            for start in range(0, count, RANDOM_VALUES):
                part = values[int(places.integers(RANDOM_VALUES)) :][:RANDOM_VALUES]
                part = part[: count - start] if len(sides) > 1 else part.new_ones(count)
                file.write(part.view(torch.int16).numpy().data)
