"""Starts the test cluster's workers as forks of a process that has done their slow imports.

Each is still a process of its own, and can be killed. Imports were most of the suite's time. The
tests of `serve run` and `rollgraph.start` use no forks, so a cold start is tested too.

As a script with a socket's path, this is the server. With more arguments, it stands in for Python.
"""

import contextlib
import json
import os
import socket
import sys

PRELOADED = (
    *("ray.serve", "ray.serve.api", "fastapi", "httpx", "llguidance", "peft", "torch._dynamo"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"),
)


@contextlib.contextmanager
def server(folder):
    """Gives the command for Ray's `py_executable`."""
    import shlex
    import subprocess

    path, pipe = str(folder / "forks"), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-P", __file__, path], stdin=pipe, stdout=pipe
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        yield shlex.join([sys.executable, "-IS", __file__, path])


def stand_in(path, arguments):
    """Lives exactly as long as its fork, so that Ray can watch and end either."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(path)
        socket.send_fds(link, [b"\n"], [0, 1, 2])
        link.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        link.recv(1)


def serve(path):
    """Returns in each fork, with its link. The server ends when its input closes."""
    import gc
    import importlib
    import select
    import signal

    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            link, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return link
            link.close()
    os._exit(0)


def become(link):
    import runpy
    import threading

    os.setsid()
    for number, descriptor in enumerate(socket.recv_fds(link, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv, folder, environment = json.loads(link.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)

    def follow():
        link.recv(1)
        os.killpg(0, 9)

    threading.Thread(target=follow, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    stand_in(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else become(serve(sys.argv[1]))
