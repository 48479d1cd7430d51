"""Makes mlx-lm's models compute what transformers does, where the two are known to differ."""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.models.gemma3_text import Gemma3Model
from transformers import ROPE_INIT_FUNCTIONS

from deployments.backends.mlx.config import rope_parameters
from deployments.backends.mlx.layers import Wrapper, layer_index, replace_layers

# Their frequencies are fixed. Those of `dynamic` change only past the end of the context.
SCALED_ROPES = ("linear", "llama3", "yarn", "dynamic")


class _ScaledRope(Module):
    """Rotates by transformers' frequencies. mlx-lm ignores some of YaRN's options, or all."""

    def __init__(self, inverse_frequencies: Any, gain: float, traditional: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._freqs = mx.array((1 / inverse_frequencies).numpy())
        self.dims = 2 * len(inverse_frequencies)
        self.gain = gain
        self.traditional = traditional

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self.gain != 1:
            x = x.at[..., : self.dims].multiply(self.gain)
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=self._freqs,
        )


class _Amplified(Wrapper):
    def __init__(self, inner: Any, gain: float) -> None:
        super().__init__(inner)
        self.gain = gain

    def __call__(self, token_ids: mx.array) -> Any:
        return self.inner(token_ids) * self.gain


def correct(model: Any, whole: Any, dtype: mx.Dtype) -> None:
    """`whole` is transformers' config."""
    _scale_ropes(model, whole.get_text_config())
    if isinstance(decoder := model.get("model"), Gemma3Model) and dtype != mx.bfloat16:
        # mlx-lm rounds the embeddings' scale to bfloat16, whatever type the model runs in.
        scale = decoder.args.hidden_size**0.5
        rounded: Any = mx.array(scale, mx.bfloat16).item()
        decoder["embed_tokens"] = _Amplified(decoder.embed_tokens, scale / rounded)


def _scale_ropes(model: Any, text: Any) -> None:
    config = text.to_dict()
    layer_types = config.get("layer_types")
    ropes = {}
    for path, module in model.named_modules():
        if not (path.endswith(".rope") and hasattr(module, "traditional")):
            continue
        layer_type = layer_types[layer_index(path)] if layer_types else ""
        rope_type = rope_parameters(config, layer_type).get("rope_type")
        if rope_type in SCALED_ROPES:
            own_set = layer_type if layer_type in config["rope_parameters"] else None
            compute: Any = ROPE_INIT_FUNCTIONS[rope_type]
            inverse_frequencies, gain = compute(text, layer_type=own_set)
            ropes[path] = _ScaledRope(inverse_frequencies, gain, module.traditional)
    replace_layers(model, ropes)
