"""The `rollgraph` command."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from rollgraph.cli import generate, history, serve, weights
from rollgraph.cli.common import AsJson, reporting

app = typer.Typer(
    help="Rollouts for reinforcement learning on language models.",
    epilog="Exit codes: 0 for success, 1 for a failure, 2 for wrong usage, 130 if interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def worker(
    model: Annotated[str, typer.Option(help="A hub id, a folder or a GGUF.")] = "llama3.2:1b",
    backend: Annotated[str, typer.Option(help="auto, torch, vllm, mlx or tinygrad.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="Prompt and output together.")
    ] = None,
) -> None:
    """Answer JSON lines on standard input, with no Ray cluster.

    {"prompt": "...", "max_tokens": 64, "temperature": 0.7} gives {"response": "..."}.
    """
    # -P keeps the working directory off the import path: it may have a weights.py of its own.
    arguments = model, backend, dtype, str(max_model_len or 0)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "graphs.worker", *arguments])


def check(
    backend: Annotated[
        list[str] | None,
        typer.Option(help="torch, vllm, mlx or tinygrad.", show_default="all that are installed"),
    ] = None,
    small: Annotated[bool, typer.Option("--small", help="Fewer and smaller models.")] = False,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each engine.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Check the engines on this machine, with random models and no network."""
    flags = [f"--backend={name}" for name in backend or ()]
    flags += [f"--timeout={timeout}", *["--small"] * small, *["--json"] * as_json]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "graphs.check", *flags])


_COMMANDS: tuple[Callable[..., None], ...] = (
    serve.serve,
    generate.generate,
    weights.publish,
    weights.versions,
    weights.rollback,
    weights.status,
    history.history,
    history.rollouts,
    weights.verify,
    weights.unpack,
    worker,
    check,
)
for command in _COMMANDS:
    app.command()(reporting(command))
