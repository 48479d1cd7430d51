"""A trainer in a second process that trains a replica's own parameters."""

import asyncio
import json

import httpx
import psutil
import pytest
import torch

import rollgraph
from rollgraph import InvalidAdapter, InvalidRequest, Unavailable, UnknownVersion
from rollgraph.shared_weights.bridge import open_model
from tests.support import models
from tests.support import remote_steps as steps
from tests.support.docs import block
from tests.support.engines import Engine
from tests.support.faults import FaultyReplica
from tests.support.graphs import ENDLESS, eventually, pool
from tests.support.models import assert_spans_true, assert_true_to, ids

PROMPT = ids(70)  # long enough to be cached, so that a stale prefix shows


@pytest.fixture(scope="module")
def running(cluster, tiny):
    pools = [pool("shared", shared_weights="announced"), pool("other")]
    with cluster.deploy(FaultyReplica, model=tiny.source, pools=pools) as graph:
        graph.wait_for_replicas(2)
        yield graph


def model_of(trainer, tiny):
    model = tiny.load()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in trainer(steps.weights).items()})
    return model


def assert_served(client, number, model, unlike):
    for name in ("shared", "other"):
        [group] = client.generate([PROMPT], n=2, max_tokens=3, pool=name)
        assert group.rollouts[0].weight_versions[0].version == number
        assert_true_to(model, group, unlike=unlike)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {"head_dim": 16}), ("gpt2", {})],
)
def test_fused_tied_and_transposed_parameters_are_shared(tmp_path, family, changes):
    model = models.Model(models.build(tmp_path, family, **changes))
    engine, file = Engine(model.source, sharing="unannounced"), tmp_path / "bridge.json"
    file.write_text(json.dumps({**engine.backend.describe_weights(), "replica": "r"}))
    attached = open_model(str(file), "r")
    assert len([*attached.parameters()]) == len([*model.base.parameters()])
    for weights in (model.base, model.retrained(1)):
        attached.load_state_dict(weights.state_dict())
        group = engine.add(PROMPT, n=2)
        assert engine.run()["cached_tokens"] == 0
        assert_true_to(weights, group)
        assert_true_to(attached, group)


@pytest.mark.extended
def test_training_in_place(running, tiny, new_trainer, accepted, tmp_path):
    client, trainer, [replica] = running.client, new_trainer(), running.replicas("shared")
    assert trainer(steps.attach, running.url) == 0
    assert_served(client, 0, tiny.base, None)

    # One copy: each process has all of the weights resident, and pays for half of them.
    trainer(steps.read_every_weight)
    size = sum(parameter.nbytes for parameter in tiny.base.parameters())
    for pid in (trainer.pid, replica["pid"]):
        [own] = [m for m in psutil.Process(pid).memory_maps() if "rollgraph-weights" in m.path]
        assert (own.rss, own.pss) == pytest.approx((size, size / 2), rel=0.01)

    assert trainer(steps.train) == 1
    assert_served(client, 1, first := model_of(trainer, tiny), tiny.base)
    with pytest.raises(UnknownVersion, match="a trainer shares the weights"):
        client.generate([PROMPT], version=0, pool="shared")
    assert_true_to(tiny.base, client.generate([PROMPT], max_tokens=3, version=0)[0], unlike=first)

    # Accepted work ends first, work that follows updates is held, and a new call gets the new one.
    accepted.clear()
    finishing = client.submit(ids(9), max_tokens=250, ignore_eos=True, pool="shared")
    following = client.submit(ids(9), on_update="switch", pool="shared", **ENDLESS)
    eventually(lambda: len(accepted) == 2)
    stepping = trainer.start(steps.train, "wait", tmp_path / "go")
    eventually(lambda: running.replicas("shared")[0]["base"] < 0)
    waiting = client.submit(PROMPT, max_tokens=3, pool="shared")
    client.tokenize(PROMPT)  # a round trip, by which the call above is on its way
    (tmp_path / "go").touch()
    during = waiting.result()
    assert stepping.result() == 2
    assert_true_to(second := model_of(trainer, tiny), during, unlike=first)
    assert_true_to(first, finishing.result(), unlike=second)
    client.generate([PROMPT], max_tokens=3, pool="shared")
    assert [span.version for span in following.abort().rollouts[0].weight_versions] == [1, 2]
    assert_spans_true({1: first, 2: second}, following.result())

    cut = client.submit(ids(9), pool="shared", **ENDLESS)
    eventually(running.running)
    for fault, error in [("raise", ArithmeticError), ("nan", InvalidAdapter)]:
        with pytest.raises(error):
            trainer(steps.train, "abort", None, fault)
        assert_served(client, 2, model_of(trainer, tiny), first)
        assert_served(client, 2, second, first)
    assert cut.result().rollouts[0].finish_reason == "abort"

    client.sleep()
    assert trainer(steps.train) == 3
    client.wake()
    assert_served(client, 3, third := model_of(trainer, tiny), second)
    assert {result.verdict for result in client.verify()} == {"ok"}

    # The router dies inside a step, and then the trainer does.
    stepping = trainer.start(steps.train, "wait", tmp_path / "never")
    eventually(lambda: running.replicas("shared")[0]["base"] < 0)
    running.kill(router := client.status()["router"])
    eventually(lambda: client.status()["router"] != router)
    running.wait_for_replicas(2)
    assert running.replicas("shared")[0]["base"] < 0
    trainer.kill()
    assert_served(client, 3, third, second)
    assert running.replicas("shared")[0]["id"] == replica["id"]


