"""Several models behind one URL, optillm's model strings, and the opt-in request options."""

import math
import shutil

import httpx
import pytest

from deployments.config import load
from rollgraph import InvalidAdapter, InvalidRequest, Prompt, UnknownVersion
from tests.support import memory, models
from tests.support.graphs import Stream, pool
from tests.support.models import assert_true_to, ids
from weights.model.info import SetupError

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    for seed in (1, 2):
        tiny.adapter(seed).save_pretrained(folders[seed - 1])
    return list(map(str, folders))  # the last is empty


@pytest.fixture(scope="module")
def several(tiny, micro, adapters):
    listed = {"model": micro.source, "pools": [pool("cpu")]}
    config = {"models": [listed], "adapters": adapters, "reply_cache": 2, "pools": [pool("cpu")]}
    with memory.deploy(model=tiny.source, **config) as graph:
        yield graph


def test_a_call_names_one_known_model(several, micro):
    with pytest.raises(UnknownVersion, match=f"{micro.source}', not 'third'"):
        several.client.generate(["a"], model="third")
    with pytest.raises(InvalidRequest, match="one model"):
        several.client.generate(["a", Prompt("a", model=micro.source)])


def test_optillms_model_string(several, tiny, adapters):
    first, second, empty = adapters
    both, client = f"{tiny.source}+{first}+{second}", several.client
    for active, seed in ((None, 2), (first, 1)):
        [group] = client.generate([ids(5)], model=both, active_adapter=active, max_tokens=4)
        assert_true_to(tiny.adapter(seed), group, unlike=tiny.adapter(3 - seed))
    shutil.rmtree(first)  # it was read once
    body = {"model": both, "active_adapter": first, "messages": CHAT, "max_tokens": 3}
    body |= {"logprobs": True, "return_token_ids": True}
    reply = httpx.post(f"{several.url}/v1/chat/completions", json=body, timeout=60).json()
    [choice] = reply["choices"]
    got = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    models.assert_sampled_from(tiny.adapter(1), reply["prompt_token_ids"], choice["token_ids"], got)
    assert_true_to(tiny.base, client.generate([ids(5)], max_tokens=4)[0])
    for options, kind, named in [
        (
            {"model": f"{tiny.source}+stray+{first}"},
            InvalidRequest,
            "'stray' is not in the setting",
        ),
        ({"model": both, "active_adapter": empty}, InvalidRequest, "active_adapter"),
        ({"active_adapter": first}, InvalidRequest, "active_adapter"),
        ({"model": f"{tiny.source}+{empty}"}, InvalidAdapter, "cannot be used"),
    ]:
        with pytest.raises(kind, match=named):
            client.generate(["a"], **options)


def test_the_reply_cache_serves_only_exact_and_repeatable_requests(several, tiny, policy):
    client = several.client
    client.publish(tiny.adapter(1), policy=policy)

    def ask(prompt=None, **options):
        before = client.status()["totals"]["cached_replies"]
        [group] = client.generate([prompt or ids(5)], max_tokens=4, n=2, policy=policy, **options)
        return group, client.status()["totals"]["cached_replies"] - before

    (first, _), (again, hit) = ask(seed=1), ask(seed=1)
    assert (again, hit) == (first, 1)
    with Stream(several, prompt=ids(5), max_tokens=4, n=2, seed=5) as stream:
        live = stream.finish()
    with Stream(several, prompt=ids(5), max_tokens=4, n=2, seed=5) as stream:
        assert stream.finish() == live
    assert client.status()["totals"]["cached_replies"] == 2
    assert [ask()[1], ask()[1], ask(temperature=0)[1], ask(temperature=0)[1]] == [0, 0, 0, 1]
    assert [ask(seed=1)[1], ask(seed=1, top_p=0.99)[1], ask(ids(5)[::-1], seed=1)[1]] == [0] * 3
    ask(seed=1)
    client.publish(tiny.adapter(2), policy=policy)
    group, hit = ask(seed=1)
    assert not hit
    assert_true_to(tiny.adapter(2), group)


@pytest.mark.parametrize(
    ("prompt", "factor"),
    [
        ([7] * 10, 0.5 * 0.5),
        (list(range(120)), 1.2 * math.log(120) / 4),
        (list(range(500)), 2 / 0.8),
    ],
)
def test_dynamic_temperature(several, tiny, prompt, factor):
    [group] = several.client.generate(
        [prompt], temperature=0.8, dynamic_temperature=True, max_tokens=3
    )
    assert group.options["temperature"] == pytest.approx(0.8 * factor)
    assert_true_to(tiny.base, group, 0.8 * factor)


def test_a_text_model_refuses_images(several):
    with pytest.raises(InvalidRequest, match="takes only text"):
        several.client.generate(
            [[{"role": "user", "content": [{"type": "image", "url": "data:"}]}]]
        )


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (["m"], "'m' is there twice"),
        ([{"model": "a", "idle": 1}], r"models\.0\.idle: unknown key; did you mean 'idle_s'"),
        (["a", {"model": "b", "dtype": "int"}], r"models\.1\.dtype"),
        ([{"idle_s": 1}], r"models\.0\.model"),
    ],
)
def test_mistakes_in_the_list(listed, message):
    with pytest.raises(SetupError, match=message):
        load({"model": "m", "models": listed})
