"""Atropos's /nccl routes, with a trainer in a second process that broadcasts on Gloo."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest
import torch

from benchmarks.broadcaster import lora_tensors, start_body
from graphs.local import free_port
from rollgraph import Unavailable
from tests.support import remote_steps as steps
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to, ids


@pytest.fixture(scope="module")
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def receiving(cluster, tiny, address):
    collective = {"addresses": [address], "lora_alpha": 8}
    with cluster.deploy(model=tiny.source, pools=[pool("cpu")], collective=collective) as graph:
        graph.wait_for_replicas(1)
        yield graph


def status(graph):
    return httpx.get(f"{graph.url}/nccl/status").json()


def members():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # It may have ended meanwhile.
            if "ray::Member" in "".join(child.cmdline()):
                found.append(child)
    return found


def assert_fails(graph, cause):
    with pytest.raises(Unavailable, match=cause):
        graph.client.generate(["a"], max_tokens=1)


def test_only_an_allowed_address_and_a_servable_adapter_are_joined(receiving, tiny, address):
    tensors = lora_tensors(tiny.adapter(1))
    for body, named in [
        (start_body(f"127.0.0.1:{free_port()}", tensors), "collective.addresses"),
        (start_body(f"{address}?rank=0", tensors), "collective.addresses"),
        (start_body(address, dict([*tensors.items()][:-1])), "missing"),
        (start_body(address, {"model.norm.weight": torch.ones(64)}), "only LoRA"),
        (start_body(address, {name: t.long() for name, t in tensors.items()}), "param_dtypes"),
    ]:
        reply = httpx.post(f"{receiving.url}/nccl/start_receiver", json=body, timeout=60)
        assert (reply.status_code, reply.json()["status"]) == (400, "error")
        assert named in reply.json()["message"]
    assert status(receiving) == {"active": False, "status": "not_started", "update_count": 0}


def test_steps_become_versions_and_a_dead_trainer_makes_none(receiving, tiny, address, new_trainer):
    client = receiving.client

    def assert_latest(number, model, unlike, **options):
        [group] = client.generate([ids(40)], max_tokens=3, **options)
        assert group.rollouts[0].weight_versions[0].version == number
        assert_true_to(model, group, unlike=unlike)

    first, second, third = (lora_tensors(tiny.adapter(seed)) for seed in (1, 2, 3))
    trainer = new_trainer()
    trainer(steps.join, receiving.url, address, first)
    trainer(steps.update, 0, first)
    assert_latest(1, tiny.adapter(1), tiny.base)
    trainer(steps.update, 1, {name: t * torch.nan for name, t in second.items()})
    assert_fails(receiving, "step 1 was refused.*NaN")
    assert_latest(1, tiny.adapter(1), tiny.base, version=1)
    assert "step 1 was refused" in status(receiving)["error"]
    for _ in range(2):
        trainer(steps.update, 2, second)
        assert_latest(2, tiny.adapter(2), tiny.adapter(1))
    facts = {"status": "connected", "active": True, "update_count": 2, "num_params": len(first)}
    assert status(receiving).items() >= facts.items()
    assert [version.metadata for version in client.versions()] == [{"step": 0}, {"step": 2}]

    trainer(steps.send, torch.tensor([3]), *third.values())  # all but the closing mark
    trainer.kill()
    eventually(lambda: status(receiving)["status"] == "error")
    assert_fails(receiving, "receiver has stopped")
    assert_latest(2, tiny.adapter(2), tiny.adapter(3), version=2)

    mixed = tiny.new_adapter(4, rank_pattern={"v_proj": 2}, target_modules=["q_proj", "v_proj"])
    halves = {name: t.bfloat16() for name, t in lora_tensors(mixed).items()}
    mixed.load_state_dict(halves, strict=False)
    trainer = new_trainer()
    trainer(steps.join, receiving.url, address, halves)
    trainer(steps.update, 0, halves)
    assert_latest(3, mixed, tiny.adapter(2))
    trainer(steps.send, torch.tensor([-1]))
    eventually(lambda: status(receiving)["status"] == "disconnected")
    assert_latest(3, mixed, tiny.adapter(2))


def test_a_call_waits_for_a_step_that_is_on_its_way(receiving, tiny, address, new_trainer):
    """NCCL's sender returns before its tensors have arrived, and then samples."""
    tensors, trainer = lora_tensors(tiny.adapter(3)), new_trainer()
    trainer(steps.join, receiving.url, address, tensors)
    trainer(steps.send, torch.tensor([7]))
    eventually(lambda: status(receiving).get("step") == 7)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(receiving.client.generate, [ids(40)], max_tokens=3)
        assert not wait([call], 0.5).done
        trainer(steps.send, *tensors.values(), torch.tensor([1]))
        assert_true_to(tiny.adapter(3), call.result()[0], unlike=tiny.base)
    trainer(steps.send, torch.tensor([-1]))
    eventually(lambda: status(receiving)["status"] == "disconnected")


@pytest.mark.extended
@pytest.mark.parametrize("lost", ["trainer", "receiver", "weights"])
def test_only_a_trainer_that_lives_on_needs_to_be_told(receiving, tiny, address, new_trainer, lost):
    def assert_serves(model):
        assert_true_to(model, receiving.client.generate(["a"], max_tokens=3)[0])

    tensors, trainer = lora_tensors(tiny.adapter(1)), new_trainer()
    eventually(lambda: not members())
    trainer(steps.join, receiving.url, address, tensors)
    trainer(steps.update, 0, tensors)
    assert_serves(tiny.adapter(1))
    if lost == "weights":
        receiving.kill(receiving.client.status()["weights"])
    else:
        (trainer if lost == "trainer" else members()[0]).kill()
    eventually(lambda: status(receiving).get("status") == "error")
    if lost != "trainer":
        assert_fails(receiving, "collective receiver")
        receiving.client.publish(tiny.adapter(1))
    assert_serves(tiny.adapter(1))


def test_stopping_ends_a_receiver_that_waits_for_its_trainer(receiving, tiny, address):
    body = start_body(address, lora_tensors(tiny.adapter(1)))
    for _ in range(2):
        reply = httpx.post(f"{receiving.url}/nccl/start_receiver", json=body, timeout=60).json()
        assert (reply["status"], reply["rank"], reply["world_size"]) == ("ok", 1, 2)
    assert status(receiving)["status"] == "connecting"
    eventually(members)
    for _ in range(2):
        assert httpx.post(f"{receiving.url}/nccl/stop_receiver").json()["status"] == "ok"
    assert status(receiving)["active"] is False
    eventually(lambda: not members())
