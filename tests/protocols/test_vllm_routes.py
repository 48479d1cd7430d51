"""vLLM's routes, driven by TRL's and verifiers' own clients."""

import asyncio
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import openai
import pytest

from tests.support import models
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import CONTEXT, EOS, TOLERANCE, assert_sampled_from, gap, ids

pytestmark = pytest.mark.extended

GENERATE = "/inference/v1/generate"


def trl_turns(url, version, prompts, **sampling):
    """TRL's rollout loop, without the trainer round it, which needs a GPU."""
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    config = {"max_completion_length": 6, "temperature": 0.8, "top_p": 1.0, "top_k": 0}
    config |= {"min_p": None, "vllm_server_timeout": 120, **sampling}
    loop = AsyncRolloutLoop.__new__(AsyncRolloutLoop)
    loop.config, loop.vllm_server_url = SimpleNamespace(**config), url
    loop.lora_name, loop._model_version_value = "trl-policy", multiprocessing.Value("i", version)
    loop.eos_token_ids, loop.num_sampler_logprobs = [EOS], 2
    loop.sampling_replay = bool(config["top_k"])

    async def run():
        async with aiohttp.ClientSession() as loop.session:
            await loop._check_sampling_replay()
            return await asyncio.gather(*map(loop.generate_one_turn, prompts))

    return asyncio.run(run())


@pytest.fixture
def trl(served):
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient

    PartialState()  # its logger needs one
    client = AsyncVLLMClient(served.url, timeout=120)
    client.wait_for_server_ready()
    return client


def test_trl_chooses_to_send_adapters(trl, qwenish):
    from trl.trainer.async_grpo_trainer import select_adapter_sync

    assert (trl.get_max_model_len(), trl.get_dtype()) == (CONTEXT, "torch.float32")
    arguments = SimpleNamespace(max_staleness=4)
    assert select_adapter_sync(trl.get_server_info(), qwenish.adapter(1), arguments)


def test_trls_cycle_on_two_replicas(trl, served, http, qwenish, saved):
    prompts = [ids(9, i) for i in range(16)]
    for version in (1, 2, 3):
        trl.pause()
        assert http.get("/is_paused").json() == {"is_paused": True}
        trl.load_lora_adapter(f"trl-policy-v{version}", folder := saved(version))
        shutil.rmtree(folder)
        with ThreadPoolExecutor() as threads:
            turns = threads.submit(trl_turns, served.url, version, prompts)
            eventually(lambda: served.client.status()["queued"] == len(prompts))
            trl.resume()
        for prompt, turn in zip(prompts, turns.result(), strict=True):
            sampled = prompt, turn.output_ids, turn.output_log_probs, 0.8
            assert_sampled_from(qwenish.adapter(version), *sampled, unlike=qwenish.base)
        assert all(f"trl-policy-v{version}@1" in r["versions"] for r in served.replicas())
        trl.unload_lora_adapter(f"trl-policy-v{version - 1}")
    names = [card["id"] for card in http.get("/v1/models").json()["data"]]
    assert names == [qwenish.source, "trl-policy-v3"]
    eventually(lambda: all(r["versions"] == ["trl-policy-v3@1"] for r in served.replicas()))
    assert len(list(served.state_dir.glob("*/trl-policy-*/v*"))) == 1
    with pytest.raises(aiohttp.ClientResponseError, match="404"):
        trl_turns(served.url, 2, prompts[:1])


def test_trl_replays_sampling_from_the_masks(trl, served, qwenish, saved):
    trl.load_lora_adapter("trl-policy-v9", saved(1))
    [turn] = trl_turns(served.url, 9, [ids(9)], top_k=5, top_p=0.9)
    rows = models.logits(qwenish.adapter(1), ids(9), turn.output_ids) / 0.8
    replayed = [
        float(row[token] - row[mask].logsumexp(0))
        for row, token, mask in zip(rows, turn.output_ids, turn.output_sampling_mask, strict=True)
    ]
    assert gap(turn.output_log_probs, replayed) < TOLERANCE


def test_the_client_of_verifiers(served, http, qwenish, saved):
    from renderers import OverlongPromptError, create_renderer
    from renderers.client import generate

    async def turn(text):
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
            return await generate(
                client=client,
                renderer=create_renderer(qwenish.tokenizer),
                messages=[{"role": "user", "content": text}],
                model=qwenish.source,
                sampling_params={"max_tokens": 6, "temperature": 0.7},
                cache_salt="1",
                priority=1,
                extra_headers={"X-Session-ID": "one"},
            )

    for seed in (1, 2):  # prime-rl loads each step under the base model's name
        load = {"lora_name": qwenish.source, "lora_path": saved(seed)}
        assert http.post("/load_lora_adapter", json=load).json() == {"status": "ok"}
        got = asyncio.run(turn("Hello"))
        sampled = got["prompt_ids"], got["completion_ids"], got["completion_logprobs"], 0.7
        assert_sampled_from(qwenish.adapter(seed), *sampled, unlike=qwenish.base)
    with pytest.raises(OverlongPromptError):
        asyncio.run(turn("a " * CONTEXT))


