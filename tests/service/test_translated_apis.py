"""The Responses API and the Messages API, through their real clients, held against chat.

A random model says nothing sensible, so a constraint makes it say what a test needs.
"""

import json
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent

from rollgraph import PromptTooLong
from tests.support import memory, qwenlike
from tests.support.images import RED, data_url
from tests.support.models import CONTEXT, assert_sampled_from

ASK = [{"role": "user", "content": "Weather in Oslo?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The sky now"}
CHAT_TOOLS = [{"type": "function", "function": {**WEATHER, "parameters": CITY}}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER, "parameters": CITY, "strict": False}]
ANTHROPIC_TOOLS = [{**WEATHER, "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
CALL = "<tool_call>", '\n{"name": "weather", "arguments": {"city": "東京"}}\n', "</tool_call>"
WHOLE_TURN = "<think>", "Hm 🤔", "</think>", "Wait.\n", *CALL, "\n", *CALL
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
NO_THINKING = {"thinking": {"type": "disabled"}}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "rain"]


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
def messages(served):
    with anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as api:
        yield api.messages


@pytest.fixture
def respond(api):
    """A response that fits OpenAI's types, after checking that its stream gives the same."""

    def summary(response):
        hidden = {"id": True, "call_id": True, "content": {"__all__": {"logprobs"}}}
        items = [item.model_dump(exclude=hidden) for item in response.output]
        usage = response.usage.model_dump(exclude={"input_tokens_details"})
        return items, response.status, usage, response.token_ids

    def respond(extra=None, **fields):
        fields = {"model": "default", "input": ASK, "max_output_tokens": 200, **fields}
        fields["extra_body"] = {"return_token_ids": True, "seed": 0, **(extra or {})}
        whole = Response.model_validate(api.responses.create(**fields).to_dict())
        events = list(api.responses.create(**fields, stream=True))
        for event in events:
            EVENT.validate_python(event.to_dict())
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert summary(events[-1].response) == summary(whole)
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(pieces) == whole.output_text
        return whole

    return respond


@pytest.fixture
def message(messages):
    """A message that fits Anthropic's types, after checking that its stream gives the same."""

    def summary(reply):
        blocks = [b.model_dump(exclude={"id"}, exclude_none=True) for b in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage

    def message(extra=None, **fields):
        fields = {"model": "default", "messages": ASK, "max_tokens": 200, **fields}
        fields["extra_body"] = {"return_token_ids": True, "seed": 0, **(extra or {})}
        whole = Message.model_validate(messages.create(**fields).to_dict())
        with messages.stream(**fields) as stream:
            [end] = [event for event in stream if event.type == "message_delta"]
            assert summary(stream.get_final_message()) == summary(whole)
        assert end.token_ids == whole.token_ids
        return whole

    return message


def test_a_response_with_reasoning_text_and_calls(respond, qwenish):
    reply = respond(qwenlike.saying(qwenish, *WHOLE_TURN), tools=RESPONSES_TOOLS)
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Hm 🤔", "Wait.")
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("weather", {"city": "東京"})] * 2
    assert (reply.status, len({call.call_id for call in calls})) == ("completed", 2)
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens


def test_a_response_counts_the_tokens_from_the_cache(api):
    fields = {"model": "default", "input": "Say it again. " * 20, "max_output_tokens": 1}
    first, second = (api.responses.create(**fields).usage for _ in range(2))
    streamed = list(api.responses.create(**fields, stream=True))[-1].response.usage
    assert first.input_tokens_details.cached_tokens < first.input_tokens / 2
    assert first.input_tokens / 2 < second.input_tokens_details.cached_tokens < first.input_tokens
    assert streamed.input_tokens_details == second.input_tokens_details


def test_a_message_with_thinking_text_and_calls(message, qwenish):
    reply = message(qwenlike.saying(qwenish, *WHOLE_TURN), tools=ANTHROPIC_TOOLS)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm 🤔", "Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "東京"})] * 2


def test_one_conversation_is_one_prompt_over_every_api(api, respond, message, messages, qwenish):
    said = qwenlike.saying(qwenish, *WHOLE_TURN)
    extra = said | {"reasoning_content": True, "return_token_ids": True}
    chat = [{"role": "system", "content": "Be brief."}, *ASK]
    fields = {"model": "default", "tools": CHAT_TOOLS, "extra_body": extra}
    turn = api.chat.completions.create(messages=chat, **fields).choices[0].message
    chat += [
        turn,
        *({"role": "tool", "tool_call_id": c.id, "content": "rain"} for c in turn.tool_calls),
    ]
    expected = api.chat.completions.create(messages=chat, max_tokens=1, **fields).prompt_token_ids
    assert all(word in qwenish.tokenizer.decode(expected) for word in ("Hm", "Wait", "rain"))

    fields = {"instructions": "Be brief.", "tools": RESPONSES_TOOLS}
    items = respond(said, **fields).output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        for call in items[2:]
    ]
    again = respond(input=[*ASK, *items, *results], max_output_tokens=1, **fields)
    assert again.prompt_token_ids == expected

    fields = {"system": [{"type": "text", "text": "Be brief."}], "tools": ANTHROPIC_TOOLS}
    blocks = message(said, **fields).content
    results = [{"type": "tool_result", "tool_use_id": b.id, "content": "rain"} for b in blocks[2:]]
    fields["messages"] = [
        *ASK,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": results},
    ]
    assert message(max_tokens=1, **fields).prompt_token_ids == expected
    assert messages.count_tokens(model="default", **fields).input_tokens == len(expected)


