"""What is stored stays whole: through deletes, a disk that stumbles, damage and a crowd."""

import asyncio
import concurrent.futures
import errno
import json
import logging
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks.broadcaster import lora_tensors, start_body
from graphs.local import free_port
from rollgraph import InvalidRequest, Unavailable, UnknownVersion, VersionConflict
from rollgraph.process.log import get_logger
from tests.support import memory, models
from tests.support.graphs import eventually
from tests.support.models import assert_true_to
from weights import disk
from weights.publishing import uploads
from weights.publishing.publisher import MAX_METADATA_BYTES

NORM = "model.norm.weight"
ADDRESS = f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return models.Model(
        models.build(tmp_path_factory.mktemp("small"), "llama", hidden_size=16, head_dim=16)
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("folders")


@pytest.fixture(scope="module")
def started(small, root):
    ways_in = {"adapter_roots": [str(root)], "weights_dir": str(root)}
    ways_in["collective"] = {"addresses": [ADDRESS]}
    with memory.deploy(model=small.source, dtype="float32", keep_versions=2, **ways_in) as graph:
        graph.wait_for_replicas(1)
        yield graph


@pytest.fixture
def own(started, monkeypatch):
    """A graph whose default policy the test may change."""
    monkeypatch.setattr(disk, "PAUSES_S", (0, 0))
    yield started
    started.intercept = None
    started.client.wake()
    for version in started.client.versions():
        started.client.unpin(version.number) if version.pinned else None
    started.client.delete_policy("default")


@pytest.fixture
def log(caplog):
    get_logger().addHandler(caplog.handler)
    yield caplog
    get_logger().removeHandler(caplog.handler)


def folder(graph, number):
    return Path(graph.client.status()["weights"]["folder"], "default", f"v{number:06d}")


def assert_serves(graph, model, **options):
    assert_true_to(model, graph.client.generate(["a"], max_tokens=3, **options)[0])


def run_out_of_files(monkeypatch, under, times):
    """The next reads of tensors in a folder fail, as when a process has too many files open."""
    left, fromfile = [times], np.fromfile

    def failing(file, *args, **kwargs):
        if left[0] and Path(file).is_relative_to(under):
            left[0] -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        return fromfile(file, *args, **kwargs)

    monkeypatch.setattr(np, "fromfile", failing)
    return left


def damage(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    file = folder / index["weight_map"][NORM]
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))


def test_a_pinned_version_is_never_erased(own, small):
    client = own.client
    pinned = client.publish(small.adapter(1))
    client.publish(small.adapter(2))
    client.pin(pinned)
    reply = httpx.post(f"{own.url}/v1/unload_lora_adapter", json={"lora_name": small.source})
    assert (reply.status_code, f"default@{pinned} is pinned" in reply.text) == (400, True)
    with pytest.raises(InvalidRequest, match=f"default@{pinned} is pinned"):
        client.delete_policy("default")
    assert_serves(own, small.adapter(1), version=pinned)
    client.unpin(pinned)
    client.delete_policy("default")
    eventually(lambda: not folder(own, pinned).exists())


@pytest.mark.parametrize("kind", ["adapter", "retrained"])
def test_a_read_that_fails_once_is_logged_and_tried_again(own, small, monkeypatch, log, kind):
    async def forget_objects(deployment, method, args):
        if method == "fetch":  # on the actor's own loop, which may be pruning its objects just now
            await memory.Runtime(own).remote("weights").call("forget_object", *args)

    own.intercept = forget_objects
    left = run_out_of_files(monkeypatch, folder(own, 0).parent, times=1)
    own.client.publish(model := getattr(small, kind)(1))
    assert_serves(own, model)
    assert (left, own.client.versions()[-1].error) == ([0], None)
    assert "Too many open files" in log.text


def test_a_version_that_cannot_be_read_for_a_while_is_not_damaged(own, small, monkeypatch):
    number = own.client.publish(small.adapter(1))
    left = run_out_of_files(monkeypatch, folder(own, number), times=100)
    own.kill("weights")
    with pytest.raises(Unavailable, match="Too many open files"):
        own.client.rollback(number)
    assert own.client.versions()[-1].error is None
    left[0] = 0
    own.client.rollback(number)
    assert_serves(own, small.adapter(1))


def test_publishing_again_mends_damage_that_nobody_has_noticed(own, small):
    own.client.sleep()
    first = own.client.publish(small.retrained(1))
    damage(folder(own, first))
    own.client.publish(small.retrained(1))
    own.client.wake()
    assert_serves(own, small.retrained(1))


def test_a_rollback_to_damaged_weights_is_refused(own, small, log):
    own.client.sleep()
    first = own.client.publish(small.retrained(1))
    last = own.client.publish(small.retrained(2))
    damage(folder(own, first))
    with pytest.raises(UnknownVersion, match=f"damaged.*{NORM}"):
        own.client.rollback(first)
    assert own.client.versions()[-1].number == last
    assert [record.levelno for record in log.records if NORM in record.message] == [logging.ERROR]


