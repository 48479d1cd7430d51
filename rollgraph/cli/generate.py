"""`rollgraph generate`: a file of prompts in, a file of rollouts out."""

import concurrent.futures
import hashlib
import itertools
import json
import time
from pathlib import Path
from typing import Annotated

import typer
from rich import progress

from rollgraph.cli.common import DEFAULT_URL, Policy, Url, client, err, plain
from rollgraph.cli.files import conversations, rows
from rollgraph.cli.files.conversations import Request
from rollgraph.cli.files.journal import Journal, Record
from rollgraph.cli.files.output import COLUMNS, Output
from rollgraph.client.blocking import Client
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.protocol.options import DEFAULT_POLICY, Options, parse
from rollgraph.types import Group

IN_FLIGHT = 2048  # rollouts


def generate(
    file: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="JSON Lines, JSON, CSV, Parquet or text."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl or .parquet file.")],
    column: Annotated[str | None, typer.Option(help="The one with the prompts.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Send text as it is, not as a chat turn.")
    ] = False,
    n: Annotated[int, typer.Option("--n", "-n", help="Rollouts for each prompt.")] = 1,
    max_tokens: Annotated[int, typer.Option(help="Of each rollout.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Sample from this much of the mass.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Sample from this many tokens; 0 is all.")] = 0,
    stop: Annotated[list[str] | None, typer.Option(help="A string that ends a rollout.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the run repeatable.")] = None,
    policy: Policy = DEFAULT_POLICY,
    version: Annotated[int | None, typer.Option(help="By default the latest at the start.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run.")] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Turn a file of prompts into rollouts. After an interruption, run it again to go on."""
    if output.suffix.lower() not in (".jsonl", ".ndjson", ".parquet"):
        raise typer.BadParameter("it must end in .jsonl or .parquet", param_hint="--output")
    if output.exists() and (not overwrite or output.samefile(file)):
        raise InvalidRequest(f"{output} exists: choose another name, or pass --overwrite")
    options: Record = {"n": n, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    options |= {"top_p": top_p, "top_k": top_k, "stop": stop, "policy": policy, "version": version}
    parse(Options, options)
    source = rows.read(file, column)
    requests = conversations.requests(source, raw)

    output.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(output)
    finished = False
    try:
        destination = Output(output, source)
        with client(url, policy) as graph:
            options["version"] = _begin(graph, journal, requests, options, overwrite)
            began = time.monotonic()
            tokens, failures = _run(graph, journal, requests, options)
        for index, cause in sorted(failures.items())[:10]:
            err.print(plain(f"{file}: {source.rows[index].place}: {cause}"))
        if failures:
            raise RollgraphError(
                f"{len(failures)} of {len(requests)} prompts failed. Mend them and run this "
                f"again; the others are kept in {journal.path}"
            )
        destination.write(one | {"row": row} for row, group in journal.in_order() for one in group)
        finished = True
    except KeyboardInterrupt:
        err.print(f"Stopped after {len(journal.done)} of {len(requests)} prompts; run it again")
        raise
    finally:
        journal.close(finished)
    rate = tokens / (time.monotonic() - began)
    written = f"Wrote {len(requests) * n} rollouts of {source.column!r} to {output}"
    err.print(plain(f"{written}, at {rate:.0f} tokens a second"))


def _begin(
    graph: Client, journal: Journal, requests: list[Request], options: Record, overwrite: bool
) -> int:
    """Start the journal or take it up. Returns the version, which is one for the whole file."""
    status = graph.status()
    asked = {"model": status["model"], "options": dict(options)}
    if journal.header is None or overwrite:
        version = options["version"]
        if version is None:
            version = graph._latest()
        journal.begin({"asked": asked, "version": version})
    assert journal.header is not None
    if journal.header["asked"] != asked:
        raise InvalidRequest(
            f"{journal.path} is from a run with another model or other options: "
            "use the same, or pass --overwrite"
        )
    for row, rollouts in journal.in_order():
        if row >= len(requests) or rollouts[0]["asked"] != _digest(requests[row]):
            del journal.done[row]  # the file has changed there
    if journal.done:
        err.print(f"Going on: {len(journal.done)} of {len(requests)} prompts are done")
    return int(journal.header["version"])


def _run(
    graph: Client, journal: Journal, requests: list[Request], options: Record
) -> tuple[int, dict[int, str]]:
    """Returns the count of new tokens, and why each row failed that did."""
    waiting = iter([index for index in range(len(requests)) if index not in journal.done])
    running: dict[concurrent.futures.Future[Group], int] = {}
    failures: dict[int, str] = {}
    tokens = 0
    began = time.monotonic()
    most_running = max(1, IN_FLIGHT // options["n"])
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("prompts, {task.fields[rate]:.0f} tokens a second,"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(requests), completed=len(journal.done), rate=0)
        while True:
            for index in itertools.islice(waiting, most_running - len(running)):
                # A seed of its own, or equal prompts would get equal rollouts.
                seed = None if options["seed"] is None else options["seed"] * 2**32 + index
                prompt, own = requests[index]
                try:
                    running[graph.submit(prompt, **options | own | {"seed": seed})] = index
                except InvalidRequest as error:
                    failures[index] = str(error)
            if not running:
                return tokens, failures
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                index = running.pop(future)
                try:
                    rollouts = _rollouts(future.result(), options["version"], requests[index])
                except InvalidRequest as error:
                    hint = "; or pass --raw" if "no chat template" in str(error) else ""
                    failures[index] = f"{error}{hint}"
                    continue
                journal.add(index, rollouts)
                tokens += sum(len(rollout["token_ids"]) for rollout in rollouts)
            bar.update(task, completed=len(journal.done), rate=tokens / (time.monotonic() - began))


def _rollouts(group: Group, version: int, request: Request) -> list[Record]:
    records = []
    digest = _digest(request)
    for sample, rollout in enumerate(group.rollouts):
        if rollout.finish_reason not in ("stop", "length"):
            raise InvalidRequest(f"a rollout ended with {rollout.error or rollout.finish_reason}")
        own = {name: getattr(rollout, name) for name in COLUMNS if hasattr(rollout, name)}
        shared = {"version": version, "prompt_token_ids": group.prompt_token_ids}
        records.append({"asked": digest, "sample": sample, **own, **shared})
    return records


def _digest(request: Request) -> str:
    asked = request if request.options else request.prompt
    return hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()[:16]
