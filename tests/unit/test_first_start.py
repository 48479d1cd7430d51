"""What `rollgraph serve` makes of its flags and of the machine, and what it says and leaves."""

import contextvars
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.server import ROOT
from deployments import backends
from deployments.backends.pytorch.device import pick_device
from deployments.config import load
from deployments.settings import has_gpus, resolve
from graphs.engine_flags import with_engine_flags
from rollgraph import Unavailable
from rollgraph.cli import app
from rollgraph.process import progress, temporary
from tests.support import hub
from weights.model import hub_files
from weights.model.info import SetupError


def node(gpus=0, chip=None, alive=True):
    resources = {"CPU": 8, "GPU": gpus, f"accelerator_type:{chip}": 1}
    return {"Alive": alive, "Resources": resources if gpus else {"CPU": 8}}


@pytest.mark.parametrize(
    ("nodes", "gpus", "sequences"),
    [
        ([node()], 0, 64),
        ([node(1, "M3-Max")], 0, 64),
        ([node(1, "M4"), node(1, "H100", alive=False)], 0, 64),
        ([node(1, "M60")], 1, 256),
        ([node(1, "M1"), node(8, "H100")], 1, 256),
    ],
)
def test_a_mac_is_no_gpu_to_reserve(nodes, gpus, sequences):
    [pool] = resolve(load({"model": "m"}), ROOT, has_gpus(nodes))[0].pools
    assert (pool.bundle.get("GPU", 0), pool.max_sequences) == (gpus, sequences)


def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert pick_device(None, 0).type == pick_device("cpu", 1).type == "cpu"
    with pytest.raises(SetupError, match=r"a GPU that torch \S+ cannot use: \w.*num_gpus: 0"):
        pick_device(None, 1)


@pytest.fixture
def linux(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")


def test_a_gpu_without_vllm_gets_a_hint(linux, monkeypatch, caplog):
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    monkeypatch.setattr(backends.get_logger(), "propagate", True)
    assert backends.best_for_this_node(1, "auto") == "torch"
    assert "pip install '.[vllm]'" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "extras"), [("GPU 0: NVIDIA H100", "'.[vllm]'"), ("No devices were found", "'.'")]
)
def test_make_serve_installs_vllm_where_there_is_a_gpu(tmp_path, gpus, extras):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    tool.chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "--always-make", "serve"]
    steps = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert f"--editable {extras}" in steps
    assert ("torch==" in steps) == (extras == "'.'")


@pytest.fixture
def serve(linux, monkeypatch):
    """Runs the command up to the config that its graph would bind."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(backends, "find_spec", lambda name: True)

    def run(*arguments, gpus=False):
        started = []

        def start_nothing(args, host, port, flags):
            if flags:
                args = with_engine_flags(args, load(args), flags, gpus)
            started.append((load(args), host, port))
            raise Unavailable("not started")

        monkeypatch.setattr("rollgraph.cli.serve.LocalGraph", start_nothing)
        result = CliRunner().invoke(app, ["serve", *map(str, arguments)])
        return started[0] if started else f"{result.output} {result.exception}"

    return run


def test_flags_replace_the_keys_of_a_config(serve, tmp_path):
    config, host, port = serve("--config", ROOT / "graphs/several_gpus.yaml")
    assert (config.model, config.max_model_len) == ("Qwen/Qwen3-8B", 16384)
    assert (config.pools[0].bounds, host, port) == ((1, 4), "127.0.0.1", 8000)
    flags = "--replicas", 2, "--port", 81, "--max-lora-rank", 128, "--chat-template", "t.jinja"
    config, _, port = serve("m", "--config", ROOT / "graphs/several_gpus.yaml", *flags, gpus=True)
    [pool] = config.pools
    assert (config.model, config.chat_template, port, pool.bounds) == ("m", "t.jinja", 81, (2, 2))
    assert pool.engine == {"tensor_parallel_size": 2, "max_lora_rank": 128}
    (plain := tmp_path / "args.yaml").write_text("model: own\nkeep_versions: 3\n")
    config, *_ = serve("--config", plain)
    assert (config.keep_versions, str(config.state_dir)) == (3, ".rollgraph")


@pytest.mark.parametrize(
    ("flags", "gpus", "backend", "engine"),
    [
        ("--tensor-parallel-size 2", True, "vllm", {"tensor_parallel_size": 2}),
        ("--gpu-memory-utilization 0.4", True, "vllm", {"gpu_memory_utilization": 0.4}),
        ("--gpu-memory-utilization 0.4 --dtype float32", True, "torch", {"cache_share": 0.4}),
        ("--max-lora-rank 128", False, "torch", {}),
    ],
)
def test_engine_flags_suit_the_backend(serve, flags, gpus, backend, engine):
    [pool] = serve("m", *flags.split(), gpus=gpus)[0].pools
    assert (pool.backend, pool.engine) == (backend, engine)


def test_mistakes_in_flags_and_files_are_named(serve, tmp_path):
    assert "MODEL" in serve()
    assert "needs vLLM on GPUs" in serve("m", "--tensor-parallel-size", 2)
    assert "the replicas have none" in serve("m", "--gpu-memory-utilization", 0.5)
    assert "No such file" in serve("--config", tmp_path / "none.yaml")
    graph = "import_path: 'graphs.rollout:build', args: {model: m}"
    for text, message in [
        ("a: [", "is not YAML"),
        ("- a", "must be a mapping"),
        ("applications: []", "one application"),
        (f"applications: [{{{graph}, route_prefix: /a}}]", "route_prefix, which only `serve run`"),
        (f"applications: [{{{graph}}}]\nhttp_options: {{port: http}}", "a port of 1 to"),
    ]:
        (file := tmp_path / "config.yaml").write_text(text)
        assert message in serve("--config", file)


def test_a_download_reports_its_progress_and_a_cached_one_does_not(monkeypatch, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    for name, size in ("a.safetensors", 1000), ("b.safetensors", 3000):
        (repo / name).write_bytes(bytes(size))

    def steps():
        progress.listen((heard := []).append)
        hub_files.fetch_weights("someone/tiny", hub.COMMIT, os.listdir(repo))
        return heard

    with hub.serving(monkeypatch, tmp_path / "cache", repo):
        first, second = (contextvars.copy_context().run(steps) for _ in range(2))
    assert [step.removeprefix("downloading the weights, ") for step in first] in [
        ["0% of 4.00kB", f"{part}% of 4.00kB", "100% of 4.00kB"] for part in (25, 75)
    ]
    assert second == []


OWNER = """
import sys
from rollgraph.process import temporary
print(temporary.folder("rg", sys.argv[1]), flush=True)
input()
"""


def test_only_the_folders_of_dead_processes_are_swept(tmp_path):
    def owner():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([sys.executable, "-c", OWNER, root], **pipes)
        return process, root / process.stdout.readline().strip()

    (root := tmp_path / "root").mkdir()
    (root / "rg-of-another-program").mkdir()
    (first, dead), (second, live) = owner(), owner()
    with first, second:
        (dead / "weights").write_text("a copy")
        shutil.copytree(dead, linked := tmp_path / "elsewhere")
        (root / "link").symlink_to(linked)
        first.kill()
        first.wait()
        own = temporary.folder("rg", str(root))
        assert set(os.listdir(root)) == {"rg-of-another-program", "link", live.name, own.name}
        assert (linked / "weights").exists()
        temporary.hold(live)
        second.kill()
    temporary.sweep(root)
    assert live.exists() and own.exists()
