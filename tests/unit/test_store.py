"""The version store, without Ray."""

import asyncio
import contextlib
import errno
import json
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from rollgraph import InvalidRequest, Unavailable, UnknownVersion
from rollgraph.protocol.wire import NewVersionRequest
from tests.support import memory
from weights.adapter import CONFIGURED, VersionKey
from weights.api import LEASE_S
from weights.model.info import SetupError
from weights.store.versions import VersionStore

POLICIES = st.sampled_from(["default", "Default", "a/b"])
KEEP = 2


def open_store(state_dir, source="model", fingerprint="fingerprint", run="only", resume=True):
    settings = SimpleNamespace(
        state_dir=state_dir, source=source, run=run, resume=resume, keep_versions=KEEP, keep_gb=1
    )
    store = VersionStore(memory.Runtime(None), settings, fingerprint)
    store.record_run()
    return store


def close(store):
    store._folder.close()


def contents(key):
    return np.frombuffer(str(key).encode(), np.uint8)


async def add(store, key):
    request = NewVersionRequest(None, key.policy, "id", {}, None)
    async with store.transaction():
        assert await store.add_adapter(request, {"r": 1}, contents(key), CONFIGURED) == key.number


class Crash(BaseException):
    pass


@contextlib.contextmanager
def failing_sync(after, error):
    """The disk fails after so many syncs. After a crash, no clean-up runs either."""
    outcomes = [None] * after + [error] * 9
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(os, "fsync", side_effect=outcomes))
        if isinstance(error, Crash):
            stack.enter_context(mock.patch.object(shutil, "rmtree"))
        yield


class Versions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.now, self.runner = Path(tempfile.mkdtemp()), 0.0, asyncio.Runner()
        self.live, self.pinned, self.ever, self.leases = set(), set(), set(), {}
        clock = SimpleNamespace(monotonic=lambda: self.now)
        self.patch = mock.patch("weights.store.versions.time", clock)
        self.patch.start()
        self.store = None
        self.restart()

    @rule()
    def restart(self):
        if self.store:
            close(self.store)
        self.store = open_store(self.folder)
        self.synced = False  # Until the router has told of its leases, nothing may be erased.

    @rule(policy=POLICIES, after=st.integers(0, 20), crash=st.booleans())
    def publish(self, policy, after, crash):
        key = VersionKey(policy, 1 + sum(old.policy == policy for old in self.ever))
        try:
            with failing_sync(after, Crash() if crash else OSError(errno.ENOSPC, "full")):
                self.runner.run(add(self.store, key))  # It fails if a number is reused.
        except Unavailable:
            assert not self.store.path(key).exists()
            return
        except Crash:  # not acknowledged, so it may be there or not; but never in part
            self.restart()
            if key not in self.store.catalog().stored:
                return
        self.live.add(key)
        self.ever.add(key)
        self.expect_retention()

    @rule(policy=POLICIES, pinned=st.booleans(), oldest=st.booleans())
    def pin(self, policy, pinned, oldest):
        if versions := self.store.versions(policy):
            key = versions[0 if oldest else -1].key
            self.runner.run(self.store.pin(*key, pinned))
            self.pinned = self.pinned | {key} if pinned else self.pinned - {key}
            self.expect_retention()

    @rule(policy=POLICIES)
    def delete_policy(self, policy):
        if any(key.policy == policy for key in self.pinned):
            with pytest.raises(InvalidRequest, match="is pinned"):
                self.runner.run(self.store.delete_policy(policy))
        elif self.store.versions(policy):
            self.runner.run(self.store.delete_policy(policy))
            self.live = {key for key in self.live if key.policy != policy}
            self.expect_retention()

    @rule(policy=POLICIES, lease=st.sampled_from("xyz"))
    def lease_latest(self, policy, lease):
        with contextlib.suppress(UnknownVersion):
            self.leases[lease] = [self.store.find(policy, None)]
            self.store.lease(lease, self.leases[lease])

    @rule(lease=st.sampled_from("xyz"), by_expiry=st.booleans())
    def release(self, lease, by_expiry):
        self.leases.pop(lease, None)
        self.now += by_expiry * (LEASE_S + 1)
        self.runner.run(self.store.sync_leases(self.leases, [] if by_expiry else [lease]))
        self.synced = True
        self.expect_retention()

    def expect_retention(self):
        if not self.synced:
            return
        leased = {key for keys in self.leases.values() for key in keys if key.number}
        newer = {k: sum(o.policy == k.policy and o > k for o in self.live) for k in self.live}
        self.live = {k for k in self.live if newer[k] < KEEP or k in self.pinned | leased}
        assert set(self.store.root.glob("*/v*")) == set(map(self.store.path, self.live | leased))

    @invariant()
    def what_is_promised_is_there_and_whole(self):
        records = [r for name in self.store.catalog().latest for r in self.store.versions(name)]
        assert {record.key for record in records} == self.live
        assert {record.key for record in records if record.pinned} == self.pinned
        for key in self.live.union(*self.leases.values()):
            if self.store.servable(key).number:
                assert np.array_equal(self.store.read_adapter(key)[1], contents(key))

    def teardown(self):
        self.patch.stop()
        self.runner.close()
        close(self.store)
        shutil.rmtree(self.folder)


