"""Which class of transformers a checkpoint is loaded as, by the graph and by a trainer alike."""

from typing import Any


def is_multimodal(config: Any) -> bool:
    """Whether it is a causal text model inside a larger one."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    inside = config.get_text_config() is not config and not config.is_encoder_decoder
    return inside and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(multimodal: bool) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
