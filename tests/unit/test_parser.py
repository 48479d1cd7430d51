"""Reasoning and tool calls, read from text. No graph."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.backends.grammar import Grammars
from deployments.ingress.common import forcing
from deployments.ingress.common.parser import MessageParser
from deployments.tool_formats import FORMATS, pick
from deployments.vocabulary import Vocabulary
from tests.support.models import EOS, chat_template
from weights.model.describe import describe

SCHEMAS = {"add": {"properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}}
ARGUMENTS = {"a": 2, "note": "7"}
CALL = '{"name": "add", "arguments": {"a": 2, "note": "7"}}'


def read(pieces, format=FORMATS["qwen"], thinking=False):
    parser = MessageParser(thinking, format.blocks, SCHEMAS)
    parts = [parser.feed(piece, last=i == len(pieces)) for i, piece in enumerate(pieces, 1)]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [tuple(call) for part in parts for call in part.calls],
    )


@pytest.mark.parametrize(
    ("template", "name", "count", "end"),
    [
        ("qwen2_5", "qwen", 2, "<|im_end|>"),
        ("qwen3", "qwen", 2, "<|im_end|>"),
        ("qwen3_6", "qwen", 2, "<|im_end|>"),
        ("llama3_1", "llama", 1, "<|eot_id|>"),
        ("deepseekv3", "deepseek_v3", 2, "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_calls_as_the_real_templates_write_them(template, name, count, end):
    jinja = chat_template(template)
    assert pick("auto", jinja) is FORMATS[name]
    arguments = CALL[29:-1] if name == "deepseek_v3" else ARGUMENTS  # that one quotes nothing
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    turns = [
        {"role": "user", "content": "QUESTION"},
        {
            "role": "assistant",
            "content": None if name == "deepseek_v3" else "",
            "tool_calls": [call] * count,
        },
    ]
    [text], _ = render_jinja_template([turns], chat_template=jinja, bos_token="", eos_token=end)
    start = min(i for block in FORMATS[name].blocks if (i := text.find(block.opening)) >= 0)
    written = text[start:].partition(end)[0]
    assert read([written], FORMATS[name]) == ("", "", [("add", ARGUMENTS)] * count)


@pytest.mark.parametrize(
    ("name", "text", "content", "count"),
    [
        ("qwen", f"Let me see.\n\n<tool_call>\n{CALL}\n</tool_call>\n", "Let me see.", 1),
        ("qwen", f"<tool_call>{CALL}", "", 1),
        ("qwen", "<tool_call>{oops}</tool_call> and ", None, 0),
        ("qwen", '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', None, 0),
        ("qwen", f"<tool_call>{CALL[:-5]}", None, 0),
        ("qwen", "<tool_call>" + "[" * 5000, None, 0),
        ("qwen", "a < b <tool", None, 0),
        ("llama", f"<|python_tag|>{CALL}; {CALL}", "", 2),
        ("llama", '{"name": "Bob", "age": 3}', None, 0),
        ("llama", f"Such as {CALL}", None, 0),
        ("llama", "<|python_tag|>__import__('os').getpid()", None, 0),
        ("deepseek_v3", f"```json\n{CALL.replace('arguments', 'parameters')}\n```", "", 1),
        ("deepseek_v3", '```json\n{"name": "Bob", "parameters": {}}\n```', None, 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_whole_call_stays_content(name, text, content, count):
    expected = ("", text if content is None else content, [("add", ARGUMENTS)] * count)
    assert read([text], FORMATS[name]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>why</think>so", ("why", "so", [])),
        ("why</think>so", ("why", "so", [])),
        ("\n<think>cut off </thi", ("cut off </thi", "", [])),
        (f"<tool_call>{CALL}</tool_call></think>no", (f"<tool_call>{CALL}</tool_call>", "no", [])),
        (f"hm</think>\n<tool_call>{CALL}</tool_call>", ("hm", "", [("add", ARGUMENTS)])),
    ],
)
def test_reasoning(text, expected):
    assert read([text], thinking=True) == expected


def test_a_thought_may_be_spelled_out_before_a_constrained_answer(tiny):
    model = describe("tiny", tiny.source, None, None)
    grammar = forcing.grammar('"Yes"', True, Vocabulary.from_json(model.tokenizer_json))

    def may_end(*pieces):
        output = [token for piece in pieces for token in tiny.tokenizer.encode(piece)]
        return Grammars(model).cursor(grammar).allowed(output)[EOS]

    assert may_end("<think>Well,\nno.</think>", "Yes")
    assert not any(
        [may_end("Yes"), may_end("so</think>", "No"), may_end("a</think>b</think>", "Yes")]
    )


MARKERS = {m for f in FORMATS.values() for b in f.blocks for m in (b.opening, b.closing) if m}
MARKERS |= {piece for format in FORMATS.values() for piece in format.call}
WORDS = [
    *sorted(MARKERS),
    CALL,
    CALL,
    "<think>",
    "</think>",
    "<",
    "</",
    " ",
    "\n",
    "add",
    "{}",
    "é",
]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(WORDS), max_size=10).map("".join),
    st.sampled_from(sorted(FORMATS)),
    st.booleans(),
    st.integers(1, 9),
)
def test_the_result_is_the_same_wherever_the_text_is_cut(text, name, thinking, size):
    pieces = [text[i : i + size] for i in range(0, len(text), size)]
    whole = read([text], FORMATS[name], thinking)
    assert read([*pieces, ""], FORMATS[name], thinking) == whole
    if not thinking and not whole[2]:
        assert whole[1] == text
