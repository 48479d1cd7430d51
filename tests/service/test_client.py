"""The client, over Serve handles and over HTTP alike."""

import asyncio
import concurrent.futures
import math
import pickle

import numpy as np
import pytest
import torch

import rollgraph
from rollgraph import InvalidRequest, Prompt, PromptTooLong, UnknownVersion
from tests.support import models
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import CONTEXT, assert_true_to, ids

CHAT = [{"role": "user", "content": "Hello there"}]


def tokens(groups):
    return [[rollout.token_ids for rollout in group.rollouts] for group in groups]


def test_each_kind_of_prompt(client, tiny):
    note = object()
    prompts = ["Once upon", ids(5), CHAT, Prompt(np.array(ids(3)), note, n=3, max_tokens=2)]
    groups = client.generate([*prompts, torch.tensor(ids(4))], n=2, max_tokens=5)
    chat_ids = tiny.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    expected = [tiny.tokenizer.encode("Once upon"), ids(5), chat_ids, ids(3), ids(4)]
    assert [group.prompt_token_ids for group in groups] == expected
    assert [group.index for group in groups] == [0, 1, 2, 3, 4]
    assert [len(group.rollouts) for group in groups] == [2, 2, 2, 3, 2]
    assert [group.metadata for group in groups] == [None, None, None, note, None]
    assert (groups[3].options["max_tokens"], groups[3].policy) == (2, "default")
    assert groups[0].logprobs_mode == "processed"
    assert pickle.loads(pickle.dumps(groups[0])) == groups[0]
    for group in groups:
        assert_true_to(tiny.base, group)
    assert client.generate([]) == client.score([]) == []


