"""The HTTP routes, through the real `openai` client."""

import json
from collections import defaultdict

import httpx
import openai
import pytest

from tests.support import memory, models
from tests.support.graphs import eventually
from tests.support.models import CONTEXT, EOS, TOLERANCE, gap, ids

CHAT = [{"role": "user", "content": "Hello there"}]
IDS = {"return_token_ids": True}
# Makes the end token likely, so that lengths are uneven.
UNEVEN = {"n": 8, "seed": 1, "max_tokens": 10, "logit_bias": {str(EOS): 10}}


@pytest.fixture
def api(graph):
    with openai.OpenAI(base_url=f"{graph.url}/v1", api_key="none", max_retries=0) as api:
        yield api


def test_completions(api, tiny):
    reply = api.completions.create(
        model=tiny.source,
        prompt=[ids(5), ids(9, 1)],
        logprobs=2,
        temperature=0.6,
        n=2,
        extra_body=IDS,
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (14, 64)
    assert reply.logprobs_mode == "processed"
    for choice, prompt in zip(reply.choices, [ids(5)] * 2 + [ids(9, 1)] * 2, strict=True):
        assert (choice.prompt_token_ids, choice.finish_reason) == (prompt, "length")
        assert choice.text == tiny.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        expected = models.logprobs(tiny.base, prompt, choice.token_ids, 0.6)
        assert gap(choice.logprobs.token_logprobs, expected) < TOLERANCE
        assert {len(top) for top in choice.logprobs.top_logprobs} <= {2, 3}
        assert choice.weight_versions == [{"version": "0", "start": 0, "end": 16}]


def test_chat(api, tiny):
    reply = api.chat.completions.create(
        model=tiny.source,
        messages=CHAT,
        logprobs=True,
        top_logprobs=3,
        user="me",
        extra_body=IDS,
        **UNEVEN,
    )
    prompt = tiny.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert reply.prompt_token_ids == prompt
    assert [choice.index for choice in reply.choices] == list(range(8))
    assert len({len(choice.token_ids) for choice in reply.choices}) > 2
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "length"}
    assert reply.usage.completion_tokens == sum(len(choice.token_ids) for choice in reply.choices)
    for choice in reply.choices:
        assert (choice.finish_reason == "stop") == (choice.token_ids[-1] == EOS)
        spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert spelled.decode(errors="replace") == tiny.tokenizer.decode(choice.token_ids)
        assert choice.message.role == "assistant"
        assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)


