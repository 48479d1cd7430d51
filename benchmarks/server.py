"""`serve run`, `rollgraph serve` and `vllm serve` as a user runs them, but private."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from graphs.local import free_port, private_env
from rollgraph.process.children import family, stop_family, temp_root

ROOT = Path(__file__).parent.parent.resolve()
LORA_TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@dataclass(frozen=True)
class Server:
    url: str
    home: Path
    env: dict[str, str]
    process: subprocess.Popen[bytes]

    def log(self) -> str:
        return (self.home / "log").read_text(errors="replace")

    def wait_for(self, words: str) -> None:
        """Until the log has them."""
        while words not in self.log():
            if self.process.poll() is not None:
                raise RuntimeError(f"the server ended:\n{self.log()}")
            time.sleep(0.05)

    def memory_gb(self) -> float:
        """Summed PSS of every process, which counts shared pages such as the object store once."""
        total = 0
        for member in family(self.process.pid):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
        return total / 1e9

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop every process for a while: even an idle Ray takes time from a peer."""
        members = family(self.process.pid)

        def send(number: int) -> None:
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(number)

        try:
            send(signal.SIGSTOP)
            yield
        finally:
            send(signal.SIGCONT)


@contextlib.contextmanager
def launched(command: list[Any], home: Path, env: dict[str, str], port: int) -> Iterator[Server]:
    """Runs a server in `home`, and stops it with Ctrl-C."""
    with (home / "log").open("wb") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=home,
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,  # A frozen process is hung up on when its group's shell exits.
            # A shell that runs us in the background makes its children ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield Server(f"http://127.0.0.1:{port}", home, env, process)
    finally:
        stop_family(process, lambda: process.send_signal(signal.SIGINT))


@contextlib.contextmanager
def serve_run(
    http_options: dict[str, Any] | None = None, checkout: Path = ROOT, **args: Any
) -> Iterator[Server]:
    """`args` replace those of the config file. The graph's code is that of `checkout`."""
    with tempfile.TemporaryDirectory(prefix="rg", dir=temp_root()) as folder:
        home, config = Path(folder), yaml.safe_load((checkout / "serve_config.yaml").read_text())
        config["http_options"] |= {"port": (port := free_port()), **(http_options or {})}
        config["applications"][0]["args"] |= args
        (home / "serve_config.yaml").write_text(yaml.safe_dump(config))
        env = {**os.environ, **private_env(home), "RAY_TMPDIR": folder, "PYTHONPATH": str(checkout)}
        env.pop("RAY_ADDRESS", None)
        command = [str(Path(sys.executable).with_name("serve")), "run", "serve_config.yaml"]
        with launched(command, home, env, port) as server:
            yield server


@contextlib.contextmanager
def rollgraph_serve(*arguments: str, checkout: Path = ROOT) -> Iterator[Server]:
    """`rollgraph serve`, which makes a private cluster by itself."""
    with tempfile.TemporaryDirectory(prefix="rg", dir=temp_root()) as folder:
        env, port = {**os.environ, "PYTHONPATH": str(checkout)}, free_port()
        env.pop("RAY_ADDRESS", None)
        program = Path(sys.executable).with_name("rollgraph")
        command = [program, "serve", *arguments, f"--port={port}"]
        with launched(command, Path(folder), env, port) as server:
            yield server


@contextlib.contextmanager
def vllm_serve(model: str, *flags: str, env: dict[str, str] | None = None) -> Iterator[Server]:
    """`vllm serve` with LoRA, set up for the CPU and for RL, once it is ready."""
    port = free_port()
    command = [str(Path(sys.executable).with_name("vllm")), "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--distributed-executor-backend=uni"]
    # A group shares only whole blocks of its prompt, and the default block has 128 tokens.
    command += ["--block-size=32"]
    # By default the embedding and the head have a LoRA too, which costs time even when it is zero.
    command += ["--enable-lora", "--lora-target-modules", *LORA_TARGETS]
    with tempfile.TemporaryDirectory(prefix="rg", dir=temp_root()) as folder:
        home = Path(folder)
        env = {**os.environ, **private_env(home), "PYTHONPATH": str(ROOT), **(env or {})}
        env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with launched(command, home, env, port) as server:
            server.wait_for("Application startup complete")
            _compile_sampler(server, model)
            yield server


def _compile_sampler(server: Server, model: str) -> None:
    """vLLM compiles it at its first use: once for a batch of one, and once for larger ones."""
    for n in (1, 8):
        body = {"model": model, "prompt": [100], "n": n, "max_tokens": 4, "logprobs": 0}
        url = f"{server.url}/v1/completions"
        httpx.post(url, json=body | {"ignore_eos": True}, timeout=600).raise_for_status()