def test_the_docs_example(running):
    given = {"client": running.client, "torch": torch, "input_ids": torch.tensor([PROMPT])}
    exec(block("client.attach()"), given)
    assert_served(running.client, given["shared"].version, given["shared"].model, None)


def test_the_async_client_and_a_write_outside_a_step_and_a_lost_replica(running):
    async def main():
        async with await rollgraph.connect_async(running.url) as client:
            shared = await client.attach()
            before, norm = shared.version, shared.model.model.norm.weight
            with torch.no_grad():
                norm *= 1.5
            with pytest.warns(UserWarning, match="outside step"):
                async with shared.step(metadata={"step": 7}):
                    pass
            assert (await client.versions())[-1].metadata == {"step": 7}
            running.kill(lost := running.replicas("shared")[0])
            eventually(lambda: [r for r in running.replicas("shared") if r["id"] != lost["id"]])
            assert_served(running.client, before + 1, shared.model, None)
            with pytest.raises(Unavailable, match="attach again"):
                async with shared.step():
                    pass
            assert (await client.attach()).version == before + 1

    asyncio.run(main())


@pytest.mark.extended
def test_unannounced_steps_are_served_at_once_and_name_no_version(
    cluster, tiny, tmp_path, new_trainer
):
    file = tmp_path / "vllm_bridge_config.json"
    pools = [pool("shared", shared_weights="unannounced", bridge_file=str(file))]
    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        graph.wait_for_replicas(1)
        client, trainer, bridge = graph.client, new_trainer(), json.loads(file.read_text())
        assert bridge["param_names"] == sorted(tiny.base.state_dict())
        assert (bridge["shared_weights_enabled"], bridge["single_copy_enabled"]) == (True, False)
        assert httpx.get(f"{graph.url}/bridge/info").json()["shared_weights"] is True
        assert trainer(steps.attach, graph.url) is None
        assert_true_to(tiny.base, client.generate([PROMPT], max_tokens=3)[0])
        trainer(steps.train_unannounced)
        [group] = client.generate([PROMPT], max_tokens=3)
        assert_true_to(model_of(trainer, tiny), group, unlike=tiny.base)
        assert (group.rollouts[0].weight_versions, client.score([PROMPT])[0].version) == ([], None)
        assert rollgraph.to_tensors([group]).mask.sum() == 3
        body = {"prompt": {"prompt_token_ids": PROMPT}, "logprobs": 0, "prompt_logprobs": 1}
        assert httpx.post(f"{graph.url}/generate", json=body).json()["weight_versions"] == [[]]
        for refused in (
            lambda: client.publish(tiny.adapter(1)),
            lambda: client.generate([PROMPT], version=0),
            lambda: trainer(steps.train),
        ):
            with pytest.raises((InvalidRequest, UnknownVersion), match="announced"):
                refused()
        graph.kill(graph.replicas()[0])
        eventually(lambda: "the trainer has the only copy" in client.status()["message"])