def test_a_name_is_replaced_only_on_request(http, served, qwenish, saved, policy):
    def load(seed, **more):
        body = {"lora_name": policy, "lora_path": saved(seed), **more}
        return http.post("/v1/load_lora_adapter", json=body)

    def serves(seed):
        body = {
            "model": policy,
            "token_ids": ids(40),
            "sampling_params": {"max_tokens": 1, "prompt_logprobs": 1},
        }
        tables = http.post(GENERATE, json=body).json()["prompt_logprobs"]
        firsts = [next(iter(table.items())) for table in tables[1:]]  # as prime-rl reads them
        assert [int(token) for token, _ in firsts] == ids(40)[1:]
        got = [entry["logprob"] for _, entry in firsts]
        assert_sampled_from(qwenish.adapter(seed), ids(40)[:1], ids(40)[1:], got)

    assert load(1).status_code == 200
    assert "loaded already" in load(2).json()["error"]["message"]
    serves(1)
    assert load(2, load_inplace=True).status_code == 200
    serves(2)
    unloads = [http.post("/v1/unload_lora_adapter", json={"lora_name": policy}) for _ in range(2)]
    assert [reply.status_code for reply in unloads] == [200, 404]
    # What an earlier run of the graph left does not stand in a trainer's way.
    served.client.publish(saved(1), policy=policy, metadata={"loaded_by": "an earlier run"})
    assert load(3).status_code == 200
    serves(3)


def test_an_unloaded_names_requests_finish(http, served, qwenish, saved, policy):
    http.post("/v1/load_lora_adapter", json={"lora_name": policy, "lora_path": saved(1)})
    http.post("/pause", params={"mode": "keep"})
    future = served.client.submit(ids(5), policy=policy, version=1, max_tokens=4)
    without_a_version = served.client.submit(ids(5), policy=policy, max_tokens=4)
    eventually(lambda: served.client.status()["queued"] == 2)
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": policy}).is_success
    http.post("/resume")
    models.assert_true_to(qwenish.adapter(1), future.result())
    assert "there is no policy" in str(without_a_version.exception())
    eventually(lambda: not list(served.state_dir.glob(f"*/{policy}/v*")))


def test_paths_must_resolve_inside_adapter_roots(http, qwenish, root, tmp_path, saved):
    qwenish.adapter(1).save_pretrained(tmp_path)
    (root / "link").symlink_to(tmp_path)
    weights = Path(saved(1), "adapter_model.safetensors")
    weights.unlink()
    weights.symlink_to(tmp_path / weights.name)
    for path in (tmp_path, root / ".." / tmp_path.name, root / "link", weights.parent, f"{root}-2"):
        replies = [
            http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": str(path)}),
            http.post("/lora/load", json={"adapter_path": str(path)}),
            http.post("/internal/adapter/reload", json={"adapter_path": str(path)}),
        ]
        assert [reply.status_code for reply in replies] == [400, 400, 200]
        assert all("adapter_roots" in reply.text for reply in replies)
    assert http.get("/v1/status").json()["policies"] == {"default": 0}


def test_aborting_by_id_and_by_pausing(http, served):
    def send(id):
        body = {"token_ids": ids(5), "request_id": id, "sampling_params": ENDLESS}
        return http.post(GENERATE, json=body).json()["choices"][0]["finish_reason"]

    http.post("/pause", params={"mode": "keep", "clear_cache": "false"})
    with ThreadPoolExecutor() as threads:
        a, b, c = (threads.submit(send, id) for id in "abc")
        eventually(lambda: served.client.status()["queued"] == 3)
        reply = http.post("/abort_requests", json={"request_ids": ["a", "nobody"]})
        assert (reply.json(), a.result()) == ({"status": "aborted", "aborted": 1}, "abort")
        assert not b.done()
        assert http.post("/abort_requests", json={}).json()["aborted"] == 2
        assert (b.result(), c.result()) == ("abort", "abort")
        d = threads.submit(send, "d")
        eventually(lambda: served.client.status()["queued"])
        assert http.post("/pause").json() == {"status": "paused"}
        assert d.result() == "abort"
    assert http.post("/pause", params={"mode": "later"}).json()["error"]["param"] == "mode"
