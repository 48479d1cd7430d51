"""Nothing is lost, whichever part of the graph dies."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from rollgraph import Unavailable, UnknownVersion
from rollgraph.process.children import family
from tests.support.faults import HANGS, RAISES, FaultyReplica
from tests.support.graphs import ENDLESS, Stream, eventually, pool
from tests.support.models import assert_sampled_from, assert_true_to, ids, sampled

LONG = {"max_tokens": 200, "ignore_eos": True, "seed": 0}


def slow(case):
    return pytest.param(case, marks=pytest.mark.extended)


@pytest.fixture(scope="module")
def faulty(cluster, tiny):
    config = {"pools": [pool("cpu", replicas=2)], "hang_timeout_s": 8, "keep_versions": 1}
    config["move_stragglers"] = False  # here, a second span must mean a failover
    with cluster.deploy(FaultyReplica, model=tiny.source, **config) as graph:
        yield graph


@pytest.fixture
def graph(faulty):
    faulty.wait_for_replicas(2)
    faulty.client.resume()  # in case a test failed while it was paused
    return faulty


def tokens(group):
    return [rollout.token_ids for rollout in group.rollouts]


def halfway(graph):
    """A replica that has reported some of its running rollouts' tokens."""
    before = {r["id"]: r["stats"]["computed_tokens"] for r in graph.replicas()}

    def advanced():
        return [
            r
            for r in graph.replicas()
            if r["running"] and r["stats"]["computed_tokens"] > before[r["id"]] + 20
        ]

    return eventually(advanced)[0]


@pytest.mark.parametrize("how", [signal.SIGKILL, slow(signal.SIGSTOP)], ids=["killed", "frozen"])
def test_a_seeded_run_is_the_same_with_a_replica_lost_halfway(graph, tiny, policy, how):
    graph.client.publish(tiny.adapter(1), policy=policy)
    options = {**LONG, "n": 4, "policy": policy, "max_tokens": 300, "frequency_penalty": 0.5}
    calm = graph.client.submit(ids(9), **options).result()
    future = graph.client.submit(ids(9), **options)
    victim = halfway(graph)
    os.kill(victim["pid"], how)
    graph.client.publish(tiny.adapter(2), policy=policy)  # retention would drop version 1
    group = future.result(120)
    if how == signal.SIGSTOP:
        os.kill(victim["pid"], signal.SIGCONT)
    assert tokens(group) == tokens(calm)
    assert [r.text for r in group.rollouts] == [r.text for r in calm.rollouts]
    moved = [r.weight_versions for r in group.rollouts if len(r.weight_versions) == 2]
    assert moved
    assert all(
        (a.replica, a.version, b.version, a.end) == (victim["id"], 1, 1, b.start) for a, b in moved
    )


@pytest.mark.extended
def test_a_frozen_caller_holds_nobody_up(cluster, graph):
    code = (
        f"import rollgraph; client = rollgraph.connect({cluster.address!r}, app={graph.app!r})\n"
        f"print(len(client.generate(['a'], **{LONG})[0].rollouts[0].token_ids))"
    )
    router = graph.client.status()["router"]
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        try:
            eventually(graph.running)
            caller.send_signal(signal.SIGSTOP)
            eventually(lambda: not graph.running())
            sampled(graph.client.generate(["a"], max_tokens=50))
            assert graph.client.status()["router"] == router
        finally:
            caller.send_signal(signal.SIGCONT)
        assert caller.stdout.read().strip() == b"200"


@pytest.mark.parametrize("part", [slow("replica"), "router"])
def test_a_stream_has_no_gap_and_no_repeat(graph, tiny, part):
    options = {**LONG, "n": 2, "stop": ["never said here"]}
    [calm] = graph.client.generate([ids(9)], **options)
    victim = graph.replicas()[0] if part == "replica" else graph.client.status()["router"]
    with Stream(graph, prompt=ids(9), **options) as stream:
        stream.read(30)
        graph.kill(victim)
        group = stream.finish()
    assert tokens(group) == tokens(calm)
    assert [r.text for r in group.rollouts] == [r.text for r in calm.rollouts]
    assert_true_to(tiny.base, group)


