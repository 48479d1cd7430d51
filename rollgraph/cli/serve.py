"""`rollgraph serve`: a graph on this machine, with no YAML."""

import signal
import time
from typing import Annotated, Any

import typer
from rich.text import Text

from rollgraph.cli.common import err, plain, transport
from rollgraph.client.blocking import Client
from rollgraph.client.connect import ready_client
from rollgraph.client.start import LocalGraph
from rollgraph.protocol.options import DEFAULT_POLICY


def serve(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF.")],
    backend: Annotated[str, typer.Option(help="auto, torch, vllm, mlx or tinygrad.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    replicas: Annotated[int, typer.Option(min=1, help="Each takes a GPU, or else a core.")] = 1,
    host: Annotated[
        str, typer.Option(help="Set ROLLGRAPH_API_KEY before you open it up.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="For HTTP.")] = 8000,
    state_dir: Annotated[str, typer.Option(help="Where versions are stored.")] = ".rollgraph",
    resume: Annotated[
        bool | None,
        typer.Option(
            "--resume/--fresh",
            help="Go on from the stored versions, or start from the model and keep them.",
        ),
    ] = None,
    keep_versions: Annotated[
        int | None, typer.Option(help="Of each policy.", show_default="8")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="A folder or hub id to start from.")] = None,
    adapter_root: Annotated[
        list[str] | None,
        typer.Option(help="A folder that HTTP callers may load adapters from.", show_default="."),
    ] = None,
    max_model_len: Annotated[int | None, typer.Option(help="Prompt and output together.")] = None,
    logprobs_mode: Annotated[
        str, typer.Option(help="processed, temperature or raw.")
    ] = "processed",
) -> None:
    """Serve a model from this machine, until Ctrl-C."""
    config: dict[str, Any] = {
        "model": model,
        "dtype": dtype,
        "state_dir": state_dir,
        "resume": resume,
        "keep_versions": keep_versions,
        "adapter": adapter,
        "adapter_roots": adapter_root,
        "max_model_len": max_model_len,
        "logprobs_mode": logprobs_mode,
        "pools": [{"backend": backend, "replicas": replicas}],
    }
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    graph = LocalGraph({k: v for k, v in config.items() if v is not None}, host, port)
    try:
        url = _wait(graph)
        print(f"{plain(model)} is ready at {url}\nThe live view is at {url}/dashboard", flush=True)
        while True:
            for line in graph.news():
                err.print(plain(line))
            graph.check("ready", "")
            time.sleep(0.5)
    except KeyboardInterrupt:
        err.print("Stopping")
        raise
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # a second one must not cut the clean-up
            signal.signal(number, signal.SIG_IGN)
        graph.stop()


def _wait(graph: LocalGraph) -> str:
    with err.status("") as spinner:
        said = set()

        def say(message: str) -> None:
            spinner.update(Text(message))
            if not err.is_terminal and message not in said:
                said.add(message)
                err.print(message)

        def check(state: str, message: str) -> None:
            graph.check(state, message)
            if state != "failed":
                say("Starting the graph" if state == "unreachable" else plain(message).capitalize())

        say("Starting Ray")
        url = graph.wait_for_url()
        Client(ready_client(transport(url), None, DEFAULT_POLICY, None, check)).close()
    return url
