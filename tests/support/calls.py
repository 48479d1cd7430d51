"""A tokenizer with the markers of every family, and a tool with awkward arguments."""

import re

from deployments.replies.formats import FORMATS
from deployments.replies.parser import MessageParser
from deployments.replies.thoughts import THOUGHTS
from tests.support import models

BAR = "\uff5c"
# As in the real tokenizers: some markers are special tokens, some are added, and some are text.
SPECIAL = [
    *("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|call|>", "<|constrain|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call_start|>", "<|tool_call_end|>"),
]
ADDED = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function_calls>"),
    *("</function_calls>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    f"{BAR}DSML{BAR}",
    *FORMATS["deepseek_v3"].around,
    *re.findall(f"<{BAR}.*?>", FORMATS["deepseek_v3"].call),
]

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "exact": {"type": "boolean"},
        "place": {"$ref": "#/$defs/Place"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["code"],
    "$defs": {"Place": {"type": "object"}},
}
ARGUMENTS = {
    "code": "  print(東京, {a: [1]})\n\nend",
    "count": -3,
    "exact": False,
    "place": {"odd-key": ["x", True, None, 1.5]},
    "zip": "90210",
}


def tokenizer():
    built = models.byte_tokenizer(SPECIAL)
    built.add_tokens(ADDED)
    built.bos_token = "<|endoftext|>"
    return built


def read(pieces, format="qwen", thought="think", schema=SCHEMA, **options):
    """The reasoning, content and calls of a reply that comes in `pieces`."""
    parser = MessageParser(FORMATS[format].blocks, {"run": schema}, THOUGHTS[thought], **options)
    parts = [parser.feed(piece, last=i == len(pieces)) for i, piece in enumerate(pieces, 1)]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [tuple(call) for part in parts for call in part.calls],
    )
