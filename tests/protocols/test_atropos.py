"""Atropos's routes, driven by atroposlib's own clients."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import models
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import EOS, TOLERANCE, assert_sampled_from, gap, ids

pytestmark = pytest.mark.extended


@pytest.fixture
def atropos(served, qwenish):
    """Runs a coroutine function on a `VLLMServer`."""
    from atroposlib.envs.server_handling.server_baseline import APIServerConfig
    from atroposlib.envs.server_handling.vllm_server import VLLMServer

    config = APIServerConfig(base_url=f"{served.url}/v1", model_name=qwenish.source, api_key="x")

    async def run(use):
        server = VLLMServer(config)
        async with server.openai:
            return await use(server)

    return lambda use: asyncio.run(run(use))


def test_rollouts_follow_the_adapter_whichever_route_loads_it(atropos, http, qwenish, saved):
    def assert_serves(model, unlike):
        asked = {
            "input_ids": ids(9),
            "n": 3,
            "max_tokens": 8,
            "logit_bias": {EOS: 0},
            "temperature": 0.7,
        }
        prompt, outputs, logprobs, reasons = atropos(
            lambda server: server.tokens_and_logprobs_completion(extra_body={"top_k": -1}, **asked)
        )
        assert (prompt, reasons) == (ids(9), ["length"] * 3)
        for output, got in zip(outputs, logprobs, strict=True):
            assert_sampled_from(model, prompt, output, got, 0.7, unlike)

    base, one, two = qwenish.base, qwenish.adapter(1), qwenish.adapter(2)
    assert_serves(base, one)
    count = http.get("/lora/status").json()["load_count"]
    loaded = http.post("/lora/load", json={"adapter_path": saved(1)}).json()
    assert (loaded["adapter_name"], loaded["adapter_id"]) == (f"adapter_{count}", count + 1)
    assert loaded["adapter_config"]["r"] == 4
    assert_serves(one, base)
    # Its trainer tries this route first, and goes on naming no adapter.
    http.post("/v1/load_lora_adapter", json={"lora_name": "step_2", "lora_path": saved(2)})
    assert_serves(two, one)
    status = http.get("/lora/status").json()
    assert (status["active_adapter_name"], status["active_adapter_path"]) == ("step_2", saved(2))
    assert Path(saved(2)).name in status["available_adapters"]
    assert http.get("/bridge/info").json()["update_count"] == count + 2
    assert http.post("/lora/unload").json()["previous_name"] == "step_2"
    assert http.get("/lora/status").json()["active_adapter_name"] is None
    assert_serves(base, two)


def test_the_managed_server(atropos, qwenish):
    from atroposlib.envs.server_handling.managed_server import ManagedServer

    async def use(server):
        managed = ManagedServer(server, tokenizer=qwenish.tokenizer)
        reply = await managed.chat_completion(
            messages=[{"role": "user", "content": "Hi"}], n=2, max_tokens=5
        )
        return reply, managed.get_state()["nodes"]

    reply, nodes = atropos(use)
    assert len(reply.choices) == len(nodes) == 2
    for node in nodes:
        start = node.masked_tokens.count(-100)
        assert_sampled_from(
            qwenish.base, node.tokens[:start], node.tokens[start:], node.logprobs[start:]
        )


def test_distillation_and_unmanaged_calls(atropos, qwenish):
    async def use(server):
        chat = await server.chat_completion(
            messages=[{"role": "user", "content": "Hi"}], n=2, max_tokens=2
        )
        assert len(chat.choices) == 2
        return await server.get_logprobs(input_ids=ids(7), top_k=3)

    scored, prompt = atropos(use), ids(7)
    rows = models.logits(qwenish.base, prompt[:1], prompt[1:]).log_softmax(-1)
    tokens, values = scored["prompt_topk_token_ids"], scored["prompt_topk_logprobs"]
    assert (tokens[0], [own[0] for own in tokens[1:]]) == ([], prompt[1:])
    for row, own, got in zip(rows, tokens[1:], values[1:], strict=True):
        assert set(row.topk(3).indices.tolist()) <= set(own)
        assert gap(got, row[own].tolist()) < TOLERANCE


def test_a_stream_grows_from_the_prompt(http, qwenish):
    asked = {"prompt": {"prompt_token_ids": ids(4)}, "n": 2, "seed": 0, "max_tokens": 200}
    whole = http.post("/generate", json=asked).json()
    lines = http.post("/generate", json={**asked, "stream": True}).text.splitlines()
    assert whole["prompt"] == qwenish.tokenizer.decode(ids(4))
    assert json.loads(lines[-1]) == {"text": [whole["prompt"] + text for text in whole["text"]]}
    assert len(lines) > 1


def test_the_bridge_and_errors(http, served, root):
    assert http.get("/health_generate").status_code == 200
    assert http.get("/bridge/state_dict_info").json()["dtype"] == "torch.float32"
    assert http.get("/bridge/debug").json()["engine_type"] == "rollgraph"
    assert {"path": "/generate", "methods": ["POST"]} in http.get("/bridge/list_endpoints").json()[
        "endpoints"
    ]
    assert http.post("/bridge/pause").json() == {"status": "paused"}
    assert http.get("/bridge/is_paused").json() == {"paused": True}
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(http.post, "/generate", json={"prompt": "a", **ENDLESS})
        eventually(lambda: served.client.status()["queued"])
        http.post("/abort_requests")
        assert waiting.result().status_code == 503
    assert http.post("/bridge/resume").json() == {"status": "resumed"}
    missing = http.post("/lora/load", json={"adapter_path": str(root / "nothing")})
    assert (missing.status_code, "no folder" in missing.json()["detail"]) == (404, True)
