"""A vision model in two parts: mlx-vlm's encoder, and an ordinary mlx-lm Llama for the text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.models import idefics3
from transformers import AutoConfig

from rollgraph.protocol.tensors import Array
from weights.model.info import SetupError
from weights.names import is_in_tower


def encoder(folder: Path, dtype: mx.Dtype) -> Callable[[Array], mx.array]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    if config["vision_config"]["hidden_act"] != "gelu_pytorch_tanh":
        raise SetupError("the mlx backend does not run a vision encoder with this hidden_act")
    text = idefics3.TextConfig.from_dict(config["text_config"])
    sizes = idefics3.VisionConfig.from_dict(config["vision_config"])
    model = idefics3.Model(
        idefics3.ModelConfig(text, sizes, "idefics3", scale_factor=config["scale_factor"])
    )
    del model["language_model"]
    model.vision_model.post_layernorm.eps = sizes.layer_norm_eps  # mlx-vlm leaves it at its default
    weights: dict[str, Any] = {}
    for file in folder.glob("model*.safetensors"):
        stored: Any = mx.load(str(file))
        weights |= {
            k.removeprefix("model."): v.astype(dtype) for k, v in stored.items() if is_in_tower(k)
        }
    name = "vision_model.embeddings.patch_embedding.weight"
    weights[name] = weights[name].transpose(0, 2, 3, 1)  # MLX has channels last
    model.load_weights(list(weights.items()))
    mx.eval(model.parameters())

    def encode(tiles: Array) -> mx.array:
        rows = []
        for tile in tiles:  # one at a time, which bounds the memory
            seen = model.vision_model(mx.array(tile.transpose(1, 2, 0)[None]).astype(dtype))[0]
            rows.append(model.connector(seen)[0])
            mx.eval(rows[-1])
        return mx.concatenate(rows)

    return encode
