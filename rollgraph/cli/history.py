"""The commands that read the record of a run."""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from rollgraph.cli.common import (
    DEFAULT_URL,
    AsJson,
    Policy,
    Url,
    client,
    plain,
    print_json,
    print_table,
)
from rollgraph.protocol.history import Event, RecordedRollout, VersionStats
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.summary import CallRecord

SHOWN = 20  # rollouts, unless `--limit` or `--json` is given

Model = Annotated[str | None, typer.Option(help="One of the config's models.")]


def history(
    limit: Annotated[int, typer.Option(min=1, help="Rows of each table.")] = 10,
    model: Model = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Show the latest versions' figures, why the latest calls took their time, and events."""
    with client(url, DEFAULT_POLICY) as graph:
        found = graph.history(model=model)
    if as_json:
        return print_json(found)
    figures = "rollouts", "length", "logprob", "cut off", "failed"
    print_table(("time", "version", "kind", *figures), map(_version_row, found.versions[-limit:]))
    print()
    print_table(("time", "rollouts", "call"), map(_call_row, found.calls[-limit:]))
    print()
    print_table(("time", "event"), map(_event_row, found.events[-limit:]))


def rollouts(
    version: Annotated[
        int | None, typer.Option(min=0, help="By default the last that was recorded.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {SHOWN}, and all with --json.")
    ] = None,
    policy: Policy = DEFAULT_POLICY,
    model: Model = None,
    url: Url = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Print what a version said. The config must have record_rollouts."""
    shown = limit or SHOWN
    with client(url, policy) as graph:
        # One more than is shown tells whether there are more.
        found = graph.rollouts(version, limit=limit if as_json else shown + 1, model=model)
    if as_json:
        for rollout in found:
            print(json.dumps(asdict(rollout)))
    elif found:
        _print_rollouts(found[:shown])
        if len(found) > shown:
            print("There are more: raise --limit, or pass --json.")
    else:
        whose = policy if version is None else f"version {version} of {policy}"
        print(f"{plain(whose)} has no recorded rollouts")


def _print_rollouts(found: list[RecordedRollout]) -> None:
    """A group's prompt stands once, above its rollouts."""
    group = None
    for one in found:
        if group != (group := (one.call, one.index, one.at)):
            print(f"=== version {one.version}, {_time(one.at)}, prompt {one.index} of {one.call}")
            print(plain(one.prompt))
        print(f"--- rollout {one.sample}: {len(one.token_ids):,} tokens, {one.finish_reason}")
        print(plain(one.text), end="\n\n")


def _version_row(stats: VersionStats) -> tuple[object, ...]:
    return (
        _time(stats.at),
        f"{stats.policy}@{stats.version}",
        stats.kind if stats.rollback_of is None else f"rollback to {stats.rollback_of}",
        f"{stats.rollouts:,}",
        None if stats.mean_length is None else f"{stats.mean_length:,.0f}",
        None if stats.mean_logprob is None else f"{stats.mean_logprob:.3f}",
        f"{stats.cut_off_share:.0%}",
        f"{stats.failed_share:.0%}",
    )


def _call_row(call: CallRecord) -> tuple[object, ...]:
    return _time(call.summary.began_at), f"{call.summary.rollouts:,}", call.summary


def _event_row(event: Event) -> tuple[object, ...]:
    return _time(event.at), event.message + (f" ({event.count:,} times)" * (event.count > 1))


def _time(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))
