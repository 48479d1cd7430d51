"""Reasoning and tool calls, read from text. No graph."""

import re
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.config import ToolFormatName
from deployments.replies.formats import FORMATS
from deployments.replies.readers import ToolCall
from deployments.replies.thoughts import THOUGHTS
from tests.support.calls import ARGUMENTS, read

CALL = '{"name": "run", "arguments": {"count": 2}}'
MADE = ("run", {"count": 2})
TAGGED = f"<tool_call>{CALL}</tool_call>"


def tags(body):
    return f"<tool_call>\n<function=run>\n{body}</function>\n</tool_call>"


def test_the_config_names_every_format():
    assert set(get_args(ToolFormatName)) == {"auto", *FORMATS}


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_may_hold_the_markers_that_close_a_call(name):
    format = FORMATS[name]
    closings = " ".join(block.closing or "" for block in format.blocks)
    call = ToolCall("run", ARGUMENTS | {"code": f'it\'s "{closings}" \\ NAME VALUE )\n('})
    calls = [call] if format.between is None else [call, ToolCall("other-tool", {})]
    text = format.write(calls)
    assert read([text], name) == read(text, name) == ("", "", calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_short_never_becomes_another(name):
    text = FORMATS[name].write([call := ToolCall("run", {"code": "a", "count": 25})])
    for end in range(len(text)):
        assert read([text[:end]], name) in [("", text[:end], []), ("", "", [call])]


@pytest.mark.parametrize("name", FORMATS)
def test_the_call_that_a_model_is_shown_is_one_that_we_read(name):
    example = FORMATS[name].describe([]).partition("write:\n")[2]
    said = example.replace("<a JSON object>", '{"<parameter>": "<value>"}')
    said = re.sub("<(name|parameter|value)>", r"\1", said)
    assert read([said], name)[2] == [("name", {"parameter": "value"})]


@pytest.mark.parametrize(
    ("name", "text", "content", "count"),
    [
        ("qwen", f"Let me see.\n\n<tool_call>\n{CALL}\n</tool_call>\n", "Let me see.", 1),
        ("qwen", f"<tool_call>{CALL}", "", 1),
        ("qwen", f"<tool_call>{{oops}}</tool_call>{TAGGED}", "<tool_call>{oops}</tool_call>", 1),
        ("qwen", '<tool_call>{"name": "run", "arguments": {"a": NaN}}</tool_call>', None, 0),
        ("qwen", '<tool_call>{"name": "run", "arguments": {"a": 1e999}}</tool_call>', None, 0),
        ("qwen", r'<tool_call>{"name": "run", "arguments": {"a": "\ud800"}}</tool_call>', None, 0),
        ("qwen", f'<tool_call>{CALL[:-1]}, "name": "erase"}}</tool_call>', None, 0),
        ("qwen", "<tool_call>" + "[" * 5000, None, 0),
        ("qwen", "a < b <tool", None, 0),
        ("qwen", tags("<parameter=code>\na\n<parameter=count>\n2\n</parameter>\n"), None, 0),
        ("qwen", tags("<parameter=count>\n2\n</parameter>\n<parameter=code>\na\n"), None, 0),
        ("qwen", tags("<parameter=count>\n2\n</parameter>\ncode: a\n"), None, 0),
        ("qwen", tags("</function>\n<function=erase>\n"), None, 0),
        ("glm47", "<tool_call>run<arg_key>count</arg_key>2</tool_call>", None, 0),
        ("glm47", TAGGED, None, 0),
        ("lfm2", "<|tool_call_start|>[run(2)]<|tool_call_end|>", None, 0),
        ("lfm2", "<|tool_call_start|>[run(count=1+1)]<|tool_call_end|>", None, 0),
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
    expected = ("", text if content is None else content, [MADE] * count)
    assert read([text], name) == read(text, name) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "90210", "90210"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": ["integer", "string"]}, "7", "7"),
        ({"$ref": "#/$defs/Zip"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "7", 7),
        ({"$ref": "#/properties/x"}, "7", "7"),
        ({"$ref": "#/nowhere"}, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_a_tags_value_takes_its_type_from_the_schema(schema, text, value):
    named = {"Zip": {"type": "string"}, "Count": {"type": "integer"}}
    root = {"properties": {"x": schema}, "$defs": named}
    [(_, arguments)] = read([tags(f"<parameter=x>\n{text}\n</parameter>\n")], schema=root)[2]
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>why</think>so", ("why", "so", [])),
        ("why</think>so <think>", ("why", "so <think>", [])),
        ("\n<think>cut off </thi", ("cut off </thi", "", [])),
        (f"{TAGGED}</think>no", (TAGGED, "no", [])),
        (f"{TAGGED}? Yes.</think>\n{TAGGED}", (f"{TAGGED}? Yes.", "", [MADE])),
        (f"{TAGGED}? Or", (f"{TAGGED}? Or", "", [])),
        (f"I forget to stop.{TAGGED}", ("I forget to stop.", "", [MADE])),
    ],
)
def test_reasoning(text, expected):
    assert read([text], thinking=True) == read(text, thinking=True) == expected


def test_a_draft_is_no_call_even_if_the_thought_stays_in_the_content():
    thought = f"<think>{TAGGED}</think>"
    assert read(f"{thought}\n{TAGGED}", thought_to="content") == ("", thought, [MADE])


def test_a_bare_call_may_follow_a_thought():
    assert read(f"<think>hm</think>\n{CALL}", "llama") == ("hm", "", [MADE])


def test_the_channels_of_gpt_oss():
    start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.run <|constrain|>json<|message|>{"count":2}'
    preamble = "commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>"
    assert read(f"{start}final<|message|>Yes.", "gpt_oss", "gpt_oss") == ("Hm.", "Yes.", [])
    assert read(start + preamble + call, "gpt_oss", "gpt_oss") == ("Hm.", "Wait.", [MADE])


@st.composite
def replies(draw):
    name = draw(st.sampled_from(sorted(FORMATS)))
    thought = name if name in THOUGHTS else "think"
    own, call = THOUGHTS[thought], FORMATS[name].write([ToolCall("run", {"code": "a"})])
    words = [call, own.opening, own.closing, own.after, own.answer, *"<\"'\\ \n{é"]
    cut = st.integers(0, len(call))
    halves = cut.map(lambda at: call[:at]) | cut.map(lambda at: call[at:])
    return name, thought, "".join(draw(st.lists(st.sampled_from(words) | halves, max_size=8)))


@settings(max_examples=600, derandomize=True, deadline=None)
@given(replies(), st.booleans(), st.sampled_from(["reasoning", "content"]), st.integers(1, 9))
def test_the_result_is_the_same_wherever_the_text_is_cut(reply, thinking, thought_to, size):
    name, thought, text = reply
    pieces = [text[i : i + size] for i in range(0, len(text), size)]
    options = {"thinking": thinking, "thought_to": thought_to}
    whole = read([text], name, thought, **options)
    assert read([*pieces, ""], name, thought, **options) == whole
    if thought_to == "content" and not (whole[2] or THOUGHTS[thought].frames):
        assert whole[1] == text
