"""Starts Ray's workers as forks of one process, which does their slow imports once for all.

Each worker is still a process of its own. A fork cannot use a GPU that its parent has looked at,
and macOS does not allow it at all, so this is for Linux machines that compute on their CPUs.
"""

import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from rollgraph.process import imports

FOR_SERVE = ("graphs.rollout", "rollgraph.transport.proxy")
FOR_THE_GRAPH = (
    "deployments.backends.pytorch.start",
    "transformers.models.llama.modeling_llama",  # most of what any other family imports
    "weights.model.describe",
    "weights.validate.layout",
)


class ForkServer:
    """Owns the server's process. While there is none, workers start in the ordinary way."""

    def __init__(self, path: Path) -> None:
        # Ray would set this before a worker's imports. An engine chooses its own threads later.
        env = {"OMP_NUM_THREADS": "1", **os.environ}
        self._path = path
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, path],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def wait(self) -> None:
        """Until its forks have torch. If an import fails, the worker that needs it will say why."""
        assert self._process.stdout
        self._process.stdout.read()

    def close(self) -> None:
        """The forks that it has made live on."""
        with self._process:  # This closes its input, which ends its copy too.
            self._process.kill()
        self._path.unlink(missing_ok=True)


def _serve(path: str) -> socket.socket:
    """Returns in each fork, with the link to its stand-in."""
    # Serve's controller and proxy need no torch, so a copy of this process starts them meanwhile.
    listener = _listen_after_importing(FOR_SERVE, path)
    if os.fork():
        listener.close()
        listener = _listen_after_importing(FOR_THE_GRAPH, path)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended forks leave no zombies
    sys.stdout.flush()
    os.dup2(2, 1)  # When both have closed this pipe, `ForkServer.wait` returns.
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            link, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return link
            link.close()
    os._exit(0)  # Its input has closed.


def _listen_after_importing(modules: tuple[str, ...], path: str) -> socket.socket:
    """It takes `path` over from any earlier listener."""
    with imports.for_good():
        for name in modules:
            importlib.import_module(name)
    listener = socket.create_server(f"{path}~", family=socket.AF_UNIX)
    os.replace(f"{path}~", path)
    return listener


def _become_worker(link: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray ends a worker's children by its group.
    for number, descriptor in enumerate(socket.recv_fds(link, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    order = json.loads(link.makefile().readline())
    sys.argv = order["command"]
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    resource.setrlimit(resource.RLIMIT_NOFILE, order["max_files"])

    def end_with_stand_in() -> None:
        link.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_stand_in, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _become_worker(_serve(sys.argv[1]))
