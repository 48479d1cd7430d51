"""Tools, reasoning and structured output, through the real `openai` client.

A random model says nothing sensible, so a constraint makes it say what a test needs.
"""

import json
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from deployments.replies.formats import FORMATS
from tests.support import memory, qwenlike
from tests.support.models import TOLERANCE, gap, ids, logprobs

ASK = [{"role": "user", "content": "Weather in Oslo?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Oslo", "東京"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
CALL = '{"name": "weather", "arguments": {"city": "東京"}}'


@pytest.fixture(scope="module")
def qwenish(tmp_path_factory):
    return qwenlike.build(tmp_path_factory.mktemp("qwenish"))


@pytest.fixture(scope="module")
def served(qwenish):
    with memory.deploy(model=qwenish.source, dtype="float32") as graph:
        graph.wait_for_replicas(1)
        yield graph


@pytest.fixture(scope="module")
def api(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, timeout=120) as client:
        yield client


@pytest.fixture
def ask(api, qwenish):
    """The choices, after checking that a stream of the same request adds up to them."""

    def summary(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or []]
        thought = getattr(message, "reasoning_content", None)
        return thought, message.content or "", calls, choice.finish_reason

    def ask(extra=None, **fields):
        fields = {"model": qwenish.source, "messages": ASK, "seed": 0, "max_tokens": 200, **fields}
        fields["extra_body"] = {"return_token_ids": True, **(extra or {})}
        whole = api.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot.choices
        assert list(map(summary, streamed)) == list(map(summary, whole.choices))
        return whole

    return ask


def saying(tokenizer, *pieces):
    marker = tokenizer.get_added_vocab().get
    words = (f"<[{marker(piece)}]>" if marker(piece) else json.dumps(piece) for piece in pieces)
    return {"grammar": f"start: {' '.join(words)}"}


def test_reasoning_then_content_then_calls(ask, qwenish):
    call = "<tool_call>", f"\n{CALL}\n", "</tool_call>"
    said = saying(qwenish.tokenizer, "<think>", "Hm 🤔", "</think>", "Wait.\n", *call, "\n", *call)
    [choice] = ask({**said, "reasoning_content": True}, tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.reasoning) == ("Hm 🤔", "Hm 🤔")
    assert (message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert [json.loads(c.function.arguments) for c in message.tool_calls] == [{"city": "東京"}] * 2
    assert len({call.id for call in message.tool_calls}) == 2

    [one] = ask(said, tools=TOOLS, parallel_tool_calls=False).choices
    assert (one.message.content, len(one.message.tool_calls)) == ("<think>Hm 🤔</think>Wait.", 1)
    [plain] = ask(said, tools=TOOLS, tool_choice="none").choices
    assert (CALL in plain.message.content, plain.finish_reason) == (True, "stop")


def test_a_template_that_closes_the_thought_leaves_no_reasoning(ask, qwenish):
    for variables in ({"enable_thinking": False}, '{"enable_thinking": false}'):
        extra = {"choice": ["Yes"], "reasoning_content": True, "chat_template_kwargs": variables}
        reply = ask(extra)
        assert qwenish.tokenizer.decode(reply.prompt_token_ids).endswith("</think>\n\n")
        assert reply.choices[0].message.content == "Yes"


def test_a_constraint_leaves_the_thought_free(ask, qwenish):
    close = str(qwenish.tokenizer.convert_tokens_to_ids("</think>"))
    extra = {"structured_outputs": {"choice": ["Yes", "No"]}, "reasoning_content": True}
    choices = ask(extra, n=4, logit_bias={close: 10}).choices
    assert {choice.message.content for choice in choices} <= {"Yes", "No"}
    assert any(getattr(choice.message, "reasoning_content", None) for choice in choices)


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"choice": ["a<tool_call>"]}, "a<tool_call>"),
        ({"regex": "a<tool_call>"}, "a<tool_call>"),
        ({"json_schema": {"const": "a<tool_call>"}}, '"a<tool_call>"'),
    ],
)
def test_a_constraint_may_hold_an_added_token(ask, qwenish, constraint, text, thinks):
    close = str(qwenish.tokenizer.convert_tokens_to_ids("</think>"))
    [choice] = ask({**constraint, "reasoning_content": thinks}, logit_bias={close: 10}).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


@pytest.mark.parametrize("format", ["qwen", "llama", "deepseek_v3", "deepseek_v31"])
def test_a_required_call_is_made_in_the_format_that_is_named(ask, qwenish, format):
    last = qwenish.tokenizer.convert_tokens_to_ids(FORMATS["deepseek_v3"].around[1])
    extra, end = {"tool_format": format}, {"2": 5, str(last): 10}
    for choice in ask(
        extra, tools=TOOLS, tool_choice="required", n=3, logit_bias=end, max_tokens=900
    ).choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        for call in choice.message.tool_calls:
            allowed = {"weather": [{"city": "Oslo"}, {"city": "東京"}], "clock": [{}]}
            assert json.loads(call.function.arguments) in allowed[call.function.name]
    named = {"type": "function", "function": {"name": "clock"}}
    [choice] = ask(extra, tools=TOOLS, tool_choice=named).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["clock"]
    marker = qwenish.tokenizer.convert_tokens_to_ids("<tool_call>")
    assert (choice.token_ids[0] == marker) == (format == "qwen")