def test_full_publishes_at_once_queue(own, small):
    sources, offered = [small.retrained(seed).state_dict() for seed in range(8)], set()

    async def hold_uploads(deployment, method, args):
        if method == "offer":
            offered.add(args[0].request_id)
        while method == "upload" and len(offered) < len(sources):
            await asyncio.sleep(0.01)

    own.intercept = hold_uploads
    with concurrent.futures.ThreadPoolExecutor(len(sources)) as threads:
        numbers = list(threads.map(own.client.publish, sources))
    assert sorted(numbers) == list(range(min(numbers), min(numbers) + 8))
    assert_serves(own, small.retrained(numbers.index(max(numbers))))


def test_an_upload_that_is_refused_or_abandoned_gives_up_its_turn(own, small, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOADS", 1)
    client, scratch = own.client, folder(own, 0).parent.with_name(".scratch")

    async def overtake(deployment, method, args):
        if method == "upload":
            own.intercept = None
            with own.connect() as other:
                await asyncio.to_thread(other.publish, small.adapter(1))

    own.intercept = overtake
    with pytest.raises(VersionConflict):
        client.publish(small.retrained(1), expect_latest=0)
    assert not list(scratch.iterdir())

    async def leave(deployment, method, args):
        if method == "upload":
            raise ConnectionAbortedError

    own.intercept = leave
    with pytest.raises(ConnectionAbortedError):
        client.publish(small.retrained(1))
    own.intercept = None
    monkeypatch.setattr(uploads, "IDLE_S", 0)
    client.publish(small.retrained(2))
    assert not list(scratch.iterdir())


def test_the_adapter_inside_a_copy_of_the_base_model_is_served(own, small, root, tmp_path):
    def update(path):
        return httpx.post(f"{own.url}/update_weights", json={"weight_dir": str(path)})

    small.base.save_pretrained(merged := root / "verl")
    small.adapter(1).save_pretrained(merged / "lora_adapter")
    own.client.publish(merged)
    assert_serves(own, small.adapter(1))
    small.adapter(2).save_pretrained(merged / "lora_adapter")
    update(merged).raise_for_status()
    assert_serves(own, small.adapter(2))

    small.retrained(1).save_pretrained(merged)
    reply = update(merged)
    assert (reply.status_code, f"made on '{merged}'" in reply.text) == (400, True)
    (merged / "lora_adapter").rename(tmp_path / "outside")
    (merged / "lora_adapter").symlink_to(tmp_path / "outside")
    assert "adapter_roots" in update(merged).text
    assert_serves(own, small.adapter(2))


def test_a_collective_needs_lora_alpha(own, small):
    body = start_body(ADDRESS, lora_tensors(small.adapter(1)))
    reply = httpx.post(f"{own.url}/nccl/start_receiver", json=body)
    assert (reply.status_code, "collective.lora_alpha" in reply.text) == (400, True)


def test_a_bad_pointer_fails_its_trainers_requests_until_a_good_step(own, small, root, policy):
    def point(path, version):
        pointer = {"base_model": small.source, "adapter_path": str(path), "version": version}
        (root / "new.json").write_text(json.dumps(pointer))
        (root / "new.json").replace(root / "inference.json")

    def assert_fails():
        reply = httpx.post(f"{own.url}/internal/rollout", json={"prompt": "a", "max_tokens": 1})
        assert (reply.status_code, "nowhere" in reply.text) == (503, True)
        with pytest.raises(Unavailable, match=r"inference\.json was not applied.*nowhere"):
            own.client.generate(["a"], max_tokens=1)

    small.adapter(1).save_pretrained(root / "step")
    point(root / "nowhere", 1)
    assert_fails()
    own.client.publish(small.adapter(2), policy=policy)
    assert_serves(own, small.adapter(2), policy=policy)
    own.client.delete_policy(policy)
    assert_serves(own, small.base, version=0)
    assert_fails()
    point(root / "step", 2)
    assert_serves(own, small.adapter(1))
    point(root / "nowhere", 3)
    assert_fails()
    own.client.publish(small.adapter(2))
    assert_serves(own, small.adapter(2))
    (root / "inference.json").unlink()


def test_metadata_has_a_limit_and_is_stored_at_its_size(own, small):
    client, fitting = own.client, {"a": "x" * (MAX_METADATA_BYTES - len('{"a":""}'))}
    for weights in (small.adapter(1), small.retrained(1)):
        with pytest.raises(InvalidRequest, match=r"metadata.*limit is 1 MB"):
            client.publish(weights, metadata={"a": fitting["a"] + "x"})
    assert client.versions() == []
    client.publish(small.adapter(1), metadata=fitting)
    assert client.versions()[-1].metadata == fitting
    nested = list(range(10_000))
    for _ in range(50):
        nested = [nested]
    number = client.publish(small.adapter(1), metadata={"a": nested})
    assert (folder(own, number) / "version.json").stat().st_size < 2 * len(json.dumps(nested))
