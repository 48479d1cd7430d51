"""`rollgraph check` passes a sound engine, and fails each kind of unsound one."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from deployments.backends.base import Generation, SamplingParams
from deployments.backends.pytorch import start
from deployments.backends.pytorch.engine import TorchBackend
from graphs.check import __main__ as command
from graphs.check import large_model, machine, plan, shapes, speed, truth
from graphs.check.processes import Died, Processes
from graphs.check.report import Case, Finding, Machine
from tests.support.graphs import eventually
from weights.model.info import SetupError

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parents[2]
CPU = Machine("cpu", "", 8 << 30, 8 << 30, 1, "bfloat16", {})
# A GPU image has none of these.
ABSENT = [
    *("ray", "httpx", "fastapi", "starlette", "cachetools", "PIL", "torchvision", "pyarrow"),
    *("prometheus_client", "webencodings", "xxhash", "vllm", "mlx_lm", "tinygrad", "bitsandbytes"),
]
BARE = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))

def offline(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != 1):
        raise SystemExit("it used the network")

sys.addaudithook(offline)
"""


def test_the_small_form_passes_with_no_ray_and_no_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    done = subprocess.run(
        [sys.executable, "-m", "graphs.check", "--small", "--json"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"]
    assert {row["outcome"] for row in report["rows"]} == {"ok"}
    page = (ROOT / "docs/reference/cli.md").read_text()
    assert all(f"\n| {row['check']} |" in page for row in report["rows"])
    rows = {(row["backend"], row["model"], row["check"]): row for row in report["rows"]}
    assert {("torch", model, "mixed adapters") for model in plan.MODELS} < rows.keys()
    assert {("torch", "dense", "shared weights"), ("torch", "small", "memory")} < rows.keys()
    for backend in ("torch", "transformers"):
        assert rows[backend, "small", "speed"]["figures"]["tokens_per_s"] > 0


def test_the_command_passes_its_flags_on():
    arguments = ["check", "--small", "--json", "--timeout", "9", "--backend", "jax"]
    program = "from rollgraph.cli import app; app()"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert (done.returncode, b"invalid choice: 'jax'" in done.stderr) == (2, True)


def failures(folder):
    """In 16 bits, where the limits are widest."""
    findings = truth.check(Case("torch", "dense", "bfloat16"), CPU, folder)
    return {found.check: found.detail for found in findings if found.outcome != "ok"}


def change_tasks(monkeypatch, change):
    add = TorchBackend.add

    def changed(self, task):
        is_probe = not isinstance(task, Generation) or task.salt
        add(self, task if is_probe else change(task))

    monkeypatch.setattr(TorchBackend, "add", changed)


def test_a_fallback_mixed_up_adapters_and_stale_weights_fail(monkeypatch, tmp_path):
    def broken(spec, options):
        raise RuntimeError("no such kernel")

    paths = [(broken, "on our attention kernel"), (start.BatchedModel, "without it")]
    monkeypatch.setattr(start, "_paths", lambda *_: paths)
    load = TorchBackend.load_weights
    monkeypatch.setattr(TorchBackend, "load_weights", lambda self, folder: load(self, None))
    versions = []

    def first_adapter(task):
        versions.extend([task.version] if task.version.number else [])
        return replace(task, version=versions[0]) if task.version.number else task

    change_tasks(monkeypatch, first_adapter)
    found = failures(tmp_path)
    assert found.keys() == {"path", "mixed adapters", "sleep and wake"}
    assert "without it, because: no such kernel" in found["path"]


def test_each_option_that_is_dropped_fails(monkeypatch, tmp_path):
    def neutral(task):
        sampling = SamplingParams(max_tokens=task.sampling.max_tokens)
        if task.sampling.counts_output:  # The bias only makes a token repeat.
            sampling = replace(sampling, logit_bias=task.sampling.logit_bias)
        return replace(task, sampling=sampling, samples=[replace(s, seed=0) for s in task.samples])

    change_tasks(monkeypatch, neutral)
    found = failures(tmp_path)
    assert found.keys() == {"sampler's options", "draws", "constraint", "seeds"}
    named = {part.partition(":")[0] for part in found["sampler's options"].split("; ")}
    assert named == truth.SAMPLING.keys()


def test_a_sleep_that_frees_nothing_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(TorchBackend, "sleep", lambda self: None)
    monkeypatch.setattr(speed, "MOST_S", 0)
    track = shapes.Track(shapes.SMALL, large_model.write(shapes.SMALL, tmp_path), CPU, 1e9)
    findings = speed.of_backend(Case("torch", "small", "float32"), track)
    assert [found.check for found in findings if found.outcome != "ok"] == ["memory"]


def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert next(machine.survey()).device == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(SetupError, match=r"a GPU that torch .* cannot use"):
        next(machine.survey())


def test_the_shape_fits_the_device():
    def name(device, gb, host_gb=128):
        sizes = {"memory_bytes": gb * 1e9, "host_memory_bytes": host_gb * 1e9}
        return shapes.largest_that_fits(replace(CPU, device=device, **sizes)).name

    assert name("cuda", 79) == name("cuda", 52, 40) == "Qwen3-8B"
    assert name("cuda", 24) == name("cuda", 79, 30) == name("mps", 100) == "Qwen3-1.7B"
    assert (name("cuda", 12), name("cuda", 6)) == ("Qwen3-0.6B", "small")
    assert shapes.ON_ACCELERATORS[0].weight_bytes == 2 * 8_190_735_360


DOOMED = """
import os, subprocess, sys, time

def work(ending):
    yield subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
    print("last words", flush=True)
    exec(ending)
"""


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("1 / 0", "ZeroDivisionError"),
        ("time.sleep(600)", "did not end within --timeout"),
    ],
)
def test_a_process_that_dies_is_named_and_leaves_no_workers(tmp_path, monkeypatch, ending, named):
    (tmp_path / "doomed.py").write_text(DOOMED)
    monkeypatch.syspath_prepend(tmp_path)
    items = Processes(tmp_path, 600).run("doomed", "doomed:work", ending)
    worker = psutil.Process(next(items))
    if "timeout" in named:
        eventually(lambda: (tmp_path / "doomed.log").read_text())
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 600, sleep=time.sleep)
        monkeypatch.setattr("graphs.check.processes.time", clock)
    with pytest.raises(Died, match=named):
        next(items)
    assert "last words" in (tmp_path / "doomed.log").read_text()
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_one_crash_fails_the_run_and_ends_no_other_engine(monkeypatch, capsys, tmp_path):
    def run(self, name, work, *args):
        if name == "machine":
            yield CPU
        elif name == "bandwidth":
            yield shapes.Track(shapes.SMALL, None, CPU, 1e9)
        elif "hybrid" in name:
            raise Died("its process was ended by SIGSEGV")
        else:
            yield Finding(name, "ok", "fine")

    monkeypatch.setattr(Processes, "run", run)
    monkeypatch.setattr(Processes, "share_imports", lambda self: None)
    flags = SimpleNamespace(json=True, small=True, backend=["torch"])
    assert not command._run(flags, Processes(tmp_path, 1), tmp_path)
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"]
    assert [row["model"] for row in report["rows"] if row["outcome"] != "ok"] == ["hybrid"]
    assert report["rows"][-1]["check"] == "torch-small-float32-of_backend"
