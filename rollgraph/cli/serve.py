"""`rollgraph serve`: a graph on this machine."""

import signal
import time
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from rollgraph.cli import config_file
from rollgraph.cli.common import err, plain, transport
from rollgraph.client.blocking import Client
from rollgraph.client.connect import ready_client
from rollgraph.client.start import LocalGraph
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.status import Status, ready_line


def _option(help: str, default: str | bool = False, **limits: Any) -> Any:
    """Its real default is None, so that it replaces a key of `--config` only when it is given."""
    return typer.Option(help=help, show_default=default, **limits)


def serve(
    model: Annotated[str | None, typer.Argument(help="A hub id, a folder or a GGUF.")] = None,
    config: Annotated[Path | None, _option("A YAML file. The flags replace its keys.")] = None,
    backend: Annotated[str | None, _option("auto, torch, vllm, mlx or tinygrad.", "auto")] = None,
    dtype: Annotated[str | None, _option("auto, float32, bfloat16 or float16.", "auto")] = None,
    replicas: Annotated[
        int | None, _option("Each takes a GPU, or else a core.", "1", min=1)
    ] = None,
    tensor_parallel_size: Annotated[
        int | None, _option("The GPUs of each replica, on vLLM.", "1", min=1)
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, _option("A replica's share of its GPU's memory.", min=0, max=1)
    ] = None,
    max_lora_rank: Annotated[
        int | None, _option("The largest rank of an adapter. Only vLLM has a limit.", min=1)
    ] = None,
    host: Annotated[
        str | None, _option("Set ROLLGRAPH_API_KEY before you open it up.", "127.0.0.1")
    ] = None,
    port: Annotated[int | None, _option("For HTTP.", "8000", min=1, max=65535)] = None,
    state_dir: Annotated[str | None, _option("Where versions are stored.", ".rollgraph")] = None,
    resume: Annotated[
        bool | None,
        typer.Option(
            "--resume/--fresh",
            help="Go on from the stored versions, or start from the model and keep them.",
        ),
    ] = None,
    keep_versions: Annotated[int | None, _option("Of each policy.", "8")] = None,
    adapter: Annotated[str | None, _option("A folder or hub id to start from.")] = None,
    adapter_root: Annotated[
        list[str] | None, _option("A folder that HTTP callers may load adapters from.", ".")
    ] = None,
    max_model_len: Annotated[
        int | None, _option("Prompt and output together.", "the model's, or what fits")
    ] = None,
    chat_template: Annotated[str | None, _option("Jinja text, or a file that has it.")] = None,
    logprobs_mode: Annotated[
        str | None, _option("processed, temperature or raw.", "processed")
    ] = None,
) -> None:
    """Serve a model from this machine, until Ctrl-C."""
    file = config_file.read(config) if config else config_file.ConfigFile()
    args = file.args | _given(
        model=model,
        dtype=dtype,
        state_dir=state_dir,
        resume=resume,
        keep_versions=keep_versions,
        adapter=adapter,
        adapter_roots=adapter_root,
        max_model_len=max_model_len,
        chat_template=chat_template,
        logprobs_mode=logprobs_mode,
    )
    if "model" not in args:
        raise typer.BadParameter("give one, or a --config that names one", param_hint="MODEL")
    args.setdefault("state_dir", ".rollgraph")
    if isinstance(pools := args.get("pools", [{}]), list):  # If not, the graph says what is wrong.
        args["pools"] = [_with_flags(pool, backend, replicas) for pool in pools]
    engine_flags = _given(
        tensor_parallel_size=tensor_parallel_size,
        gpu_memory_utilization=gpu_memory_utilization,
        max_lora_rank=max_lora_rank,
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    _run(LocalGraph(args, host or file.host, port or file.port, engine_flags))


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _with_flags(pool: Any, backend: str | None, replicas: int | None) -> Any:
    if not isinstance(pool, dict):
        return pool
    if replicas:
        pool = pool | {"min_replicas": None, "max_replicas": None}
    return pool | _given(backend=backend, replicas=replicas)


def _run(graph: LocalGraph) -> None:
    try:
        url, line = _wait(graph)
        graph.note_ready()
        _print_news(graph)
        print(f"{plain(line)}\nThe live view is at {url}/dashboard", flush=True)
        while True:
            _print_news(graph)
            graph.check("ready", "")
            time.sleep(1)
    except KeyboardInterrupt:
        err.print("Stopping")
        raise
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # a second one must not cut the clean-up
            signal.signal(number, signal.SIG_IGN)
        graph.stop()


def _print_news(graph: LocalGraph) -> None:
    for line in graph.news():
        err.print(plain(line))


def _wait(graph: LocalGraph) -> tuple[str, str]:
    """The graph's URL and its ready line. A terminal shows one live line, and a log each step."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as live:
        task = live.add_task("", total=None)
        said = set()

        def say(message: str) -> None:
            message = plain(message[:1].upper() + message[1:])
            live.update(task, description=message)
            if not err.is_terminal and message not in said:
                said.add(message)
                err.print(message)

        def check(state: str, message: str) -> None:
            graph.check(state, message)
            _print_news(graph)
            say("starting the graph" if state == "unreachable" else message)

        say("starting Ray")
        url = graph.wait_for_url()
        with Client(ready_client(transport(url), None, DEFAULT_POLICY, None, check)) as client:
            status = cast(Status, client.status())
    return url, ready_line(status, url)
