"""A model's config as transformers reads it, in the words that mlx-lm reads."""

import copy
from typing import Any


def translate(whole: Any) -> dict[str, Any]:
    """The text model's keys. mlx-lm ignores those that it does not know: see twin.py."""
    text = whole.get_text_config()
    config: dict[str, Any] = text.to_dict()
    for alias, key in text.attribute_map.items():
        if key in config:
            config.setdefault(alias, config[key])
    tied = getattr(whole, "tie_word_embeddings", config.get("tie_word_embeddings"))
    config["tie_word_embeddings"] = bool(tied)
    if not config.get("head_dim") and config.get("num_attention_heads"):
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    config = _layer_pattern(config) | config | _rope(config)
    config["model_file"] = None  # mlx-lm would run it
    # Some of mlx-lm's text models exist only inside a multimodal class, which looks here.
    return config | {"text_config": copy.deepcopy(config)}


def window_of_all_layers(whole: Any) -> int | None:
    """mlx-lm runs Mistral and its like with no window. A rotating cache gives them one."""
    text = whole.get_text_config()
    if hasattr(type(text), "sliding_window") and not getattr(text, "layer_types", None):
        return text.sliding_window or None
    return None


def rope_parameters(config: dict[str, Any], layer_type: str) -> dict[str, Any]:
    """A config has one set of them, or a set for each type of layer."""
    rope = config.get("rope_parameters") or {}
    return dict(rope.get(layer_type, rope) or {})


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that `rope_parameters` has replaced."""
    rope = rope_parameters(config, "full_attention")
    if "rope_theta" not in rope:
        return {}
    scaled = rope["rope_type"] != "default"
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": rope | {"type": rope["rope_type"]} if scaled else None,
        "rope_local_base_freq": rope_parameters(config, "sliding_attention").get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1.0),
        "rotary_pct": rope.get("partial_rotary_factor", 1.0),
        "rotary_emb_base": rope["rope_theta"],
    }


def _layer_pattern(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that `layer_types` and `per_layer_config` have replaced."""
    layer_types = config.get("layer_types") or []
    if "full_attention" not in layer_types:
        return {}
    first = layer_types.index("full_attention")
    overrides = {int(layer): keys for layer, keys in config.get("per_layer_config", {}).items()}
    full = config | overrides.get(first, {})
    return {
        "full_attention_interval": first + 1,
        "sliding_window_pattern": first + 1,
        "global_head_dim": full.get("head_dim"),
        "num_global_key_value_heads": full.get("num_key_value_heads"),
    }
