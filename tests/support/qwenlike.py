"""A tiny model with Qwen3's chat template, and a token for each of its markers."""

import json

from deployments.replies.formats import FORMATS
from tests.support import models

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def build(folder):
    model = models.Model(models.build(folder, "llama", vocab_size=49216))
    model.tokenizer.add_tokens(MARKERS)
    # As special tokens, which text leaves out by default.
    model.tokenizer.add_tokens(list(FORMATS["deepseek_v3"].around), special_tokens=True)
    model.tokenizer.chat_template = models.chat_template("qwen3")
    model.tokenizer.save_pretrained(model.source)
    return model


def saying(model, *pieces):
    """The options that make a random model say `pieces`, with one token for each marker."""
    marker = model.tokenizer.get_added_vocab().get
    words = (f"<[{marker(piece)}]>" if marker(piece) else json.dumps(piece) for piece in pieces)
    return {"grammar": f"start: {' '.join(words)}"}
