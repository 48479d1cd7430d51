"""Tokens that transformers reads as others, which an engine with its own models must do too."""

from typing import Any


def substitutes(config: Any) -> dict[int, int]:
    """Gemma 4 reads the marks of media as padding. `config` is that of the whole model."""
    if not config.model_type.startswith("gemma4"):
        return {}
    marks = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return {mark: config.get_text_config().pad_token_id for mark in marks if mark is not None}
