"""One graph with a pool of each backend."""

import httpx
import psutil
import pytest

from rollgraph import InvalidAdapter, InvalidRequest
from tests.support import models
from tests.support.engines import ALL, need
from tests.support.graphs import ENDLESS, Stream, eventually, pool, with_openblas
from tests.support.models import TOLERANCE, assert_spans_true, assert_true_to, gap, ids, sampled

pytestmark = pytest.mark.extended


def pools_of(groups):
    spans = [span for group in groups for r in group.rollouts for span in r.weight_versions]
    return {span.replica.partition("-")[0] for span in spans}


def test_one_publish_is_served_by_all_three(mixed, tiny, policy):
    mixed.client.publish(tiny.adapter(1), policy=policy)
    groups = mixed.client.generate([ids(9, i) for i in range(24)], n=4, max_tokens=6, policy=policy)
    assert pools_of(groups) == set(ALL)
    for group in groups:
        assert_true_to(tiny.adapter(1), group)


def test_an_adapter_trained_with_mlx_lm_is_served_by_all_three(mixed, tiny, policy, tmp_path):
    import mlx.core as mx

    model = models.trained_with_mlx(tiny.source, tmp_path)
    for source in (model, tmp_path):
        mixed.client.publish(source, policy=policy)
        for name in ALL:
            [group] = mixed.client.generate([ids(9)], max_tokens=4, policy=policy, pool=name)
            output, logprobs = group.rollouts[0].token_ids, group.rollouts[0].logprobs
            logits = model(mx.array([ids(9) + output]))[0, 8:-1]
            table = (logits - mx.logsumexp(logits, -1, keepdims=True)).tolist()
            assert gap(logprobs, [row[t] for row, t in zip(table, output, strict=True)]) < TOLERANCE
            assert gap(logprobs, models.logprobs(tiny.base, ids(9), output)) > 10 * TOLERANCE


