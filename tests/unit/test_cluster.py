"""The private cluster's workers, and what it uses of Ray's private API."""

import inspect
import json
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
from ray._private import node, services
from ray._private.parameter import RayParams
from ray.serve.schema import DeploymentDetails

from graphs.cluster import private_api, stand_in
from graphs.cluster.forks import ForkServer
from rollgraph.client.start import _is_alive
from rollgraph.process.children import temp_root
from tests.support.graphs import eventually

RAY = Path(ray.__file__).parent
WORKER = """
import json, os, sys
facts = {"forked": "torch" in sys.modules, "argv": sys.argv[1:], "own": os.environ["OWN"]}
print(json.dumps([os.getpid(), facts | {"folder": os.getcwd()}]), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def start_worker():
    """Gives the stand-in's process, the worker's, and what the worker says of itself."""
    with tempfile.TemporaryDirectory(dir=temp_root()) as name:
        folder = Path(name).resolve()
        (folder / "worker.py").write_text(WORKER)
        server = ForkServer(folder / "forks")
        server.wait()

        def start(argument, socket="forks"):
            own = {stand_in.SOCKET: str(folder / socket), stand_in.WORKER: f"{folder}/worker.py"}
            process = subprocess.Popen(
                [sys.executable, stand_in.__file__, argument],
                cwd=folder,
                env=os.environ | own | {"OWN": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            pid, facts = json.loads(process.stdout.readline())
            forked = facts.pop("forked")
            assert facts == {"argv": [argument], "own": "1", "folder": str(folder)}
            return process, psutil.Process(pid), forked

        yield start
        server.close()


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has forks")


@on_linux
@pytest.mark.parametrize("victim", ["the stand-in", "the fork"])
def test_a_fork_and_its_stand_in_end_together(start_worker, victim):
    process, worker, forked = start_worker("--runtime-env-hash=0")
    with process:
        assert forked
        (process if victim == "the stand-in" else worker).kill()
        eventually(lambda: process.poll() is not None and not _is_alive(worker))


@on_linux
@pytest.mark.parametrize(
    ("argument", "socket"), [("--runtime-env-hash=-10", "forks"), ("--runtime-env-hash=0", "none")]
)
def test_a_worker_starts_afresh_with_a_runtime_env_or_no_server(start_worker, argument, socket):
    process, worker, forked = start_worker(argument, socket)
    with process:
        assert (forked, worker.pid) == (False, process.pid)


def test_ray_reads_every_setting():
    scripts = ["serve/_private/constants.py", "dashboard/modules/event/event_consts.py"]
    scripts.append("dashboard/modules/reporter/reporter_consts.py")
    text = "".join((RAY / script).read_text("utf-8") for script in scripts)
    with open(services.RAYLET_EXECUTABLE, "rb") as file:
        raylet = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    names = private_api.QUIET_ENV | private_api.ONE_NODE_ENV
    assert [n for n in names if n not in text and raylet.find(n.encode()) < 0] == []


def test_a_lean_node_has_our_worker_and_no_helpers():
    usual, params = node.Node, RayParams()
    assert "--runtime-env-hash" in Path(private_api.worker_script()).read_text("utf-8")
    assert "ray._private.node.Node(" in inspect.getsource(ray.init)
    assert "self.start_api_server(" in inspect.getsource(usual.start_head_processes)
    with mock.patch.object(usual, "__init__", return_value=None), private_api.lean_node("ours.py"):
        lean = node.Node(ray_params=params, head=True)
    lean._gcs_client = mock.Mock()
    lean.start_api_server(include_dashboard=False)
    assert lean._gcs_client.internal_kv_put.call_args.args[:2] == (b"dashboard", b"http://")
    assert params.worker_path == "ours.py"
    assert (params.no_monitor, params.include_log_monitor) == (True, False)
    assert node.Node is usual


def test_serve_lists_the_replicas_that_have_ended():
    assert "recent_dead_replicas" in DeploymentDetails.model_fields
