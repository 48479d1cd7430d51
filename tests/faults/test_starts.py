"""A start that goes wrong says why, and harms nothing that runs."""

import contextlib
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

import rollgraph
from benchmarks.server import serve_run
from graphs.local import free_port
from rollgraph.client.start import _is_alive
from rollgraph.process.children import family, stop_family
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to, ids
from tests.support.starts import UnluckyReplica

pytestmark = pytest.mark.extended


def pool_messages(graph):
    reply = httpx.get(f"{graph.url}/health")
    return reply.json()["message"] if reply.status_code == 503 and "{" in reply.text else ""


def test_a_pool_is_tried_again_after_three_failed_starts(cluster, tiny, tmp_path):
    (tmp_path / "fail").touch()
    env = {"env_vars": {"STARTS": str(tmp_path)}}
    pools = [pool(name, runtime_env=env) for name in ("raises", "killed")]
    with cluster.deploy(UnluckyReplica, model=tiny.source, pools=pools) as graph:
        for name in ("raises", "killed"):
            eventually(lambda name=name: len(list(tmp_path.glob(f"{name}-*"))) > 3, 400)
        message = pool_messages(graph)
        assert "pool 'raises' cannot start: MemoryError('the device is full')" in message
        assert "pool 'killed' cannot start: its replicas die while they load" in message
        (tmp_path / "fail").unlink()
        eventually(lambda: httpx.get(f"{graph.url}/health").is_success, 200)
        eventually(lambda: len(graph.replicas()) == 2, 200)
        assert_true_to(tiny.base, graph.client.generate([ids(5)], n=2, max_tokens=3)[0])


def test_a_pool_whose_processes_never_begin_has_serves_cause(cluster, tiny):
    pools = [pool("cpu", runtime_env={"working_dir": "file:///no/such/folder.zip"})]
    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        eventually(lambda: "cannot start" in pool_messages(graph), 200)
        assert "folder.zip" in pool_messages(graph)


def test_a_wrong_config_does_not_replace_a_live_graph(tiny):
    def serve(*arguments):
        command = [Path(sys.executable).with_name("serve"), *arguments, "--address", dashboard]
        done = subprocess.run(command, cwd=server.home, env=server.env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def deploy(**changes):
        config = yaml.safe_load((server.home / "serve_config.yaml").read_text())
        config["applications"][0]["args"] |= changes
        (server.home / "changed.yaml").write_text(yaml.safe_dump(config))
        serve("deploy", "changed.yaml")

    def outcome():
        application = yaml.safe_load(serve("status"))["applications"]["rollgraph"]
        return application if application["status"] != "DEPLOYING" else None

    def processes():
        status = client.status()
        return [part["pid"] for part in (status["router"], status["weights"], *status["replicas"])]

    mistakes = [
        ({"keep_version": 3}, "did you mean 'keep_versions'"),
        ({"pools": [pool("cpu", resources={"CPU": 1})]}, "pool 'cpu'"),
        ({"model": "./no-such-model"}, "was not found"),
        ({"chat_template": "no-such-file"}, "neither Jinja nor a file"),
    ]
    if find_spec("vllm"):
        engine = {"max_lora": 2}
        mistakes.append(({"pools": [pool("cpu", backend="vllm", engine=engine)]}, "'max_loras'"))
    with (
        serve_run(model=tiny.source, dtype="float32") as server,
        rollgraph.connect(server.url, timeout_s=300) as client,
    ):
        dashboard = re.search(r"dashboard at \S*?(http://127\.0\.0\.1:\d+)", server.log())[1]
        client.publish(tiny.adapter(1))
        before = processes()
        for changes, message in mistakes:
            deploy(**changes)
            application = eventually(outcome, 200)
            assert application["status"] == "DEPLOY_FAILED"
            assert message in application["message"]
            assert processes() == before
        assert_true_to(tiny.adapter(1), client.generate([ids(5)], n=2, max_tokens=3)[0])
        deploy(max_model_len=64)
        assert eventually(outcome, 300)["status"] == "RUNNING"
        assert client.status()["max_model_len"] == 64


@pytest.mark.parametrize("when", ["at once", "when it is ready"])
def test_rollgraph_serve_ends_if_the_raylet_dies_and_keeps_the_logs(tiny, tmp_path, when):
    def raylet():
        with contextlib.suppress(psutil.NoSuchProcess):
            return next((one for one in family(server.pid) if one.name() == "raylet"), None)

    command = [Path(sys.executable).with_name("rollgraph"), "serve", tiny.source]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    server = subprocess.Popen([*command, f"--port={free_port()}"], cwd=tmp_path, **pipes)
    try:
        if when == "when it is ready":
            assert "is ready at" in server.stdout.readline()
        victim, members = eventually(raylet), family(server.pid)
        victim.kill()
        _, said = server.communicate(timeout=120)
    finally:
        stop_family(server, server.terminate)
    assert server.returncode == 1
    kept = Path(re.search(r"error: .* The logs are kept in (\S+),", said)[1])
    assert (kept / "graph.log").exists()
    assert (kept / "ray" / "gcs_server.out").read_text()
    shutil.rmtree(kept)
    eventually(lambda: not any(map(_is_alive, members)))


FORKING_TRAINER = """
import os, sys, rollgraph
with rollgraph.start(sys.argv[1]) as client:
    def sample():
        [group] = client.generate(["a"], max_tokens=2, ignore_eos=True)
        print(group.rollouts[0].finish_reason, flush=True)

    if not os.fork():
        sample()
        sys.exit()  # which closes the client, and runs the exit handlers
    assert os.wait()[1] == 0
    sample()
"""


def test_a_forked_child_that_exits_leaves_its_parents_graph_running(tiny, tmp_path):
    command = [sys.executable, "-c", FORKING_TRAINER, tiny.source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["length", "length"]), done.stderr
