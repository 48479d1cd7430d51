"""`rollgraph generate`: a file of prompts in, a file of rollouts out."""

import concurrent.futures
import hashlib
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress

from rollgraph._cli import rows as files
from rollgraph._cli.common import DEFAULT_URL, Policy, Url, client, err, plain
from rollgraph._cli.journal import Journal, Record
from rollgraph._client import Client
from rollgraph._options import DEFAULT_POLICY, Options, parse
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.types import Group

IN_FLIGHT = 2048  # rollouts
COLUMNS = (
    "row",
    "sample",
    "text",
    "token_ids",
    "logprobs",
    "finish_reason",
    "version",
    "prompt_token_ids",
)
PREFIX = "rollout_"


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
    rows, column = files.read(file, column)
    if taken := {name for row in rows for name in row.fields} & {PREFIX + name for name in COLUMNS}:
        raise InvalidRequest(f"{file} has a column {min(taken)!r}, which the output needs")
    prompts = [row.fields[column] for row in rows]
    prompts = [
        p if raw or not isinstance(p, str) else [{"role": "user", "content": p}] for p in prompts
    ]

    output.parent.mkdir(parents=True, exist_ok=True)
    journal, finished = Journal(output), False
    try:
        with client(url, policy) as graph:
            options["version"] = _begin(graph, journal, prompts, options, overwrite)
            began = time.monotonic()
            tokens, failures = _run(graph, journal, prompts, options)
        for index, cause in sorted(failures.items())[:10]:
            err.print(plain(f"{file}: {rows[index].place}: {cause}"))
        if failures:
            raise RollgraphError(
                f"{len(failures)} of {len(rows)} prompts failed. Mend them and run this "
                f"again; the others are kept in {journal.path}"
            )
        _write(output, _records(rows, journal))
        finished = True
    except KeyboardInterrupt:
        err.print(f"Stopped after {len(journal.done)} of {len(rows)} prompts; run it again")
        raise
    finally:
        journal.close(finished)
    rate = tokens / (time.monotonic() - began)
    written = f"Wrote {len(rows) * n} rollouts of {column!r} to {output}"
    err.print(plain(f"{written}, at {rate:.0f} tokens a second"))


def _begin(
    graph: Client, journal: Journal, prompts: list[Any], options: Record, overwrite: bool
) -> int:
    """Start the journal or take it up. Returns the version, which is one for the whole file."""
    status, latest = graph.status(), graph.versions()[-1:]
    asked = {"model": status["model"], "options": dict(options)}
    if journal.header is None or overwrite:
        version = options["version"]
        if version is None:
            version = latest[0].number if latest else 0
        journal.begin({"asked": asked, "version": version})
    assert journal.header is not None
    if journal.header["asked"] != asked:
        raise InvalidRequest(
            f"{journal.path} is from a run with another model or other options: "
            "use the same, or pass --overwrite"
        )
    for row, rollouts in list(journal.in_order()):
        if row >= len(prompts) or rollouts[0]["asked"] != _digest(prompts[row]):
            del journal.done[row]  # the file has changed there
    if journal.done:
        err.print(f"Going on: {len(journal.done)} of {len(prompts)} prompts are done")
    return int(journal.header["version"])


def _run(
    graph: Client, journal: Journal, prompts: list[Any], options: Record
) -> tuple[int, dict[int, str]]:
    """Returns the count of new tokens, and why each row failed that did."""
    waiting = iter([index for index in range(len(prompts)) if index not in journal.done])
    running: dict[concurrent.futures.Future[Group], int] = {}
    failures: dict[int, str] = {}
    tokens, began = 0, time.monotonic()
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("prompts, {task.fields[rate]:.0f} tokens a second,"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(prompts), completed=len(journal.done), rate=0)
        while True:
            for index in itertools.islice(
                waiting, max(1, IN_FLIGHT // options["n"]) - len(running)
            ):
                # A seed of its own, or equal prompts would get equal rollouts.
                seed = None if options["seed"] is None else options["seed"] * 2**32 + index
                try:
                    running[graph.submit(prompts[index], **options | {"seed": seed})] = index
                except InvalidRequest as error:
                    failures[index] = str(error)
            if not running:
                return tokens, failures
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                index = running.pop(future)
                try:
                    rollouts = _rollouts(future.result(), options["version"], prompts[index])
                except InvalidRequest as error:
                    hint = "; or pass --raw" if "no chat template" in str(error) else ""
                    failures[index] = f"{error}{hint}"
                    continue
                journal.add(index, rollouts)
                tokens += sum(len(rollout["token_ids"]) for rollout in rollouts)
            bar.update(task, completed=len(journal.done), rate=tokens / (time.monotonic() - began))


def _rollouts(group: Group, version: int, prompt: Any) -> list[Record]:
    records = []
    for sample, rollout in enumerate(group.rollouts):
        if rollout.finish_reason not in ("stop", "length"):
            raise InvalidRequest(f"a rollout ended with {rollout.error or rollout.finish_reason}")
        own = {name: getattr(rollout, name) for name in COLUMNS if hasattr(rollout, name)}
        shared = {"version": version, "prompt_token_ids": group.prompt_token_ids}
        records.append({"asked": _digest(prompt), "sample": sample, **own, **shared})
    return records


def _digest(prompt: Any) -> str:
    return hashlib.sha256(json.dumps(prompt, default=str).encode()).hexdigest()[:16]


def _records(rows: list[files.Row], journal: Journal) -> Iterator[Record]:
    for row, rollouts in journal.in_order():
        for rollout in rollouts:
            rollout["row"] = row
            yield rows[row].fields | {PREFIX + name: rollout[name] for name in COLUMNS}


def _write(output: Path, records: Iterator[Record]) -> None:
    draft = output.with_name(f".{output.name}.draft")
    try:
        if output.suffix.lower() == ".parquet":
            _write_parquet(draft, list(records))
        else:
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                for record in records:
                    print(json.dumps(record, ensure_ascii=False, default=str), file=file)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def _write_parquet(path: Path, records: list[Record]) -> None:
    import pyarrow.parquet  # slow

    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        try:
            columns[name] = pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):  # mixed types
            err.print(plain(f"The column {name!r} has mixed types, and is written as JSON"))
            columns[name] = pyarrow.array([json.dumps(value, default=str) for value in values])
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