def test_a_request_goes_only_to_pools_that_honour_it(mixed):
    prompts = [ids(5, i) for i in range(12)]
    for options in ({"temperature": 3}, {"logprobs_mode": "raw", "top_k": 5}):
        assert pools_of(mixed.client.generate(prompts, n=4, max_tokens=2, **options)) == {
            "torch",
            "mlx",
        }
    for options, named in [
        ({"temperature": 0.001}, "temperature"),
        ({"logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias"),
        ({"stop_token_ids": list(range(200))}, "stop_token_ids"),
        ({"on_update": "switch", "presence_penalty": 1}, "presence_penalty"),
    ]:
        with pytest.raises(InvalidRequest, match=f"pool 'vllm': .*{named}"):
            mixed.client.generate(prompts, pool="vllm", **options)


def test_an_adapter_that_one_pool_cannot_serve_is_refused(mixed, tiny, policy):
    with pytest.raises(InvalidAdapter, match=r"pool 'vllm'.*rank 20, over its max_lora_rank, 8"):
        mixed.client.publish(tiny.new_adapter(1, r=20), policy=policy)
    with pytest.raises(InvalidAdapter, match="no LoRA on the head, as on lm_head"):
        mixed.client.publish(tiny.new_adapter(1, target_modules=["lm_head"]), policy=policy)


@pytest.mark.parametrize("victim", ["engine", "replica"])
def test_a_dead_vllm_is_replaced_and_leaves_no_process(mixed, tiny, policy, victim):
    mixed.client.publish(tiny.adapter(1), policy=policy)
    [before] = mixed.replicas("vllm")
    replica = psutil.Process(before["pid"])
    family = [replica, *replica.children(recursive=True)]
    engine = max(family[1:], key=lambda process: process.memory_info().rss)  # not always titled
    (engine if victim == "engine" else replica).kill()
    eventually(lambda: [r for r in mixed.replicas("vllm") if r["id"] != before["id"]], 300)
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    [group] = mixed.client.generate([ids(9)], max_tokens=4, policy=policy, pool="vllm")
    assert_true_to(tiny.adapter(1), group)


def test_the_real_model_on_all_three_and_verify(cluster, smol):
    need("vllm", "mlx_lm")
    adapter = smol.new_adapter(1, std=0.01, r=16, lora_alpha=32)
    own = {"mlx": {"runtime_env": with_openblas()}}
    pools = [pool(name, backend=name, **own.get(name, {})) for name in ALL]
    with cluster.deploy(model=smol.source, max_model_len=512, pools=pools) as graph:
        graph.wait_for_replicas(3)
        graph.client.publish(adapter)
        for name in ALL:
            [group] = graph.client.generate(
                ["The sea is"], max_tokens=6, temperature=0.8, pool=name
            )
            assert_true_to(adapter, group, 0.8, unlike=smol.base)
        report = graph.client.verify()
        assert {(r.backend, r.verdict) for r in report} == {(name, "ok") for name in ALL}
        assert {r.digest for r in report} == {graph.client.versions()[0].digest}
        assert all(0 < r.mean_gap <= r.max_gap < TOLERANCE for r in report)


def test_pools_with_their_own_copy_and_pools_with_no_nodes(cluster, tiny, tmp_path):
    from transformers import AutoTokenizer

    need("vllm", "mlx_lm")
    quantized = models.quantized_for_mlx(tiny.source, tmp_path / "q4", bits=4)
    stranger = models.build(tmp_path / "stranger", "llama")
    tokenizer = AutoTokenizer.from_pretrained(stranger)
    tokenizer.add_tokens(["<another>"])
    tokenizer.save_pretrained(stranger)
    pools = [
        pool("auto", backend="auto"),
        pool("small", backend="mlx", model=quantized),
        pool("stranger", model=stranger),
        pool("typo", backend="vllm", engine={"block_sise": 32}),
        pool("absent", backend="mlx", label_selector={"accelerator": "apple"}),
    ]

    def states(graph):
        found = {p["name"]: p for p in graph.client.status()["pools"]}
        return found if all(p["state"] != "starting" for p in found.values()) else None

    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        found = eventually(lambda: states(graph), 300)
        assert "allow_approximate" in found["small"]["message"]
        assert "different tokenizer" in found["stranger"]["message"]
        assert "block_sise: unknown key; did you mean 'block_size'" in found["typo"]["message"]
        assert found["absent"]["state"] == "waiting"
        assert [replica["backend"] for replica in graph.replicas()] == ["torch"]
        assert pools_of(graph.client.generate([ids(4)], n=8, max_tokens=2)) == {"auto"}
    with cluster.deploy(model=tiny.source, pools=pools[:2], allow_approximate=True) as graph:
        graph.wait_for_replicas(2)
        graph.client.publish(tiny.new_adapter(1, std=0.3))
        report = {r.pool: (r.approximate, r.verdict) for r in graph.client.verify()}
        assert report == {"auto": (False, "ok"), "small": (True, "ok")}


@pytest.mark.parametrize("name", ALL)
def test_a_killed_replicas_rollouts_go_on_on_another_backend(mixed, name, tiny, policy):
    mixed.client.publish(tiny.adapter(1), policy=policy)
    options = {"n": 3, "policy": policy, "max_tokens": 300, "ignore_eos": True}
    [victim] = mixed.replicas(name)
    with Stream(mixed, prompt=ids(5), **options) as stream:  # one sample on each backend
        stream.read(1)
        mixed.kill(victim)
        group = stream.finish()
    assert [len(rollout.token_ids) for rollout in group.rollouts] == [300] * 3
    assert_true_to(tiny.adapter(1), group)
    eventually(lambda: victim["id"] not in [replica["id"] for replica in mixed.replicas()])
    mixed.wait_for_replicas(3)


@pytest.mark.parametrize("name", ALL)
def test_each_backend_pauses_and_switches_versions_in_flight(mixed, name, tiny, policy):
    client, options = mixed.client, {"pool": name, "policy": policy, **ENDLESS}
    client.publish(tiny.adapter(1), policy=policy)
    with Stream(mixed, prompt=ids(5), on_update="switch", **options) as stream:
        stream.read(5)
        client.pause("keep", policy)
        assert mixed.running() == 0
        client.publish(tiny.adapter(2), policy=policy)
        client.resume(policy)
        sampled(client.generate([ids(5)], **{**options, "max_tokens": 8}))  # both have new tokens
        client.pause("abort", policy)
        group = stream.finish()
    client.resume()
    assert [span.version for span in group.rollouts[0].weight_versions] == [1, 2]
    assert_spans_true({seed: tiny.adapter(seed) for seed in (1, 2)}, group)


def test_vllm_tells_the_size_of_its_cache(mixed):
    assert mixed.replicas("vllm")[0]["stats"]["cache_tokens"] > 2048
    assert "vllm:num_requests_running" in httpx.get(f"{mixed.url}/metrics").text