@pytest.mark.parametrize("fault", [RAISES, slow(HANGS)], ids=["raises", "hangs"])
def test_a_broken_engine_is_replaced_and_its_neighbours_finish(graph, tiny, fault):
    before = {replica["id"] for replica in graph.replicas()}
    neighbours = graph.client.submit(ids(9), n=4, **LONG)
    halfway(graph)
    broken = graph.client.submit([fault])
    eventually(lambda: len(graph.replicas()) < 2)
    broken.cancel()
    assert_true_to(tiny.base, neighbours.result(300))
    assert {len(rollout) for rollout in tokens(neighbours.result())} == {200}
    eventually(lambda: len(now := {r["id"] for r in graph.replicas()}) == 2 and now != before, 300)


def test_an_episode_goes_on_when_the_router_is_killed(graph, tiny, policy):
    chat, tokens = [{"role": "user", "content": "Hello"}], []
    for turn in range(4):
        if turn == 2:
            graph.kill(graph.client.status()["router"])
        body = {"messages": chat, "max_tokens": 8, "return_token_ids": True}
        url = f"{graph.url}/sessions/{policy}/v1/chat/completions"
        reply = httpx.post(url, json=body, timeout=200).raise_for_status().json()
        [choice] = reply["choices"]
        assert reply["prompt_token_ids"][: len(tokens)] == tokens
        tokens = reply["prompt_token_ids"] + choice["token_ids"]
        chat += [choice["message"], {"role": "user", "content": "Go on"}]
    [trajectory] = graph.client.trajectory(policy)
    assert (trajectory.token_ids, len(trajectory.turns)) == (tokens, 4)
    for turn in trajectory.turns:
        prompt, output = tokens[: turn.start], tokens[turn.start : turn.end]
        assert_sampled_from(tiny.base, prompt, output, trajectory.logprobs[turn.start : turn.end])


@pytest.mark.parametrize("part", ["router", "weights", "ingress"])
def test_calls_complete_by_themselves(graph, tiny, policy, part, accepted):
    client, adapters = graph.client, [tiny.adapter(1), tiny.adapter(2)]
    client.publish(adapters[0], policy=policy)
    prompts, options = [ids(5), ids(6), ids(5)], {**LONG, "n": 2, "policy": policy}
    calm = client.generate(prompts, **options)
    victim = httpx.get(f"{graph.url}/v1/status").json()[part]
    accepted.clear()
    client.pause("keep")  # so that both calls start together
    with graph.connect("http") as over_http, concurrent.futures.ThreadPoolExecutor() as threads:
        calls = [threads.submit(c.generate, prompts, **options) for c in (client, over_http)]
        eventually(lambda: len(accepted) == 6)
        client.resume()
        client.publish(adapters[1], policy=policy)  # only the calls' leases keep version 1 now
        graph.kill(victim)
        assert over_http.publish(adapters[1], policy=policy) == 3
        for call in calls:
            assert list(map(tokens, call.result(200))) == list(map(tokens, calm))
            assert_true_to(adapters[0], call.result()[2])
    assert_true_to(adapters[1], client.generate([ids(5)], max_tokens=3, policy=policy)[0])


@pytest.mark.extended
def test_a_version_waits_for_a_caller_whose_finished_group_died_with_the_ingress(
    graph, tiny, policy, accepted
):
    graph.client.publish(adapter := tiny.adapter(1), policy=policy)
    ingress = httpx.get(f"{graph.url}/v1/status").json()["ingress"]
    with graph.connect("http") as over_http:
        future = over_http.submit(ids(5), **LONG, policy=policy)
        eventually(lambda: accepted)
        os.kill(ingress["pid"], signal.SIGSTOP)
        eventually(lambda: not graph.running())
        graph.kill(ingress)
        graph.client.publish(tiny.adapter(2), policy=policy)
        group = future.result(200)
    assert [span.version for span in group.rollouts[0].weight_versions] == [1]
    assert_true_to(adapter, group)


PUBLISHER = """
import sys, rollgraph
with rollgraph.start(sys.argv[1], state_dir=sys.argv[2], keep_versions=1000) as client:
    while True:
        print(client.publish(sys.argv[3]), flush=True)
"""


