"""Full weights, and sleep, on a graph with three pools.

Every test runs in memory, where each pool is torch under a backend's name. Those that ask
something of the engines run again on Ray, with the real three.
"""

import asyncio
import json
import math
import os

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rollgraph import InvalidAdapter, Unavailable, UnknownVersion
from rollgraph.export import checkpoints
from rollgraph.protocol import wire
from tests.support import memory, models
from tests.support.engines import ALL, SMALL_VLLM, need
from tests.support.faults import FaultyReplica
from tests.support.graphs import eventually, pool
from tests.support.models import TOLERANCE, assert_spans_true, assert_true_to, gap, ids, logprobs

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def config(tiny, root):
    options = {"adapter_roots": [str(root)], "keep_versions": 3, "move_stragglers": False}
    return {"model": tiny.source, **options}


@pytest.fixture(scope="module")
def in_memory(config):
    with memory.deploy(FaultyReplica, pools=[pool(name) for name in ALL], **config) as graph:
        yield graph


@pytest.fixture(scope="module")
def on_ray(cluster, config):
    need("vllm", "mlx_lm")
    pools = [pool(name, backend=name, engine=SMALL_VLLM if name == "vllm" else {}) for name in ALL]
    with cluster.deploy(FaultyReplica, pools=pools, **config) as graph:
        yield graph


on_each_backend = pytest.mark.parametrize(
    "full", ["in_memory", pytest.param("on_ray", marks=pytest.mark.extended)], indirect=True
)


@pytest.fixture
def full(request):
    running = request.getfixturevalue(getattr(request, "param", "in_memory"))
    running.wait_for_replicas(3)
    yield running
    running.client.resume()
    for name in sorted(running.client.status()["policies"], key=lambda name: name == "default"):
        running.client.delete_policy(name)
    eventually(lambda: {(r["base"], r["asleep"]) for r in running.replicas()} == {(0, False)})


def assert_served(client, model, unlike, **options):
    before = {replica["id"] for replica in client.status()["replicas"]}
    for name in ALL:  # a prompt long enough to be cached, so that a stale prefix shows
        [group] = client.generate([ids(70)], n=2, max_tokens=3, pool=name, **options)
        assert_true_to(model, group, unlike=unlike)
    assert {replica["id"] for replica in client.status()["replicas"]} == before


def on_top(model, seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config).eval()


@on_each_backend
def test_each_kind_of_source_is_served_by_all_three(full, tiny, root):
    client, before = full.client, tiny.base
    assert_served(client, tiny.base, tiny.retrained(1))
    tiny.retrained(3).save_pretrained(root / "sharded", max_shard_size="5MB")
    tiny.retrained(4).save_pretrained(root / "whole")
    wrapped = {f"module.{name}": value for name, value in tiny.retrained(2).state_dict().items()}
    sources = [tiny.retrained(1), wrapped, root / "sharded", root / "whole"]
    if not isinstance(full, memory.Graph):
        from mlx_lm.utils import load_model

        sources[-1] = load_model(root / "whole")[0]
    with full.connect("http") as over_http:
        for seed, source in enumerate(sources, 1):
            number = (client if seed % 2 else over_http).publish(source)
            assert_served(client, tiny.retrained(seed), before)
            before = tiny.retrained(seed)
    latest = client.versions()[-1]
    assert (latest.number, latest.base, latest.base_digest) == (number, number, latest.digest)
    assert {(r.verdict, r.digest) for r in client.verify()} == {("ok", latest.digest)}
    [folder] = full.state_dir.glob(f"*/default/v{number:06d}")
    assert_served(client, AutoModelForCausalLM.from_pretrained(folder), tiny.base)
    for earlier, model in [(0, tiny.base), (number - 1, tiny.retrained(3))]:
        [group] = client.generate([ids(70)], max_tokens=3, version=earlier)
        assert_true_to(model, group, unlike=before)
    client.rollback(number - 1)
    assert_served(client, tiny.retrained(3), before)
    client.rollback(0)
    assert_served(client, tiny.base, before)


@on_each_backend
def test_adapters_run_on_the_base_that_they_record(full, tiny):
    client, adapter = full.client, on_top(tiny.new_retrained(1), 0)
    base = client.publish(tiny.retrained(1))
    for _ in range(4):  # retention must spare their base
        client.publish(adapter)
    client.publish(adapter, policy="other")
    for policy in ("default", "other"):
        assert_served(client, adapter, tiny.retrained(1), policy=policy)
    first, *_, last = client.versions()
    assert (first.number, last.base, last.base_digest) == (base, base, first.digest)
    client.pin(last.number)
    client.publish(tiny.retrained(2))
    client.rollback(last.number)
    assert_served(client, adapter, tiny.retrained(2))
    client.unpin(last.number)
    client.delete_policy("default")
    assert_served(client, adapter, tiny.retrained(1), policy="other")