def test_our_options_and_fields(respond, message, served, qwenish, policy):
    served.client.publish(adapter := qwenish.adapter(1), policy=policy)
    logprobs = {"include": ["message.output_text.logprobs"], "reasoning": {"effort": "none"}}
    response = respond(model=policy, max_output_tokens=5, temperature=0.7, **logprobs)
    assert [e.logprob for e in response.output[0].content[0].logprobs] == [
        entry["logprob"] for entry in response.logprobs
    ]
    extra = {"temperature": 0.7, "logprobs": True}
    for reply in (response, message(extra, model=policy, max_tokens=5)):
        got = [entry["logprob"] for entry in reply.logprobs]
        sampled = reply.prompt_token_ids, reply.token_ids, got, 0.7
        assert_sampled_from(adapter, *sampled, unlike=qwenish.base)
        assert reply.weight_versions == [{"version": "1", "start": 0, "end": 5}]


def test_why_a_reply_ended(respond, message):
    cut = respond(max_output_tokens=2, reasoning={"effort": "none"})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert message(max_tokens=2).stop_reason == "max_tokens"
    said = {"choice": ["One. Two."]}
    assert message(said, **NO_THINKING).stop_reason == "end_turn"
    stopped = message(said, stop_sequences=["Two"], **NO_THINKING)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Two")
    full = message(messages=[{"role": "user", "content": "a " * (CONTEXT - 20)}])
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(message, qwenish):
    reply = message(messages=[*ASK, {"role": "assistant", "content": "It is"}], max_tokens=2)
    assert qwenish.tokenizer.decode(reply.prompt_token_ids).endswith("It is")
    assert [block.type for block in reply.content] == ["text"]


def test_forced_calls_and_formats(api, respond, message, messages):
    plain = {"reasoning": {"effort": "none"}}
    named = {"type": "function", "name": "weather"}
    [call] = respond(tools=RESPONSES_TOOLS, tool_choice=named, **plain).output
    assert json.loads(call.arguments)["city"] in ("Oslo", "東京")
    for choice in (
        {"type": "tool", "name": "weather"},
        {"type": "any", "disable_parallel_tool_use": True},
    ):
        [call] = message(tools=ANTHROPIC_TOOLS, tool_choice=choice, **NO_THINKING).content
        assert call.input["city"] in ("Oslo", "東京")
    with api.responses.stream(model="default", input="Hi", text_format=Forecast, **plain) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Forecast)
    fields = {"model": "default", "messages": ASK, "max_tokens": 60, **NO_THINKING}
    assert isinstance(messages.parse(output_format=Forecast, **fields).parsed_output, Forecast)


def test_a_chat_that_is_too_long_is_refused_in_words_that_agents_know(api, messages, served):
    chat = [{"role": "user", "content": "a " * CONTEXT}]
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        api.chat.completions.create(model="default", messages=chat)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.BadRequestError) as refusal:
        api.responses.create(model="default", input=chat, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(model="default", messages=chat, max_tokens=1)
    assert messages.count_tokens(model="default", messages=chat).input_tokens > CONTEXT
    with served.connect("http") as client, pytest.raises(PromptTooLong):
        client.generate([chat])


def test_hints_are_accepted_and_a_model_is_found(api, messages, qwenish):
    hint = {"model": "default", "prompt_cache_retention": "24h"}
    assert api.chat.completions.create(messages=ASK, max_tokens=1, **hint).choices
    assert api.responses.create(input=ASK, max_output_tokens=1, **hint).output
    for name in (qwenish.source, "default"):
        card = api.models.retrieve(name)
        assert (card.id, card.max_model_len) == (name, CONTEXT)
    with pytest.raises(openai.NotFoundError, match="nothing"):
        api.models.retrieve("nothing")
    with pytest.raises(anthropic.NotFoundError, match="model: there is no policy"):
        messages.create(model="nothing", messages=ASK, max_tokens=1)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"previous_response_id": "resp-1"}, "previous_response_id", "whole conversation"),
        ({"background": True}, "background", "background"),
        ({"store": True}, "store", "store"),
        ({"truncation": "auto"}, "truncation", "auto"),
        ({"max_tool_calls": 1}, "max_tool_calls", "max_tool_calls"),
        ({"include": ["file_search_call.results"]}, "include", "file_search_call"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "item_reference"),
        ({"input": user({"type": "input_file", "file_id": "a"})}, "input", "input_file"),
        ({"input": user({"type": "input_image", "image_url": data_url(RED)})}, "images", "text"),
        ({"input": []}, "input", "input:"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text", "text:"),
        ({"messages": ASK}, "messages", "messages"),
        ({"n": 2}, "n", "one rollout"),
    ],
)
def test_what_a_response_cannot_honour_is_named(served, fields, param, named):
    reply = httpx.post(f"{served.url}/v1/responses", json={"input": "a", **fields})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], named in error["message"]) == (400, param, True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{**ANTHROPIC_TOOLS[0], "defer_loading": True}]}, "defer_loading"),
        ({"messages": user({"type": "document", "source": {}})}, "document"),
        ({"mcp_servers": []}, "mcp_servers"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ],
)
def test_what_a_message_cannot_honour_is_named(served, fields, named):
    reply = httpx.post(f"{served.url}/v1/messages", json={"messages": ASK, **fields})
    body = reply.json()
    assert (reply.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert named in body["error"]["message"]