TestVersions = Versions.TestCase
TestVersions.settings = settings(max_examples=100, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    "file", ["adapter_model.safetensors", "adapter_config.json", "version.json"]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{}")])
def test_a_damaged_latest_version_is_named_and_nothing_stands_in_for_it(tmp_path, file, damage):
    store, keys = open_store(tmp_path), [VersionKey("default", number) for number in (1, 2, 3)]
    for key in keys[:2]:
        asyncio.run(add(store, key))
    damage(store.path(keys[1]) / file)
    close(store)
    store = open_store(tmp_path)
    with pytest.raises(UnknownVersion, match=r"default@2.*v000002.*damaged"):
        store.find("default", None)
    assert store.find("default", 1) == keys[0]
    asyncio.run(add(store, keys[2]))


def test_metadata_comes_back_as_json_wrote_it(tmp_path):
    metadata = {"loss": float("inf"), "deep": json.loads("[" * 220 + "]" * 220), "text": "\ud800"}
    store = open_store(tmp_path)
    request = NewVersionRequest(None, "default", "id", metadata, None)
    asyncio.run(store.add_adapter(request, {}, contents("a"), CONFIGURED))
    close(store)
    [record] = open_store(tmp_path).versions("default")
    assert (record.metadata, record.error) == (metadata, None)


def test_a_graph_that_lost_its_folder_for_a_while_keeps_what_it_publishes_afterwards(tmp_path):
    for run in ("first", "second"):
        close(open_store(tmp_path, run=run, resume=False))
    store, key = open_store(tmp_path, run="first", resume=False), VersionKey("default", 1)
    asyncio.run(add(store, key))
    close(store)
    store = open_store(tmp_path, run="first", resume=False)  # Only its actor has restarted.
    assert store.find("default", None) == key
    assert not store.begins_run


def test_versions_belong_to_one_base_model(tmp_path):
    store = open_store(tmp_path, "org/model")
    asyncio.run(add(store, VersionKey("default", 1)))
    assert not open_store(tmp_path, "other/model").catalog().stored
    close(store)
    with pytest.raises(UnknownVersion, match="made for other base model weights"):
        open_store(tmp_path, "org/model", "retrained").find("default", None)


def test_the_folder_is_locked_and_carries_a_format(tmp_path, monkeypatch):
    monkeypatch.setattr("weights.store.folder.LOCK_WAIT_S", 0)
    store = open_store(tmp_path)
    with pytest.raises(SetupError, match="state_dir is in use"):
        open_store(tmp_path)
    close(store)
    assert json.loads((store.root / "format.json").read_text())["format"] == 2
    (store.root / "format.json").write_text('{"format": 3}')
    with pytest.raises(SetupError, match="has format 3"):
        open_store(tmp_path)