def test_any_policy_takes_full_weights_and_a_new_one_starts_on_the_configured(full, tiny):
    client = full.client
    client.publish(tiny.retrained(1))
    number = client.publish(tiny.retrained(2), policy="second")
    client.publish(tiny.adapter(1), policy="lora")
    adapter = on_top(tiny.new_retrained(2), 0)
    client.publish(adapter, policy="on-second")
    [version] = client.versions(policy="on-second")
    assert (version.base_policy, version.base) == ("second", number)
    expected = {
        "default": tiny.retrained(1),
        "second": tiny.retrained(2),
        "lora": tiny.adapter(1),
        "on-second": adapter,
    }
    calls = {name: client.submit(ids(9), n=2, max_tokens=3, policy=name) for name in expected}
    [reference] = client.score([ids(9)], version=0)
    assert gap(reference.logprobs, logprobs(tiny.base, ids(9)[:1], ids(9)[1:])) < TOLERANCE
    for name, weights in expected.items():
        assert_true_to(weights, calls[name].result(100), unlike=tiny.base)
    assert {report.verdict for report in client.verify(policy="second")} == {"ok"}


def test_only_changed_tensors_travel_and_in_bounded_chunks(full, tiny, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 5 << 20)
    model, sent = tiny.new_retrained(1), []
    with full.connect() as client:
        call = client._async._transport.call

        async def spy(route, request):
            if route is wire.UPLOAD:
                sent.append(request)
            return await call(route, request)

        monkeypatch.setattr(client._async._transport, "call", spy)
        client.publish(model)
        assert len(sent) > 4 and max(len(request.tensors) for request in sent) == 5 << 20
        sent.clear()
        model.get_parameter(NORM).data *= 1.5
        number = client.publish(model)
        assert [request.pieces for request in sent] == [[(NORM, 0, 64 * 4)]]
        assert_served(client, model, tiny.retrained(1))
    files = full.state_dir.glob(f"*/default/v{number:06d}/*.safetensors")
    assert sum(os.stat(file).st_nlink == 1 for file in files) == 1


@on_each_backend
def test_running_work_keeps_its_weights_or_switches_and_the_others_serve(full, tiny):
    client, long = full.client, {"max_tokens": 1500, "ignore_eos": True, "pool": "torch"}
    kept = client.submit(ids(9), **long)
    moving = client.submit(ids(9), on_update="switch", **{**long, "pool": "vllm"})
    eventually(lambda: full.running() == 2)
    client.score([ids(5)], pool="vllm")  # by now it has tokens
    number = client.publish(tiny.retrained(1))
    assert_true_to(tiny.retrained(1), client.generate([ids(9)], max_tokens=2, pool="mlx")[0])
    assert (kept.done(), full.replicas("torch")[0]["base"]) == (False, 0)
    assert_true_to(tiny.retrained(1), client.generate([ids(9)], max_tokens=2, pool="vllm")[0])
    client.score([ids(5)], pool="vllm")
    switched = moving.abort()
    assert [span.version for span in switched.rollouts[0].weight_versions] == [0, number]
    assert_spans_true({0: tiny.base, number: tiny.retrained(1)}, switched)
    assert_true_to(tiny.base, kept.abort(), unlike=tiny.retrained(1))
    assert_served(client, tiny.retrained(1), tiny.base)


def test_work_of_a_lost_replica_goes_on_under_the_earlier_weights(full, tiny):
    client = full.client
    first, full.steps_left = client.publish(tiny.retrained(1)), 5
    future = client.submit(ids(9), max_tokens=20, ignore_eos=True)
    [victim] = eventually(lambda: [r for r in full.replicas() if r["running"]])
    second = client.publish(tiny.retrained(2))
    eventually(lambda: sum(r["base"] == second for r in full.replicas()) == 2)
    full.kill(victim)
    full.steps_left = math.inf
    group = future.result(200)
    assert {span.version for span in group.rollouts[0].weight_versions} == {first}
    assert_true_to(tiny.retrained(1), group)
    eventually(lambda: [r["base"] for r in full.replicas()] == [second] * 3, 200)
    assert_served(client, tiny.retrained(2), tiny.retrained(1))