@pytest.mark.parametrize("chat", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(api, tiny, chat):
    create = api.chat.completions.create if chat else api.completions.create
    asked = {"messages": CHAT, "logprobs": True} if chat else {"prompt": "Once", "logprobs": 0}
    asked |= {"model": tiny.source, "stop": ["ing"], "extra_body": IDS, **UNEVEN}
    whole = create(**asked)
    *chunks, last = create(**asked, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    parts = defaultdict(list)
    for chunk in chunks:
        parts[chunk.choices[0].index] += chunk.choices
    assert sorted(parts) == list(range(8))

    def logprobs(choice):
        return (
            [e.logprob for e in choice.logprobs.content] if chat else choice.logprobs.token_logprobs
        )

    for choice in whole.choices:
        own = parts[choice.index]
        text = "".join(part.delta.content if chat else part.text for part in own)
        assert text == (choice.message.content if chat else choice.text)
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert (
            gap([value for part in own for value in logprobs(part)], logprobs(choice)) < TOLERANCE
        )
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        assert own[-1].weight_versions == choice.weight_versions


def completed(api, stream, **extra):
    """The text, tokens and offsets of a completion, and its last part."""
    reply = api.completions.create(
        model="default",
        prompt=extra.pop("prompt", "é:"),
        max_tokens=40,
        logprobs=0,
        stream=stream,
        extra_body={"return_tokens_as_token_ids": True, **IDS, **extra},
    )
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    offsets = [offset for part in parts for offset in part.logprobs.text_offset]
    tokens = [token for part in parts for token in part.token_ids]
    return "".join(part.text for part in parts), tokens, offsets, parts[-1]


def saying(tokens):
    return {"grammar": "start: " + " ".join(f"<[{token}]>" for token in tokens)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("said", "extra", "text", "offsets"),
    [
        ("red green blue", {}, "red green blue", [0, 3, 9, 14]),
        ("red green", {"echo": True}, "é:red green", [0, 1, 2, 5, 11]),
        ("red", {"echo": True, "prompt": [1, 42]}, "<|im_start|>:red", [0, 12, 13, 16]),
        ("red<|im_start|> green", {}, "red green", [0, 3, 3, 9]),
        ("a<|im_start|>b", {"skip_special_tokens": False}, "a<|im_start|>b", [0, 1, 13, 14]),
        ("a漢b", {}, "a漢b", [0, 1, 1, 1, 2, 3]),
        ("red green blue sky", {"stop": "een blue sky"}, "red gr", [0, 3, 6, 6]),
    ],
)
def test_text_offset_counts_the_characters_of_text(api, tiny, stream, said, extra, text, offsets):
    got, _, at, _ = completed(api, stream, **saying(tiny.tokenizer.encode(said)), **extra)
    assert (got, at) == (text, offsets)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kept", [False, True])
def test_a_special_token_stops_as_a_string(api, tiny, stream, kept):
    said, stop = tiny.tokenizer.encode("red<|im_start|>user"), "<|im_start|>"
    extra = {"stop": [stop], "include_stop_str_in_output": kept, **saying(said)}
    text, tokens, _, last = completed(api, stream, **extra)
    assert (text, tokens, last.stop_reason) == ("red" + stop * kept, said[:2], stop)


@pytest.mark.parametrize(("format", "mark"), [(None, "<tool_call>"), ("llama", '"parameters": <')])
def test_a_template_without_tools_still_shows_them(api, tiny, format, mark):
    tools = [{"type": "function", "function": {"name": "multiply"}}]
    reply = api.chat.completions.create(
        model="default",
        messages=CHAT,
        tools=tools,
        max_tokens=1,
        extra_body={"tool_format": format, **IDS},
    )
    prompt = tiny.tokenizer.decode(reply.prompt_token_ids)
    assert ("multiply" in prompt, mark in prompt) == (True, True)


def test_the_model_field_names_a_policy_and_a_version(api, graph, tiny, policy):
    for seed in (1, 2):
        graph.client.publish(tiny.adapter(seed), policy=policy)
    cards = api.models.list().data
    assert (cards[0].id, cards[0].max_model_len) == (tiny.source, CONTEXT)
    assert policy in [card.id for card in cards]
    for name, version, model in [
        (policy, "2", tiny.adapter(2)),
        (f"{policy}@1", "1", tiny.adapter(1)),
        (f"{tiny.source}@0", "0", tiny.base),
    ]:
        [choice] = api.completions.create(
            model=name, prompt=ids(5), logprobs=0, extra_body=IDS
        ).choices
        assert choice.weight_versions[0]["version"] == version
        expected = models.logprobs(model, ids(5), choice.token_ids)
        assert gap(choice.logprobs.token_logprobs, expected) < TOLERANCE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("completions", {"prompt": ""}, 400, "prompt"),
        ("completions", {"prompt": []}, 400, "prompt"),
        ("completions", {"prompt": None}, 400, "prompt"),
        ("completions", {"prompt": {"a": 1}}, 400, "prompt"),
        ("completions", {"prompt": "\ud800"}, 400, "prompt"),
        ("completions", {"prompt": ids(CONTEXT)}, 400, "prompt"),
        ("completions", {"prompt": "a " * 10**6}, 400, "prompt"),
        ("completions", {"prompt": [1, 10**30]}, 400, "prompt"),
        ("completions", {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ("completions", {"prompt": "a", "top_p": 1.5}, 400, "top_p"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "logprobs": -1}, 400, "logprobs"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("completions", {"prompt": "a", "beam_width": 2}, 400, "beam_width"),
        ("completions", {"prompt": "a", "model": "gpt"}, 404, "model"),
        ("completions", {"prompt": "a", "model": "default@99"}, 404, "model"),
        ("completions", {"prompt": "a", "model": "x" + "@1" * 3000}, 400, "model"),
        ("completions", {"prompt": "a", "model": "x" + "@1" * 2000}, 404, "model"),  # not too long
        ("completions", {"prompt": "a", "model": "default@0@0"}, 404, "model"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "a " * 3000}]},
            400,
            "messages",
        ),
        ("chat/completions", {"messages": CHAT, "top_logprobs": 2}, 400, "top_logprobs"),
    ],
)
def test_errors_have_openais_shape_and_name_the_field(graph, route, body, status, param, stream):
    reply = httpx.post(f"{graph.url}/v1/{route}", content=json.dumps({**body, "stream": stream}))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["type"]) == (
        status,
        param,
        "invalid_request_error",
    )
    assert param.rstrip("s") in error["message"] or "prompt" in error["message"]


def test_errors_reach_the_openai_client_as_its_own(api, graph, tiny):
    with pytest.raises(openai.NotFoundError, match="no policy 'gpt'"):
        api.chat.completions.create(model="gpt", messages=CHAT)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        api.chat.completions.create(model=tiny.source, messages=CHAT, temperature=-1)
    for path, content, status in [
        ("v1/completions", "{", 400),
        ("v1/completions", "[]", 400),
        ("v2", "", 404),
    ]:
        reply = httpx.post(f"{graph.url}/{path}", content=content)
        assert (reply.status_code, list(reply.json())) == (status, ["error"])


def test_a_caller_who_hangs_up_a_stream_stops_the_work(api, graph, tiny):
    graph.steps_left = 2
    with api.completions.create(
        model=tiny.source, prompt="a", n=4, max_tokens=2000, stream=True
    ) as chunks:
        next(chunks)
    eventually(graph.is_idle)  # the engines stand still, so the work cannot have run to its end


def test_health_and_status(graph):
    assert httpx.get(f"{graph.url}/health").status_code == 200
    status = httpx.get(f"{graph.url}/v1/status").json()
    assert status["policies"]["default"] == 0
    assert [replica["state"] for replica in status["replicas"]] == ["ready", "ready"]


def test_tokenizer_info_gives_the_default_of_several_templates(tmp_path):
    tokenizer = models.byte_tokenizer()
    plain = tokenizer.chat_template
    tokenizer.chat_template = {"default": plain, "tool_use": models.chat_template("qwen3")}
    source = models.build(tmp_path, "llama", 0, tokenizer, vocab_size=len(tokenizer))
    with memory.deploy(model=source) as graph:
        info = httpx.get(f"{graph.url}/tokenizer_info").json()
    assert info == {"eos_token": "<|im_end|>", "chat_template": plain}
