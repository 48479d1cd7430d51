"""The text model inside a multimodal one, as a trainer has it who loads only that."""

import copy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from weights.names import text_name


def text_model(whole: Any) -> Any:
    """It shares the decoder and the head with `whole`, under the text model's names."""
    config = whole.config.get_text_config()
    with torch.device("meta"):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            text = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        else:  # transformers has no such class, but mlx-lm may.
            text = type(whole)(copy.deepcopy(whole.config))
    text.model = next(
        module
        for name, module in whole.named_modules()
        if name != "model" and text_name(name) == "model"
    )
    text.set_output_embeddings(whole.get_output_embeddings())
    return text