def test_a_refused_update_leaves_the_last_good_version(full, tiny, root):
    client, state = full.client, tiny.retrained(2).state_dict()
    number = client.publish(tiny.retrained(1))
    other = models.build(root / "other", "llama", rope_parameters={"rope_theta": 7.0})
    tiny.retrained(2).save_pretrained(root / "cut")
    os.truncate(root / "cut" / "model.safetensors", 1 << 20)
    tiny.base.config.save_pretrained(root / "pickled")
    for source, named in [
        ({**state, NORM: state[NORM] * torch.nan}, f"{NORM} holds NaN"),
        ({**state, NORM: state[NORM][:5]}, f"{NORM} has shape"),
        ({**state, NORM: state[NORM].long()}, f"{NORM} has type int64"),
        ({**state, "value_head.weight": state[NORM]}, "has no value_head.weight"),
        ({k: v for k, v in state.items() if k != NORM}, f"lack {NORM}"),
        (other, "rope_parameters"),
        (root / "cut", "not a whole checkpoint"),
        (root / "pickled", "never unpickled"),
    ]:
        with pytest.raises(InvalidAdapter, match=named):
            client.publish(source)
    assert client.versions()[-1].number == number
    assert not list(full.state_dir.glob("*/.scratch/*"))
    assert_served(client, tiny.retrained(1), tiny.base)


def test_a_tensor_damaged_on_disk_is_never_served(full, tiny):
    """The weights are new, since a replica that had them already would not read the disk."""
    client = full.client
    client.sleep()
    number = client.publish(tiny.retrained(7))
    [folder] = full.state_dir.glob(f"*/default/v{number:06d}")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    file = folder / index["weight_map"][NORM]
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    future = client.submit("a")
    eventually(lambda: client.status()["queued"])
    client.wake()
    with pytest.raises(Unavailable, match=NORM):
        future.result(60)
    with pytest.raises(UnknownVersion, match=f"damaged: {NORM}"):
        client.generate(["a"])
    client.publish(tiny.retrained(7))
    assert_served(client, tiny.retrained(7), tiny.base)


def test_prime_rls_update_from_a_folder(full, tiny, root, tmp_path):
    tiny.retrained(1).save_pretrained(root / "step_1")
    tiny.retrained(2).save_pretrained(tmp_path)
    (root / "linked").mkdir()
    (root / "linked" / "model.safetensors").symlink_to(tmp_path / "model.safetensors")
    with httpx.Client(base_url=full.url, timeout=120) as http:
        http.post("/pause?mode=keep&clear_cache=false").raise_for_status()
        reply = http.post("/update_weights", json={"weight_dir": str(root / "step_1")})
        assert reply.json() == {"status": "ok", "version": full.client.versions()[-1].number}
        http.post("/resume").raise_for_status()
        for outside in (tmp_path, root / "linked"):
            reply = http.post("/update_weights", json={"weight_dir": str(outside)})
            assert (reply.status_code, "adapter_roots" in reply.text) == (400, True)
    assert_served(full.client, tiny.retrained(1), tiny.base)


@pytest.mark.parametrize("prefix", [None, "", "/bridge"], ids=["client", "vllm", "atropos"])
@on_each_backend
def test_replicas_wake_with_what_was_published_meanwhile(full, tiny, prefix):
    client = full.client

    def tell(method, route):
        if prefix is None:
            return getattr(client, method)()
        httpx.post(f"{full.url}{prefix}{route}", timeout=120).raise_for_status()
        [sleeping] = httpx.get(f"{full.url}{prefix}/is_sleeping").json().values()
        assert sleeping == (method == "sleep")

    client.publish(tiny.adapter(1))
    assert_served(client, tiny.adapter(1), tiny.base)
    tell("sleep", "/sleep")
    assert [replica["asleep"] for replica in full.replicas()] == [True] * 3
    latest = tiny.adapter(2) if prefix else tiny.retrained(1)
    client.publish(latest)
    waiting = client.submit(ids(5), max_tokens=2)
    eventually(lambda: client.status()["queued"])
    tell("wake", "/wake_up")
    assert [replica["asleep"] for replica in full.replicas()] == [False] * 3
    assert_true_to(latest, waiting.result(60))
    assert_served(client, latest, tiny.adapter(1))


def test_a_restart_of_the_weights_actor_keeps_full_weights_and_an_upload(full, tiny, monkeypatch):
    first = full.client.publish(tiny.retrained(1))
    with full.connect() as client:
        transport, victim = client._async._transport, "weights"
        call = transport.call

        async def kill_after_an_upload(route, request):
            reply = await call(route, request)
            if route is wire.UPLOAD:
                monkeypatch.undo()
                await asyncio.to_thread(full.kill, victim)
            return reply

        monkeypatch.setattr(transport, "call", kill_after_an_upload)
        assert client.publish(tiny.retrained(2)) == first + 1
        assert_served(client, tiny.retrained(2), tiny.retrained(1))
        client.rollback(first)
        assert_served(client, tiny.retrained(1), tiny.retrained(2))
