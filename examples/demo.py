"""`make demo`: starts a private Ray cluster and the graph, and submits grpo.py to it as a job.

Arguments are passed on to grpo.py. Nothing is left behind.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

import yaml

from graphs.local import free_port, private_env
from rollgraph.process.children import stop_family, temp_root

EXAMPLES = Path(__file__).parent.resolve()


def write_config(home: Path) -> None:
    config = yaml.safe_load((EXAMPLES.parent / "serve_config.yaml").read_text())
    config["http_options"]["port"] = free_port()
    # float32, like the trainer: the logprob gap then shows errors and not rounding.
    config["applications"][0]["args"] |= {"state_dir": str(home / "state"), "dtype": "float32"}
    config["applications"][0]["args"]["pools"] = [{"backend": "torch", "num_gpus": 0}]
    (home / "serve_config.yaml").write_text(yaml.safe_dump(config))


def run_cluster(stack: contextlib.ExitStack, home: Path, log: IO[bytes]) -> None:
    port, dashboard = free_port(), free_port()
    command = [
        *("ray", "start", "--head", "--block", f"--temp-dir={home}", f"--port={port}"),
        f"--dashboard-port={dashboard}",
        f"--dashboard-agent-listen-port={free_port()}",
        f"--ray-client-server-port={free_port()}",
    ]
    head = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    stack.callback(stop_family, head, head.terminate)
    while not (home / "ray_current_cluster").exists():
        if head.poll() is not None:
            raise subprocess.CalledProcessError(head.returncode, command)
        time.sleep(0.2)
    os.environ["RAY_ADDRESS"] = f"127.0.0.1:{port}"


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the cluster is stopped
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rg", dir=temp_root())))
        stack.enter_context(contextlib.chdir(home))
        log = stack.enter_context((home / "log").open("wb"))
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        os.environ.update(private_env(home), PATH=path, HF_HUB_DISABLE_PROGRESS_BARS="1")
        write_config(home)
        try:
            print("Starting Ray and the graph...", flush=True)
            run_cluster(stack, home, log)
            deploy = ["serve", "run", "--non-blocking", "serve_config.yaml"]
            subprocess.run(deploy, stdout=log, stderr=log, check=True)
        except subprocess.CalledProcessError as error:
            print((home / "log").read_text(), error, file=sys.stderr)
            return 1
        job = ["python", "grpo.py", *sys.argv[1:]]
        return subprocess.call(["ray", "job", "submit", "--working-dir", EXAMPLES, "--", *job])


if __name__ == "__main__":
    sys.exit(main())
