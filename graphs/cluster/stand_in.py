"""What the raylet runs in place of a worker. It asks the server in `forks.py` for a fork.

It is run as a script, once for each worker, so it imports nothing that is slow.
"""

import json
import os
import resource
import socket
import sys

SOCKET = "ROLLGRAPH_FORKS_SOCKET"  # the variable that has the server's path
WORKER = "ROLLGRAPH_RAY_WORKER"  # the variable that has the script of Ray's own worker


def main() -> None:
    command = [os.environ[WORKER], *sys.argv[1:]]
    # A `runtime_env` may name another Python, or variables that libraries read as they load.
    has_own_env = any(
        argument.startswith("--runtime-env-hash=") and not argument.endswith("=0")
        for argument in command
    )
    link = socket.socket(socket.AF_UNIX)
    if has_own_env or link.connect_ex(os.environ[SOCKET]):
        os.execv(sys.executable, [sys.executable, *command])
    socket.send_fds(link, [b"\n"], [0, 1, 2])
    order = {
        "command": command,
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "max_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    }
    link.sendall(json.dumps(order).encode() + b"\n")
    link.recv(1)  # This lives exactly as long as its fork, so that Ray can watch and end either.


if __name__ == "__main__":
    main()