def test_tokenize_and_detokenize(client, tiny):
    text = "naïve 🙂 \u2028 text<|im_end|>"
    assert client.tokenize(text) == tiny.tokenizer.encode(text)
    assert client.detokenize(client.tokenize(text)) == text
    assert client.detokenize(client.tokenize(text), skip_special_tokens=True) == text[:-10]
    assert client.detokenize(client.tokenize(CHAT)).endswith("<|im_start|>assistant\n")
    bare = client.tokenize(CHAT, chat_template_kwargs={"add_generation_prompt": False})
    assert bare == tiny.tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert client.max_model_len == CONTEXT


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("a bare string", {}, r"pass \[prompt\]"),
        (["a", ""], {}, r"prompts\[1\].*empty"),
        (["a", "b", []], {}, r"prompts\[2\].*empty"),
        ([ids(CONTEXT)], {}, f"{CONTEXT} tokens.*max_model_len"),
        (["a", [5, 49152]], {}, r"prompts\[1\].*49152 is outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        ([1, 2], {}, r"prompts\[0\].*a list of token ids"),
        ([[1.5]], {}, "a list of token ids"),
        (["\ud800"], {}, "Unicode"),
        ([[{"content": "x"}]], {}, "role"),
        ([[{"role": "user", "content": [{"type": "audio"}]}]], {}, "content must be text"),
        ([[{"role": "user", "content": [{"type": "image_url"}]}]], {}, "an image needs a URL"),
        ([CHAT], {"chat_template_kwargs": {"chat_template": "x"}}, "cannot be set"),
        (["a"], {"tools": [{"type": "function"}]}, "only to chat"),
        (["a"], {"temprature": 1}, "temprature.*did you mean 'temperature'"),
        (["a"], {"temperature": math.nan}, "temperature.*finite"),
        (["a", Prompt("b", top_p=0)], {}, r"prompts\[1\]: top_p"),
        (["a"], {"n": 0}, "^n: "),
        (["a"], {"n": 5000}, "max_n"),
        (["a"], {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        (["a"], {"stop": [""]}, "stop"),
        (["a"], {"stop_token_ids": [10**6]}, "stop_token_ids"),
        (["a"], {"logit_bias": {10**6: 1}}, "logit_bias"),
        (["a"], {"logprobs_mode": "cooked"}, "logprobs_mode"),
        (["a"], {"pool": "gpu"}, "no pool 'gpu'"),
    ],
)
def test_bad_input_is_refused_by_name(client, prompts, options, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        client.generate(prompts, **options)
    assert type(caught.value) is (PromptTooLong if "max_model_len" in message else InvalidRequest)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (str(again), again.param) == (str(caught.value), caught.value.param)
    assert caught.value.param
    assert client.generate(["still serving"], max_tokens=1)[0].rollouts[0].token_ids


def test_unknown_names(client, graph):
    for options in ({"policy": "nobody"}, {"version": 99}, {"model": "other"}):
        with pytest.raises(UnknownVersion, match=str(*options.values())):
            client.generate(["a"], **options)
        with pytest.raises(UnknownVersion):
            client.score([ids(3)], **options)
    with pytest.raises(UnknownVersion, match="nobody"):
        client.pause(policy="nobody")
    with pytest.raises(UnknownVersion, match="not 'other'"):
        graph.connect(model="other")


def test_bad_scoring_is_refused(client):
    for sequences, options, message in [
        ([[]], {}, r"sequences\[0\] has 0 tokens"),
        ([ids(CONTEXT + 1)], {}, "tokens"),
        ([ids(3), "text"], {}, r"sequences\[1\] must be"),
        ([ids(3)], {"start": 0}, "start"),
        ([ids(3)], {"start": 4}, "start"),
        ([ids(3)], {"start": [1, 2]}, "start"),
        ([ids(3)], {"top_logprobs": 129}, "top_logprobs"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            client.score(sequences, **options)


def test_a_seed_gives_the_same_rollouts_in_any_batch_on_any_replica(client):
    options = {"n": 4, "max_tokens": 12, "seed": 7}
    [alone] = client.generate([ids(12)], **options)
    crowd = client.generate(
        [ids(3, 1), ids(12), *(ids(40, i) for i in range(2, 9)), ids(12)], **options
    )
    assert len({rollout.weight_versions[0].replica for rollout in alone.rollouts}) == 2
    assert (
        tokens([crowd[1]])
        == tokens([alone])
        == tokens([client.submit(ids(12), **options).result()])
    )
    assert crowd[-1].repeat == 1  # the same prompt twice in a call is not the same samples twice
    assert len({tuple(r.token_ids) for g in (crowd[1], crowd[-1]) for r in g.rollouts}) == 8


def test_as_completed_yields_early_and_cancels_the_rest(client, graph):
    prompts = [Prompt("slow", **ENDLESS, n=8), Prompt("quick", max_tokens=1)]
    for group in client.as_completed(prompts):
        assert group.index == 1
        assert graph.running() == 8
        before = sum(replica["stats"]["computed_tokens"] for replica in graph.replicas())
        break
    eventually(graph.is_idle)
    assert sum(r["stats"]["computed_tokens"] for r in graph.replicas()) - before < 8 * 1000


def test_submissions_share_a_call_and_fail_alone(client, tiny, monkeypatch):
    transport, calls = client._async._transport, []
    stream = transport.stream
    monkeypatch.setattr(transport, "stream", lambda *args: calls.append(1) or stream(*args))
    futures = [client.submit(Prompt(ids(4, i), i), max_tokens=3) for i in range(40)]
    bad = [client.submit([10**6]), client.submit("a", policy="nobody")]
    assert not concurrent.futures.wait(futures + bad, timeout=60).not_done
    assert len(calls) < 10
    assert [type(future.exception()) for future in bad] == [InvalidRequest, UnknownVersion]
    assert [future.result().metadata for future in futures] == list(range(40))
    assert_true_to(tiny.base, futures[17].result())


def test_cancelled_calls_leave_nothing_running(client, graph):
    futures = [client.submit(ids(4, i), **ENDLESS) for i in range(300)]
    eventually(lambda: graph.running() == 32)
    assert all(future.cancel() for future in futures)
    eventually(graph.is_idle, 30)


def test_threads_share_a_client(client, tiny):
    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        calls = threads.map(lambda i: client.generate([ids(3 + i, i)], max_tokens=6), range(24))
        for i, [group] in enumerate(calls):
            assert group.prompt_token_ids == ids(3 + i, i)
            assert_true_to(tiny.base, group)


@pytest.mark.parametrize("transport", ["handle", "http"])
def test_the_async_client(graph, tiny, policy, transport):
    async def use():
        async with await graph.connect_async(transport, policy=policy) as client:
            assert await client.publish(tiny.adapter(1)) == 1
            [group], future = (
                await client.generate([CHAT], max_tokens=4),
                client.submit("a", max_tokens=4),
            )
            for result in (group, await future):
                assert_true_to(tiny.adapter(1), result, unlike=tiny.base)
            [score] = await client.score([ids(6)], version=0)
            expected = models.logprobs(tiny.base, ids(6)[:1], ids(6)[1:])
            assert models.gap(score.logprobs, expected) < models.TOLERANCE
            async for group in client.as_completed([Prompt("a", **ENDLESS), "b"], max_tokens=1):
                assert group.index == 1
                break
            partial = await client.submit("a", **ENDLESS).abort()
            assert partial.rollouts[0].finish_reason == "abort"
            calls = [asyncio.create_task(client.generate(["a"], **ENDLESS)) for _ in range(40)]
            await asyncio.to_thread(eventually, graph.running)
            for call in calls:
                call.cancel()
            await asyncio.to_thread(eventually, graph.is_idle, 30)

    asyncio.run(use())


def test_both_clients_have_the_same_methods():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(rollgraph.Client) == public(rollgraph.AsyncClient)


def test_closing_fails_what_is_unfinished(client, graph):
    future = client.submit("a", **ENDLESS)
    eventually(graph.running)
    client.close()
    with pytest.raises(rollgraph.Unavailable, match="closed"):
        future.result(10)
    with pytest.raises(rollgraph.Unavailable, match="closed"):
        client.generate(["a"])
    eventually(graph.is_idle)


def test_status(client, tiny):
    status = client.status()
    assert (status["state"], status["model"], status["policies"]["default"]) == (
        "ready",
        tiny.source,
        0,
    )
    assert len(status["replicas"]) == 2
    for replica in status["replicas"]:
        assert {"id", "node", "pid", "running", "versions"} <= replica.keys()
        assert (replica["pool"], replica["backend"], replica["state"]) == ("cpu", "torch", "ready")
