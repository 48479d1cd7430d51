"""Publishing, retention and the other version methods, on a running graph."""

import concurrent.futures
import hashlib
from pathlib import Path

import pytest
from peft import PeftModel, get_peft_model_state_dict

from rollgraph import InvalidAdapter, InvalidRequest, Prompt, UnknownVersion, VersionConflict
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import assert_true_to, ids


def numbers(client, policy):
    return [version.number for version in client.versions(policy=policy)]


def versions_in(group):
    return {span.version for rollout in group.rollouts for span in rollout.weight_versions}


def folder(graph, policy):
    return Path(graph.client.status()["weights"]["folder"]) / policy


def test_each_publish_is_read_at_once_on_every_replica(client, tiny, policy):
    for number in (1, 2, 3):  # the same prompt each time: an old prefix cache would show
        assert client.publish(tiny.adapter(number), policy=policy) == number
        [group] = client.generate([ids(64)], n=4, max_tokens=4, policy=policy)
        assert (versions_in(group), group.policy) == ({number}, policy)
        assert len({rollout.weight_versions[0].replica for rollout in group.rollouts}) == 2
        assert_true_to(tiny.adapter(number), group, unlike=tiny.base)
    assert client.status()["policies"][policy] == 3


def test_policies_and_versions_run_together(client, tiny, policy):
    for name, seed in [(policy, 1), (policy, 2), (f"{policy}/B", 3)]:
        client.publish(tiny.adapter(seed), policy=name)
    prompts = [Prompt(ids(20), policy=policy, version=v) for v in (0, 1, None)]
    groups = client.generate([*prompts, ids(20)], policy=f"{policy}/B", n=2, max_tokens=6)
    assert [versions_in(group) for group in groups] == [{0}, {1}, {2}, {1}]
    for group, model in zip(groups, [tiny.base, *map(tiny.adapter, (1, 2, 3))], strict=True):
        assert_true_to(model, group)


def test_a_version_is_stored_as_a_folder_that_peft_opens(client, graph, tiny, policy):
    adapter = tiny.new_adapter(4, use_rslora=True, rank_pattern={"v_proj": 2})
    client.publish(adapter, policy=policy, metadata={"step": 10, "note": "é"})
    [version], stored = client.versions(policy=policy), folder(graph, policy) / "v000001"
    assert (version.metadata, version.pinned) == ({"step": 10, "note": "é"}, False)
    weights = (stored / "adapter_model.safetensors").read_bytes()
    assert version.digest == hashlib.sha256(weights).hexdigest()
    [group] = client.generate(["a b c"], max_tokens=4, policy=policy)
    assert_true_to(PeftModel.from_pretrained(tiny.load(), stored), group, unlike=tiny.base)
    client.publish(stored, policy=policy)
    assert client.versions(policy=policy)[1].digest == version.digest


def test_a_refused_publish_changes_nothing(client, tiny, policy):
    model = tiny.adapter(1)
    client.publish(model, policy=policy, expect_latest=0)
    renamed = {f"actor.{k}": v for k, v in get_peft_model_state_dict(model).items()}
    with pytest.raises(InvalidAdapter, match=r"actor\.base_model"):
        client.publish(renamed, config=model.peft_config["default"], policy=policy)
    with pytest.raises(VersionConflict, match="is 1, not 0"):
        client.publish(tiny.adapter(2), policy=policy, expect_latest=0)
    with pytest.raises(InvalidRequest, match="metadata"):
        client.publish(tiny.adapter(2), policy=policy, metadata={"loss": object()})
    for name in ("", "a@1", "a\nb", tiny.source):
        with pytest.raises(InvalidRequest, match="name"):
            client.publish(model, policy=name)
    assert_true_to(model, client.generate(["a"], max_tokens=4, policy=policy)[0])
    assert client.publish(tiny.adapter(2), policy=policy, expect_latest=1) == 2


def test_a_policy_name_is_never_a_path(graph, tiny, policy):
    for name in (f"../../{policy}", f"/{policy}", "..", policy.upper(), policy):
        assert graph.client.publish(tiny.adapter(1), policy=name) == 1
    assert len(list(graph.state_dir.iterdir())) == 1
    assert not list(graph.state_dir.parent.glob("policy-*"))


def test_concurrent_publishes_each_get_a_number(client, tiny, policy):
    model = tiny.adapter(1)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        given = threads.map(lambda _: client.publish(model, policy=policy), range(6))
        assert sorted(given) == [1, 2, 3, 4, 5, 6]


def test_retention_spares_what_is_pinned_or_running(client, graph, tiny, policy):
    client.publish(tiny.adapter(1), policy=policy)
    client.publish(tiny.adapter(2), policy=policy)
    client.pin(1, policy=policy)
    running = client.submit(ids(8), n=8, policy=policy, **ENDLESS)
    eventually(graph.running)
    for _ in range(5):
        client.publish(tiny.adapter(3), policy=policy)
    assert numbers(client, policy) == [1, 2, 5, 6, 7]
    assert [version.pinned for version in client.versions(policy=policy)][:2] == [True, False]
    group = running.abort()
    assert versions_in(group) == {2}  # not the version that is current at the reply
    assert_true_to(tiny.adapter(2), group, unlike=tiny.adapter(3))
    client.unpin(1, policy=policy)

    def traces():
        status = client.status()
        engines = [name for replica in status["replicas"] for name in replica["versions"]]
        names = [name for name in engines + status["weights"]["objects"] if policy in name]
        on_disk = {int(path.name[1:]) for path in folder(graph, policy).glob("v*")}
        return on_disk | {int(name.partition("@")[2]) for name in names}

    eventually(lambda: traces() == {5, 6, 7})
    with pytest.raises(UnknownVersion, match="no version 2"):
        client.generate(["a"], policy=policy, version=2)
    with pytest.raises(UnknownVersion):
        client.pin(2, policy=policy)
    [group] = client.generate(["a"], policy=policy, version=5, max_tokens=4)  # read from disk
    assert_true_to(tiny.adapter(3), group)


def test_rollback(client, tiny, policy):
    for seed in (1, 2):
        client.publish(tiny.adapter(seed), policy=policy)
    for target, number, model in [(1, 3, tiny.adapter(1)), (0, 4, tiny.base)]:
        assert client.rollback(target, policy=policy) == number
        [group] = client.generate(["a"], max_tokens=4, policy=policy)
        assert versions_in(group) == {number}
        assert_true_to(model, group, unlike=tiny.adapter(2))
    with pytest.raises(UnknownVersion):
        client.rollback(9, policy=policy)


def test_deleting_a_policy_returns_at_once_and_reuses_no_number(client, graph, tiny, policy):
    client.publish(tiny.adapter(1), policy=policy)
    futures = [client.submit(ids(8, i), n=16, policy=policy, **ENDLESS) for i in range(3)]
    eventually(lambda: graph.running() == 32)
    futures[0].abort()
    client.delete_policy(policy)
    assert policy not in client.status()["policies"]
    with pytest.raises(UnknownVersion, match=policy):
        client.generate(["a"], policy=policy)
    assert {r.finish_reason for future in futures[1:] for r in future.abort().rollouts} == {"abort"}
    eventually(lambda: not list(folder(graph, policy).glob("v*")))
    assert client.publish(tiny.adapter(2), policy=policy) == 2
    assert_true_to(tiny.adapter(2), client.generate(["a"], max_tokens=4, policy=policy)[0])
