"""The version store and its registry, without Ray."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from rollgraph import UnknownVersion
from weights.adapter import VersionKey
from weights.api import LEASE_S
from weights.model.info import SetupError
from weights.store.folder import Record, Store
from weights.store.registry import Registry
from weights.store.runs import Run

POLICIES = st.sampled_from(["default", "Default", "a/b"])
KEEP = 2
RUNS = [Run("only", 0, None)]


def contents(key):
    return np.frombuffer(str(key).encode(), np.uint8)


def write(store, key):
    store.write(record := Record(key, request_id="id"), {"r": 1}, contents(key))
    return record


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
        self.folder, self.now = Path(tempfile.mkdtemp()), 0.0
        self.live, self.pinned, self.ever, self.leases = set(), set(), set(), {}
        self.store = None
        self.restart()

    @rule()
    def restart(self):
        if self.store:
            self.store.close()
        self.store = Store(self.folder, "model", "fingerprint")
        self.registry = Registry(self.store.restore(), KEEP, RUNS)
        self.registry.hold(self.leases, self.now)  # as the router does

    @rule(policy=POLICIES, after=st.integers(0, 20), crash=st.booleans())
    def publish(self, policy, after, crash):
        key = self.registry.next_key(policy)
        assert key not in self.ever, "a number was reused"
        try:
            with failing_sync(after, Crash() if crash else OSError(errno.ENOSPC, "full")):
                self.registry.add(write(self.store, key))
        except OSError:
            assert not self.store.folder(key).exists()
            return
        except Crash:  # not acknowledged, so it may be there or not; but never in part
            self.restart()
            if key not in self.registry.catalog().stored:
                return
        self.live.add(key)
        self.ever.add(key)

    @rule(policy=POLICIES, pinned=st.booleans())
    def pin_latest(self, policy, pinned):
        if number := self.registry.latest(policy):
            self.store.set_pinned(key := VersionKey(policy, number), pinned)
            self.registry.record(key).pinned = pinned
            self.pinned = self.pinned | {key} if pinned else self.pinned - {key}

    @rule(policy=POLICIES)
    def delete_policy(self, policy):
        if line := self.registry.policies.get(policy):
            self.store.write_policy(replace(line, deleted_through=line.last_number))
            line.deleted_through = line.last_number
            self.live = {key for key in self.live if key.policy != policy}

    @rule(policy=POLICIES, lease=st.sampled_from("xyz"))
    def lease_latest(self, policy, lease):
        with contextlib.suppress(UnknownVersion):
            self.leases[lease] = {self.registry.find(policy, None)}
            self.registry.hold(self.leases, self.now)

    @rule(lease=st.sampled_from("xyz"), by_expiry=st.booleans())
    def release(self, lease, by_expiry):
        self.leases.pop(lease, None)
        self.now += by_expiry * (LEASE_S + 1)
        self.registry.hold(self.leases, self.now)
        self.registry.release([] if by_expiry else [lease], self.now)

    @rule()
    def tidy(self):
        for key in self.registry.retire():
            self.store.remove(key)
        leased = {key for keys in self.leases.values() for key in keys if key.number}
        newer = {k: sum(o.policy == k.policy and o > k for o in self.live) for k in self.live}
        self.live = {k for k in self.live if newer[k] < KEEP or k in self.pinned | leased}
        assert set(self.store.root.glob("*/v*")) == set(map(self.store.folder, self.live | leased))

    @invariant()
    def what_is_promised_is_there_and_whole(self):
        listed = [r for name in self.registry.policies for r in self.registry.listed(name)]
        assert {record.key for record in listed} == self.live
        assert {record.key for record in listed if record.pinned} == self.pinned & self.live
        for key in self.live.union(*self.leases.values()):
            if self.registry.servable(key).number:
                assert np.array_equal(self.store.read(self.registry.record(key))[1], contents(key))

    def teardown(self):
        self.store.close()
        shutil.rmtree(self.folder)


TestVersions = Versions.TestCase
TestVersions.settings = settings(max_examples=100, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    "file", ["adapter_model.safetensors", "adapter_config.json", "version.json"]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{}")])
def test_a_damaged_latest_version_is_named_and_nothing_stands_in_for_it(tmp_path, file, damage):
    store = Store(tmp_path, "model", "fingerprint")
    keys = [write(store, VersionKey("default", number)).key for number in (1, 2)]
    damage(store.folder(keys[1]) / file)
    registry = Registry(store.restore(), KEEP, RUNS)
    with pytest.raises(UnknownVersion, match=r"default@2.*v000002.*damaged"):
        registry.find("default", None)
    assert (registry.find("default", 1), registry.next_key("default").number) == (keys[0], 3)


def test_versions_belong_to_one_base_model(tmp_path):
    store = Store(tmp_path, "org/model", "fingerprint")
    write(store, VersionKey("default", 1))
    assert Store(tmp_path, "other/model", "fingerprint").restore() == {}
    store.close()
    changed = Registry(Store(tmp_path, "org/model", "retrained").restore(), KEEP, RUNS)
    with pytest.raises(UnknownVersion, match="made for other base model weights"):
        changed.find("default", None)


def test_the_folder_is_locked_and_carries_a_format(tmp_path):
    store = Store(tmp_path, "model", "fingerprint")
    with pytest.raises(SetupError, match="state_dir is in use"):
        Store(tmp_path, "model", "fingerprint", wait_s=0)
    store.close()
    assert json.loads((store.root / "format.json").read_text())["format"] == 1
    (store.root / "format.json").write_text('{"format": 2}')
    with pytest.raises(SetupError, match="has format 2"):
        Store(tmp_path, "model", "fingerprint")
