"""Loads an mlx-lm model that computes what transformers would, with adapters swapped in place."""

import gc
import os
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx.utils import tree_map_with_path, tree_unflatten
from mlx_lm.models.cache import KVCache, RotatingKVCache
from mlx_lm.utils import load_model
from transformers import AutoConfig

from deployments.backends.base import EngineSpec, Task, require
from deployments.backends.vision_cache import VisionEncoderCache
from weights.adapter import Adapter
from weights.model.info import SetupError

# Each is tested against transformers. mlx-lm passes over config keys that it doesn't know.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

Lora = dict[str, tuple[mx.array, mx.array]]


class _Switch:
    """Not a dict, which mlx would take for parameters."""

    def __init__(self) -> None:
        self.lora: Lora = {}


class _Adapted(Module):
    def __init__(self, linear: Any, path: str, switch: _Switch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.linear, self.path, self.switch = linear, path, switch

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.linear(x)
        if matrices := self.switch.lora.get(self.path):
            return y + (x @ matrices[0]) @ matrices[1]
        return y


class Model:
    def __init__(self, spec: EngineSpec, max_kv_size: int | None) -> None:
        spec.model.refuse_remote_model("mlx")
        self._original = spec.model.folder()
        self.dtype: str = spec.dtype
        if spec.dtype == "auto":
            self.dtype = "bfloat16" if mx.metal.is_available() else "float32"
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # float32 must mean float32
        self._info = spec.model
        self.vision_cache: VisionEncoderCache[mx.array] | None = None
        self._config = config = _config(self._original)
        # mlx-lm runs Mistral as a Llama, with no window; a rotating cache gives it one.
        window = config["sliding_window"] if config["model_type"] == "mistral" else None
        self._window = min(filter(None, (window, max_kv_size)), default=None)
        self._switch = _Switch()
        self.load(None)

    def load(self, folder: Path | None) -> None:
        try:
            source = folder or self._original
            self._model: Any = load_model(
                source, lazy=True, model_config=self._config, **self._parts(source)
            )[0]
        except ValueError as error:
            raise SetupError(f"mlx-lm cannot load the model: {error!s:.300}") from error
        self._tied_head: mx.array | None = None
        adapted = [
            (path, _Adapted(module, path, self._switch))
            for path, module in self._model.named_modules()
            if isinstance(module, Linear | QuantizedLinear)
        ]
        self._model.update_modules(tree_unflatten(adapted))
        self.linears = {path for path, _ in adapted}
        self._select(self._model)
        self._model.update(tree_map_with_path(self._cast, self._model.parameters()))
        mx.eval(self._model.parameters())  # only now are the files read

    def release(self) -> None:
        self._model = self._tied_head = self.vision_cache = None
        self.use({})
        gc.collect()
        mx.clear_cache()

    def chunk(self, task: Task, tokens: list[int], start: int, cache: list[Any]) -> mx.array:
        """The logits of one sequence's `tokens`, which are at `start` and may stand for images."""
        if not (self.vision_cache and task.image_inputs):
            return self(mx.array([tokens]), cache)[0]
        embedded = self._model.model.embed_tokens(mx.array(tokens))
        end = start + len(tokens)
        for places, values in self.vision_cache.within(task.image_inputs, start, end):
            embedded[mx.array(places)] = values.astype(embedded.dtype)
        return self._head(self._model.model(None, cache, input_embeddings=embedded[None]))[0]

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return self._head(self._model.model(tokens, cache))

    def convert(self, adapter: Adapter) -> Lora:
        dtype = getattr(mx, self.dtype)
        lora = {
            path: (
                mx.array(layer.a).T.astype(dtype),
                (mx.array(layer.b).T * layer.scale).astype(dtype),
            )
            for path, layer in adapter.items()
            if self._holds(path)
        }
        mx.eval(lora)  # a pending operation could not cross to the engine's thread
        return lora

    def use(self, lora: Lora) -> None:
        """Operations that are built already keep the adapter that they were built with."""
        self._switch.lora = lora

    def new_cache(self) -> list[Any]:
        """Not mlx-lm's `make_prompt_cache`, which ignores max_kv_size for a Llama."""
        window = self._window
        return [RotatingKVCache(window) if window else KVCache() for _ in self._model.layers]

    def _head(self, hidden: mx.array) -> mx.array:
        """In float32: bfloat16 would round a logit of 20 by up to 0.06."""
        hidden = hidden.astype(mx.float32)
        embeddings = self._model.model.embed_tokens
        logits: mx.array
        if "lm_head" in self._model:
            logits = self._model.lm_head(hidden)
        elif isinstance(embeddings, QuantizedEmbedding):
            logits = embeddings.as_linear(hidden)
        else:
            if self._tied_head is None:  # Or MLX would convert the weights at every step.
                self._tied_head = embeddings.weight.astype(mx.float32)
            logits = hidden @ self._tied_head.T
        return logits

    def _parts(self, folder: Path) -> dict[str, Any]:
        """Of a vision model, mlx-vlm runs the encoder, and mlx-lm the text as usual."""
        if not self._info.vision:
            return {}
        require("mlx_vlm", extra="mlx-vision")
        from deployments.backends.mlx import vision

        self.vision_cache = VisionEncoderCache(
            self._info, vision.encoder(folder, getattr(mx, self.dtype))
        )
        return {"get_model_classes": vision.text_classes}

    def _select(self, model: Any) -> None:
        """A shard drops the parts that are not its own."""

    def _holds(self, path: str) -> bool:
        return True

    def _cast(self, path: str, array: mx.array) -> mx.array:
        # DeepSeek's router bias decides between near ties, so it is in float32, like the head.
        exact = path.endswith("e_score_correction_bias") or path.startswith("lm_head.")
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        return array.astype(mx.float32 if exact else getattr(mx, self.dtype))


def _config(folder: Path) -> dict[str, Any]:
    """The config as transformers reads it, in the words that mlx-lm reads."""
    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config: dict[str, Any] = whole.get_text_config().to_dict()
    config["tie_word_embeddings"] = whole.tie_word_embeddings
    if (family := config["model_type"]) not in FAMILIES:
        raise SetupError(
            f"the mlx backend does not run {family!r} models; it runs {', '.join(FAMILIES)}"
        )
    rope = dict(config["rope_parameters"])
    unsupported = {
        "rope_type": rope["rope_type"] not in ROPE_TYPES,
        "attention_factor": rope.get("attention_factor"),
        "truncate": rope.get("truncate") is False,
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        "hidden_act": config["hidden_act"] != "silu",
        "use_sliding_window": "sliding_attention" in (config.get("layer_types") or ())
        or (family == "qwen3_moe" and config["use_sliding_window"]),
        "rope_interleave": config.get("rope_interleave") is False,
        "num_experts_per_tok": family == "deepseek_v3" and config["num_experts_per_tok"] == 1,
    }
    if key := next((key for key, found in unsupported.items() if found), None):
        raise SetupError(f"the mlx backend does not run a model with this {key}")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    if family == "qwen3_moe":
        config.setdefault("num_experts", config.get("num_local_experts"))
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config | {"model_file": None}  # mlx-lm would run it
