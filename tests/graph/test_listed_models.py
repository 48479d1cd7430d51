"""A second model behind the same URL, whose pool Serve scales from zero."""

import httpx
import openai
import pytest

from rollgraph import UnknownVersion
from tests.support import models
from tests.support.docs import block
from tests.support.graphs import eventually, pool
from tests.support.models import TOLERANCE, assert_true_to, gap, ids

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return models.Model(models.build(tmp_path_factory.mktemp("other"), "qwen3", seed=1))


@pytest.fixture
def several(cluster, tiny, other):
    listed = {"model": other.source, "idle_s": 5, "max_model_len": 99, "pools": [pool("cpu")]}
    with cluster.deploy(model=tiny.source, models=[listed], pools=[pool("cpu")]) as graph:
        yield graph


@pytest.mark.extended
def test_a_listed_model_loads_on_first_use_and_unloads_when_idle(several, tiny, other):
    client, name = several.client, other.source
    assert client.publish(other.adapter(1), model=name, policy="own") == 1
    assert client.status(model=name)["replicas"] == []
    with pytest.raises(UnknownVersion):
        client.versions(policy="own")
    futures = [
        client.submit(ids(6), max_tokens=4, **own) for own in ({}, {"model": name, "policy": "own"})
    ]
    sampled, adapted = (future.result() for future in futures)
    assert_true_to(tiny.base, sampled)
    assert_true_to(other.adapter(1), adapted, unlike=other.base)

    output = sampled.rollouts[0].token_ids
    with several.connect("http", model=name) as scorer:
        [score] = scorer.score([ids(6) + output], start=6)
        assert (scorer.max_model_len, len(scorer.versions(policy="own"))) == (99, 1)
    assert gap(score.logprobs, models.logprobs(other.base, ids(6), output)) < TOLERANCE

    given = {"client": client, "prompts": [], "sequences": [ids(6) + output]}
    exec(block("SmolLM2-360M").replace("HuggingFaceTB/SmolLM2-360M-Instruct", name), given)
    assert gap(given["teacher"][0].logprobs[5:], score.logprobs) < TOLERANCE

    api = openai.OpenAI(base_url=f"{several.url}/v1", api_key="none")
    assert {tiny.source, name} <= {model.id for model in api.models.list()}
    extra = {"policy": "own", "return_token_ids": True}
    reply = api.chat.completions.create(
        model=f"{name}@1", messages=CHAT, max_tokens=3, logprobs=True, extra_body=extra
    )
    status = {"url": f"{several.url}/v1/status", "params": {"model": name}, "timeout": 60}
    assert httpx.get(**status).json()["replicas"]
    got = [entry.logprob for entry in reply.choices[0].logprobs.content]
    models.assert_sampled_from(
        other.adapter(1), reply.prompt_token_ids, reply.choices[0].token_ids, got
    )
    eventually(lambda: not httpx.get(**status).json()["replicas"])
    assert len(several.replicas()) == 1