def test_a_history_with_calls_and_parts_renders_as_transformers_does(ask, qwenish):
    first = ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    said = first.choices[0].message
    [call] = said.tool_calls
    parts = [{"type": "text", "text": "Weather"}, {"type": "text", "text": "in Oslo?"}]
    sent = [
        {"role": "developer", "content": "Be brief.", "name": None},
        {"role": "user", "content": parts},
        said.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "rain"},
    ]
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    meant = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather\nin Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "rain"},
    ]
    expected = qwenish.tokenizer.apply_chat_template(meant, tools=TOOLS, add_generation_prompt=True)
    assert ask(messages=sent, tools=TOOLS, max_tokens=1).prompt_token_ids == expected["input_ids"]


def test_the_clients_own_parse(api, qwenish):
    class Forecast(pydantic.BaseModel):
        sky: Literal["clear", "rain"]
        windy: bool

    reply = api.chat.completions.parse(
        model=qwenish.source, messages=ASK, response_format=Forecast, n=3, max_tokens=60
    )
    assert all(isinstance(choice.message.parsed, Forecast) for choice in reply.choices)


def test_any_script_streams_whole_and_has_true_bytes(ask):
    text = "naïve 東京 مرحبا हिन्दी 👩\u200d👩\u200d👧 🇳🇴\u2028end"
    [choice] = ask({"choice": [text]}, logprobs=True, top_logprobs=2).choices
    assert choice.message.content == text
    entries = choice.logprobs.content[:-1]
    assert b"".join(bytes(entry.bytes) for entry in entries) == text.encode()
    assert any("\ufffd" in entry.token for entry in entries)


def test_fields_sent_by_habit(ask):
    nulls = dict.fromkeys(["stop", "tools", "tool_choice", "response_format", "logit_bias", "n"])
    habits = {"user": "me", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}
    assert ask({**nulls, **habits, "functions": None}, max_tokens=2).usage.completion_tokens == 2


def test_usage_in_every_chunk(api, qwenish):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.completions.create(
        model=qwenish.source, prompt=ids(3), stream=True, stream_options=options, seed=0
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts == sorted(counts), counts[-1]) == (True, 16)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [0, 3])
def test_echo_has_the_prompts_logprobs(api, qwenish, count, stream):
    prompt = qwenish.tokenizer.encode(text := "Once upon a time")
    asked = {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": count, "stream": stream}
    reply = api.completions.create(
        model=qwenish.source, extra_body={"return_token_ids": True}, **asked
    )
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    output = [token for part in parts for token in part.token_ids]
    assert "".join(part.text for part in parts) == text + qwenish.tokenizer.decode(output)
    first, *rest = [value for part in parts for value in part.logprobs.token_logprobs]
    assert (first, len(output), parts[-1].finish_reason) == (None, count, "length")
    assert gap(rest, logprobs(qwenish.base, prompt[:1], prompt[1:] + output)) < TOLERANCE


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
        ),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"json_schema": {"type": "colour"}}, "json_schema"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs"),
        ({"chat_template_kwargs": "{"}, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"stop": "\ud800"}, "stop"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "chat_template_kwargs"),
        (
            {"tools": [{"name": "f", "parameters": {"$ref": "#/no"}}], "tool_choice": "required"},
            "tools",
        ),
    ],
)
def test_refusals_name_the_field(http, fields, param):
    reply = http.post("/v1/chat/completions", content=json.dumps({"messages": ASK, **fields}))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_sent_back_reply_keeps_the_ids_of_all_its_calls(api, served, qwenish, policy, parallel):
    call = "<tool_call>", '{"name":"weather","arguments":{"city":"Oslo"}}', "</tool_call>"
    options = {"model": "default", "tools": TOOLS, "parallel_tool_calls": parallel}
    extra = {"session": policy, "return_token_ids": True}
    first = api.chat.completions.create(
        messages=ASK, extra_body=extra | saying(qwenish.tokenizer, *call, *call), **options
    )
    message = first.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in message.tool_calls
    ]
    second = api.chat.completions.create(
        messages=[*ASK, message, *results], max_tokens=2, extra_body=extra, **options
    )
    [trajectory] = served.client.trajectory(policy)
    assert len(results) == 1 + parallel
    assert sum(trajectory.mask) == sum(one.usage.completion_tokens for one in (first, second))
