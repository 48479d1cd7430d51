"""Starting a graph as users do, and the one message that each mistake gives."""

import re
import subprocess
import sys
import textwrap

import httpx
import psutil
import pytest

import rollgraph
from benchmarks.server import ROOT, serve_run
from rollgraph import Unavailable
from tests.support import memory, models
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to


def assert_told(url, message):
    with pytest.raises(Unavailable, match=message):
        rollgraph.connect(url)
    health = httpx.get(f"{url}/health")
    assert health.status_code == 503
    assert re.search(message, health.json()["error"]["message"])


def run_trainer(folder, code, env=None):
    """Run `code` beside modules that have the names of the graph's own packages."""
    for name in ("weights", "graphs", "deployments"):
        (folder / f"{name}.py").write_text("OWNER = 'trainer'\n")
    (folder / "train.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "train.py"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_serve_run_says_where_it_is_ready_and_serves_the_readme(smol, tmp_path):
    with serve_run() as server:
        eventually(lambda: f"{models.SMOL} is ready at {server.url} (" in server.log(), 400)
        code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
        printed = run_trainer(tmp_path, code.replace("http://127.0.0.1:8000", server.url))
        assert "Paris" in printed
        with rollgraph.connect(server.url) as client:  # the config as it ships, with an adapter
            client.publish(adapter := smol.new_adapter(1, std=0.01, r=16, lora_alpha=32))
            [group] = client.generate(["The sea is"], n=4, max_tokens=16, seed=0)
        assert_true_to(adapter, group, unlike=smol.base)
        assert list((server.home / ".rollgraph").glob("*/format.json"))
        assert "Traceback" not in server.log()
        processes = psutil.Process(server.process.pid).children(recursive=True)
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.extended
def test_a_mistyped_key_is_named_everywhere():
    message = "keep_version: unknown key; did you mean 'keep_versions'"
    with serve_run(keep_version=3) as server:
        assert_told(server.url, message)
        eventually(lambda: message in server.log())
        assert server.log().count(message) == 1
        assert "Traceback" not in server.log()
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"})
        assert (reply.status_code, message in reply.text) == (503, True)
    with pytest.raises(Unavailable, match=message):
        rollgraph.start(models.SMOL, keep_version=3)


@pytest.mark.extended
def test_a_missing_model_is_named_everywhere(cluster, capfd):
    message = "model './no-such-model' was not found"
    with cluster.deploy(model="./no-such-model") as graph:
        assert_told(graph.url, message)
        with pytest.raises(Unavailable, match=message):
            graph.connect()
        eventually(lambda: f"cannot start: {message}" in capfd.readouterr().err)
    with pytest.raises(Unavailable, match="'HuggingFaceTB/no-such-model' was not found"):
        rollgraph.start("HuggingFaceTB/no-such-model")


@pytest.mark.extended
def test_a_pool_with_no_node_is_named_everywhere(cluster, tiny, capfd):
    pools = [pool("gpu", num_gpus=1, label_selector={"rack": "in(a, b)"})]
    message = r"pool 'gpu' has no node to run on: none has 1 CPU and 1 GPU and the label rack="
    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        assert_told(graph.url, message)
        with pytest.raises(Unavailable, match=message):
            graph.connect(timeout_s=1)
    assert len(re.findall(f"rollgraph: {message}", capfd.readouterr().err)) == 1
    with pytest.raises(Unavailable, match=message):
        rollgraph.start(tiny.source, pools=pools)


def test_a_model_that_the_backend_cannot_run_is_named(tmp_path):
    looks_ahead = models.build(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    with memory.deploy(model=looks_ahead) as graph:
        assert_told(graph.url, "pool 'cpu' cannot start: the torch backend cannot serve this")


def test_connect_says_what_is_not_there(cluster):
    with pytest.raises(Unavailable, match="no application 'nothing'"):
        rollgraph.connect(app="nothing", timeout_s=1)
    with pytest.raises(Unavailable, match="404"):
        rollgraph.connect(f"http://127.0.0.1:{cluster.port}/nothing", timeout_s=1)


def test_a_trainer_with_its_own_weights_module_uses_handles(cluster, graph, tiny, policy, tmp_path):
    tiny.adapter(1).save_pretrained(tmp_path / "adapter")
    code = f"""
        import os, sys, weights, rollgraph
        os.environ["RAY_ADDRESS"] = {cluster.address!r}
        client = rollgraph.connect(app={graph.app!r}, policy={policy!r})
        assert client.publish("adapter") == client.versions()[0].number == 1
        assert client.generate(["a"], max_tokens=2)[0].rollouts[0].token_ids
        assert client.score([[5, 6]])[0].logprobs and client.status()["state"] == "ready"
        try:
            client.generate(["a"], version=5)
        except rollgraph.UnknownVersion:
            print(weights.OWNER, sorted({{"torch", "graphs", "deployments"}} & set(sys.modules)))
    """
    assert run_trainer(tmp_path, code).strip() == "trainer []"
    # The trainer has exited, and its version lives on.
    assert_true_to(tiny.adapter(1), graph.client.generate(["a"], policy=policy, max_tokens=4)[0])


@pytest.mark.extended
def test_start_from_such_a_trainer_restores_its_state_and_leaves_nothing(tiny, tmp_path):
    tiny.adapter(1).save_pretrained(tmp_path / "first")
    tiny.adapter(2).save_pretrained(tmp_path / "second")
    code = f"""
        import sys, psutil, weights, rollgraph
        with rollgraph.start({tiny.source!r}, state_dir="state", adapter="first") as client:
            assert client.publish("second") == 2
            client.pin(1)
            processes = psutil.Process().children(recursive=True)
        alive = [p for p in processes if p.is_running() and p.status() != "zombie"]
        print(len(processes) > 5, alive, {{"torch", "ray", "graphs"}} & set(sys.modules))
    """
    assert run_trainer(tmp_path, code).strip() == "True [] set()"
    config = {"state_dir": tmp_path / "state", "adapter": tmp_path / "first", "resume": True}
    config |= {"chat_template": "{{ messages[0].content }}{{ tail }}", "max_model_len": 20}
    with rollgraph.start(
        tiny.source, backend="torch", chat_template_kwargs={"tail": "!"}, **config
    ) as client:
        assert [(v.number, v.pinned) for v in client.versions()] == [(1, True), (2, False)]
        [group] = client.generate([[{"role": "user", "content": "Hi"}]], ignore_eos=True)
        assert client.detokenize(group.prompt_token_ids) == "Hi!"
        assert len(group.rollouts[0].token_ids) == 18  # the rest of the context
        assert_true_to(tiny.adapter(2), group, unlike=tiny.base)


@pytest.mark.extended
def test_the_demo_trains_through_a_ray_job():
    command = [sys.executable, ROOT / "examples" / "demo.py", "--steps", "6"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    gaps = [float(gap) for gap in re.findall(r"logprob gap (\S+)", done.stdout)]
    assert len(gaps) == 6
    assert max(gaps) < models.TOLERANCE
    before, after = re.search(r"(\S+) before training, (\S+) after", done.stdout).groups()
    assert float(after) > float(before) + 0.1


def test_the_agent_example(graph):
    command = [sys.executable, ROOT / "examples" / "agent.py", "--url", graph.url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("trajectory of"), "of 2 turns" in done.stdout) == (1, True)
