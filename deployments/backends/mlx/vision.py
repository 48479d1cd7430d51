"""mlx-vlm's encoders of images, without the text models that it would put beside them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.models import idefics3
from mlx_vlm.models.qwen3_vl.config import VisionConfig
from mlx_vlm.models.qwen3_vl.vision import VisionModel

from deployments.backends.vision_cache import Pixels
from weights.model.info import SetupError
from weights.names import is_in_tower

Encode = Callable[[Pixels], mx.array]
Tensors = dict[str, mx.array]


def encoder(whole: Any, folder: Path, dtype: mx.Dtype) -> Encode:
    """`whole` is transformers' config."""
    if whole.vision_config.hidden_act != "gelu_pytorch_tanh":
        raise SetupError("the mlx backend does not run a vision encoder with this hidden_act")
    tensors: Tensors = {}
    for file in folder.glob("model*.safetensors"):
        stored: Any = mx.load(str(file))
        tensors |= {
            k.removeprefix("model."): v.astype(dtype) for k, v in stored.items() if is_in_tower(k)
        }
    create = _tile_encoder if whole.model_type == "idefics3" else _grid_encoder
    return create(whole.to_dict(), tensors, dtype)


def _tile_encoder(config: dict[str, Any], tensors: Tensors, dtype: mx.Dtype) -> Encode:
    text = idefics3.TextConfig.from_dict(config["text_config"])
    sizes = idefics3.VisionConfig.from_dict(config["vision_config"])
    model = idefics3.Model(
        idefics3.ModelConfig(text, sizes, "idefics3", scale_factor=config["scale_factor"])
    )
    del model["language_model"]
    model.vision_model.post_layernorm.eps = sizes.layer_norm_eps  # mlx-vlm leaves it at its default
    name = "vision_model.embeddings.patch_embedding.weight"
    tensors[name] = tensors[name].transpose(0, 2, 3, 1)  # MLX has channels last
    model.load_weights(list(tensors.items()))
    mx.eval(model.parameters())

    def encode(pixels: Pixels) -> mx.array:
        rows = []
        for tile in pixels["pixel_values"][0]:  # one at a time, which bounds the memory
            seen = model.vision_model(mx.array(tile.transpose(1, 2, 0)[None]).astype(dtype))[0]
            rows.append(model.connector(seen)[0])
            mx.eval(rows[-1])
        return mx.concatenate(rows)[:, None]

    return encode


def _grid_encoder(config: dict[str, Any], tensors: Tensors, dtype: mx.Dtype) -> Encode:
    """Qwen3.5 has Qwen3-VL's encoder, with no deepstack."""
    sizes = {"deepstack_visual_indexes": [], **config["vision_config"], "model_type": "qwen3_vl"}
    model: Any = VisionModel(VisionConfig.from_dict(sizes))
    own = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
    model.load_weights(list(model.sanitize(own).items()))
    mx.eval(model.parameters())

    def encode(pixels: Pixels) -> mx.array:
        patches = mx.array(pixels["pixel_values"]).astype(dtype)
        first, deepstack = model(patches, mx.array(pixels["image_grid_thw"]))
        features = mx.stack([first, *deepstack], axis=1)
        mx.eval(features)
        return features

    return encode