@pytest.mark.extended
def test_every_acknowledged_version_survives_the_whole_cluster(cluster, tiny, tmp_path):
    tiny.adapter(1).save_pretrained(tmp_path / "adapter")
    command = [
        sys.executable,
        "-c",
        PUBLISHER,
        tiny.source,
        tmp_path / "state",
        tmp_path / "adapter",
    ]
    env = {**os.environ, "TMPDIR": str(cluster.home)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as trainer:
        try:
            acknowledged = [int(trainer.stdout.readline()) for _ in range(20)]
        finally:
            members = family(trainer.pid)
            for member in reversed(members):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        acknowledged += map(int, trainer.stdout.read().split())
    [damaged] = (tmp_path / "state").glob("*/default/v000003/adapter_model.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes(4))

    with cluster.deploy(
        model=tiny.source, state_dir=str(tmp_path / "state"), keep_versions=1000
    ) as graph:
        versions = graph.client.versions()
        assert [version.number for version in versions][: len(acknowledged)] == acknowledged
        assert [version.number for version in versions if version.error] == [3]
        with pytest.raises(UnknownVersion, match=r"default@3.*v000003.*damaged"):
            graph.client.generate(["a"], version=3)
        [group] = graph.client.generate(["a"], max_tokens=3, version=versions[-1].number)
        assert_true_to(tiny.adapter(1), group)
        assert graph.client.publish(tiny.adapter(2)) == len(versions) + 1


def test_a_full_disk_refuses_the_publish_and_keeps_serving(graph, tiny, policy):
    client = graph.client
    client.publish(tiny.adapter(1), policy=policy)
    actor = psutil.Process(client.status()["weights"]["pid"])
    limits = actor.rlimit(psutil.RLIMIT_FSIZE)
    actor.rlimit(psutil.RLIMIT_FSIZE, (1 << 20, limits[1]))  # its writes now fail part of the way
    try:
        with pytest.raises(Unavailable, match="nothing was stored"):
            client.publish(tiny.new_adapter(2, r=256), policy=policy)
        assert_true_to(tiny.adapter(1), client.generate(["a"], max_tokens=3, policy=policy)[0])
    finally:
        actor.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert not list(graph.state_dir.glob("*/.scratch/*"))
    assert client.publish(tiny.adapter(2), policy=policy) == 2


@pytest.mark.extended
def test_nodes_join_and_die_and_the_trainers_files_are_gone(cluster, tiny, tmp_path):
    scaling = {"min_replicas": 0, "max_replicas": 2, "upscale_delay_s": 0, "max_sequences": 2}
    pools = [pool("workers", label_selector={"role": "rollouts"}, **scaling)]

    def join():
        return cluster.ray.add_node(
            num_cpus=1, labels={"role": "rollouts"}, object_store_memory=1 << 27
        )

    with cluster.deploy(FaultyReplica, model=tiny.source, pools=pools) as graph:
        tiny.adapter(1).save_pretrained(tmp_path / "adapter")
        graph.client.publish(tmp_path / "adapter")
        shutil.rmtree(tmp_path / "adapter")
        future = graph.client.submit(ids(5), n=4, max_tokens=600, ignore_eos=True)
        eventually(lambda: graph.client.status()["pools"][0]["state"] == "waiting")
        doomed = join()
        eventually(graph.replicas, 200)
        victim = halfway(graph)
        assert victim["node"] == doomed.node_id
        cluster.ray.remove_node(doomed, allow_graceful=False)
        survivor = join()
        group = future.result(300)
        assert [replica["node"] for replica in graph.replicas()] == [survivor.node_id]
    cluster.ray.remove_node(survivor)
    assert {len(rollout) for rollout in tokens(group)} == {600}
    assert any(
        len(r.weight_versions) == 2 and r.weight_versions[0].replica == victim["id"]
        for r in group.rollouts
    )
    assert_true_to(tiny.adapter(1), group, unlike=tiny.base)


@pytest.mark.extended
def test_a_replica_that_is_scaled_away_hands_its_work_back(cluster, tiny):
    scaling = {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 0, "downscale_delay_s": 1}
    with cluster.deploy(
        FaultyReplica,
        model=tiny.source,
        pools=[pool("cpu", max_sequences=4, **scaling)],
        move_stragglers=False,
    ) as graph:
        client = graph.client
        backlog = [client.submit(ids(5, i), n=4, **ENDLESS) for i in range(20)]
        graph.wait_for_replicas(2)
        client.pause("abort")
        future = client.submit(ids(9), n=2, **{**ENDLESS, "max_tokens": 1500})  # fits one replica
        concurrent.futures.wait(backlog)
        client.resume()
        group = future.result(300)
        assert len(graph.replicas()) == 1
    assert sorted(len(rollout.weight_versions) for rollout in group.rollouts) == [1, 2]
    assert {len(rollout) for rollout in tokens(group)} == {1500}
    assert_true_to(tiny.base, group)
