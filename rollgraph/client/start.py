"""Runs a graph on this machine, in a child process."""

import contextlib
import json
import logging
import multiprocessing.connection
import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import psutil

from rollgraph.client.blocking import Client
from rollgraph.client.connect import ready_client
from rollgraph.errors import InvalidRequest, Unavailable
from rollgraph.process import temporary
from rollgraph.process.children import STOP_TIMEOUT_S, stop_family, temp_root
from rollgraph.process.log import LOG_FILE
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.transport.http import ADMIN_KEY, API_KEY, HttpTransport

READY = "ready"  # tells the child that it need not watch the start any longer
VITAL = ("gcs_server", "raylet")  # Ray's processes that nothing restarts
# The lines of the log that a caller also learns from the graph's health.
IN_HEALTH = re.compile(r"^INFO .* is (ready|starting)\b")

logger = logging.getLogger("rollgraph")


def start(model: str | os.PathLike[str], *, backend: str = "auto", **config: Any) -> Client:
    """Run a graph for `model` and return a client; `close()` stops both.

    `config` takes the keys of serve_config.yaml's `args`, and `backend` is that of each pool that
    names none. Versions go to a temporary folder unless `state_dir` is given.
    """
    pools = config.get("pools", [{"name": "local"}])
    if isinstance(pools, list):
        pools = [{"backend": backend, **pool} if isinstance(pool, dict) else pool for pool in pools]
    graph = LocalGraph({**config, "model": model, "pools": pools})
    try:
        key = os.environ.get(ADMIN_KEY) or os.environ.get(API_KEY)  # the child has them too
        transport = HttpTransport(graph.wait_for_url(), key)
        client = Client(ready_client(transport, None, DEFAULT_POLICY, None, graph.check))
        graph.note_ready()
    except BaseException:
        graph.stop()
        raise
    client._cleanup.callback(graph.stop)
    return client


class LocalGraph:
    """The child runs `graphs.local`, and stops when its standard input closes."""

    def __init__(
        self,
        args: dict[str, Any],
        host: str = "127.0.0.1",
        port: int | None = None,
        engine_flags: dict[str, float] | None = None,
    ) -> None:
        place = {"cwd": os.getcwd(), "host": host, "port": port}
        try:
            order = json.dumps({"args": args, "flags": engine_flags, **place}, default=os.fspath)
        except TypeError as error:
            raise InvalidRequest(f"the config must be plain data: {error}") from None
        folder = temporary.folder("rg", temp_root())
        self._log = folder / "log"
        self._own_log = (folder / "own.log").open("a+b")
        weakref.finalize(self, self._own_log.close)
        self._vital: dict[str, psutil.Process] = {}
        # Ours come first, and the folder is empty: the caller may have a weights.py of its own.
        path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        env = {"PYTHONPATH": os.pathsep.join(filter(None, path)), LOG_FILE: self._own_log.name}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "graphs.local"],
                cwd=folder,
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C reaches the caller, who then stops the graph
            )
        # Runs once: when it is called, or else at exit.
        self.stop = weakref.finalize(self._process, _stop, self._process, folder, os.getpid())
        print(order, file=self._process.stdin, flush=True)

    def wait_for_url(self) -> str:
        while not (reply := self._reply(timeout_s=0.2)):
            self._check_alive()
        if "error" in reply:
            raise Unavailable(reply["error"])
        return reply["url"]

    def note_ready(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # The next check finds that it has ended.
            print(READY, file=self._process.stdin, flush=True)

    def check(self, state: str, message: str) -> None:
        self._check_alive()
        if state != "ready" and (reply := self._reply(timeout_s=0)):
            state, message = "failed", reply["error"]
        if state == "waiting":  # no other node will ever join this cluster
            raise Unavailable(message)
        if state == "failed":
            kept = _keep_logs(self._log.parent)
            raise Unavailable(f"{message}\nThe logs are kept in {kept}")

    def news(self) -> list[str]:
        """The graph's own log lines since the last call, without Ray's."""
        lines = self._own_log.read().decode(errors="replace").splitlines()
        return [line for line in lines if not IN_HEALTH.search(line)]

    def _reply(self, timeout_s: float) -> dict[str, str] | None:
        """The child's next line, if one comes."""
        assert self._process.stdout is not None
        if not multiprocessing.connection.wait([self._process.stdout.fileno()], timeout_s):
            return None
        if not (line := self._process.stdout.readline()):
            raise self._died("the graph's process ended")
        return dict(json.loads(line))

    def _check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self._died("the graph's process ended")
        # The child does not notice their death: it waits for ever on a node that is gone.
        if len(self._vital) < len(VITAL):
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(self._process.pid).children()
                self._vital |= {name: one for one in children if (name := one.name()) in VITAL}
        for name, process in self._vital.items():
            if not _is_alive(process):
                raise self._died(f"Ray's {name} died")

    def _died(self, cause: str) -> Unavailable:
        stop_family(self._process, self._process.kill)
        tail = self._log.read_text(errors="replace")[-2000:]
        kept = _keep_logs(self._log.parent)
        self._log.unlink()  # so that `stop` does not keep them again
        return Unavailable(f"{cause}. The logs are kept in {kept}, and end with:\n{tail}")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _keep_logs(folder: Path) -> Path:
    """Copies the graph's log and Ray's out of `folder`, which is about to be removed."""
    kept = Path(tempfile.mkdtemp(prefix="rollgraph-logs-"))
    shutil.copy(folder / "log", kept / "graph.log")
    for logs in folder.glob("ray/session_2*/logs"):
        with contextlib.suppress(shutil.Error):  # Ray may rotate a file meanwhile.
            shutil.copytree(logs, kept / "ray")
    return kept


def _stop(process: subprocess.Popen[str], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of the caller is exiting
        return
    if process.poll() is not None and process.returncode and (folder / "log").exists():
        logger.warning("the graph's process had ended. Its logs are in %s", _keep_logs(folder))
    stop_family(process, lambda: process.communicate("stop\n", timeout=STOP_TIMEOUT_S))
    shutil.rmtree(folder, ignore_errors=True)
