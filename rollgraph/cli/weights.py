"""The commands that look at a running graph, or change its versions."""

import asyncio
import json
import operator
import os
import sys
from dataclasses import asdict
from pathlib import Path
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
    transport,
)
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.status import Status
from rollgraph.types import Verification, Version


def publish(
    folder: Annotated[Path, typer.Argument(help="A PEFT or mlx-lm adapter, or a checkpoint.")],
    policy: Policy = DEFAULT_POLICY,
    expect_latest: Annotated[
        int | None, typer.Option(help="Fail unless this is the latest.")
    ] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Publish an adapter or full weights as a policy's next version."""
    with client(url, policy) as graph:
        metadata = {"source": str(folder.resolve())}
        number = graph.publish(folder, metadata=metadata, expect_latest=expect_latest)
    _say_published(policy, number, as_json)


def rollback(
    version: Annotated[int, typer.Argument(help="The version to go back to; 0 is the base model.")],
    policy: Policy = DEFAULT_POLICY,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Publish an earlier version's weights under a new number."""
    with client(url, policy) as graph:
        _say_published(policy, graph.rollback(version), as_json)


def versions(
    policy: Policy = DEFAULT_POLICY, url: Url = DEFAULT_URL, as_json: AsJson = False
) -> None:
    """List a policy's stored versions."""
    with client(url, policy) as graph:
        found = graph.versions()
    if as_json:
        print_json(found)
    elif not found:
        print(f"{plain(policy)} has no versions, and serves the base model")
    else:
        print_table(("version", "digest", "pinned", "metadata"), map(_version_row, found))


def status(url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show pools, replicas, policies and the queue. Exits with 1 unless the graph is ready."""

    async def ask() -> Status:
        try:
            return await link.call(wire.STATUS, None)
        finally:
            await link.close()

    link = transport(url)
    now = asyncio.run(ask())
    if as_json:
        print_json(now)
    else:
        model = now.get("model", "rollgraph")
        print(plain(f"{model}: {now['state']}, {now.get('queued', 0)} queued"))
        notes = [pool["message"] for pool in now.get("pools", []) if pool["state"] != "ready"]
        notes += [f"{pause['policy'] or 'the graph'} is paused" for pause in now.get("paused", [])]
        notes += [
            f"{name} was restored: name a version, publish or roll back"
            for name in now.get("undecided", [])
        ]
        for note in notes or ([] if now["state"] == "ready" else [now["message"]]):
            print(plain(note))
        if "replicas" in now:
            head = "id", "backend", "device", "dtype", "state", "running"
            cells = operator.itemgetter(*head)
            rows = ([*cells(r), ", ".join(r["versions"])] for r in now["replicas"])
            print()
            print_table((*head, "versions"), rows)
            print()
            print_table(("policy", "latest"), now["policies"].items())
    if now["state"] != "ready":
        raise typer.Exit(1)


def verify(
    version: Annotated[int | None, typer.Argument(help="By default the latest.")] = None,
    policy: Policy = DEFAULT_POLICY,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Check every replica against a reference forward pass. Exits with 1 unless all are ok."""
    with client(url, policy) as graph:
        reports = graph.verify(version)
    if as_json:
        print_json([{**asdict(report), "ok": report.ok} for report in reports])
    else:
        head = "replica", "dtype", "version", "mean gap", "max gap", "verdict"
        print_table(head, map(_report_row, reports))
    if not all(report.ok for report in reports):
        raise typer.Exit(1)


def unpack(
    folder: Annotated[Path, typer.Argument(help="A version's folder under state_dir.")],
    out: Annotated[Path, typer.Argument(help="The folder to make.")],
) -> None:
    """Write a stored version of full weights as a checkpoint that transformers opens."""
    # -P keeps the working directory off the import path: it may have a weights.py of its own.
    module = [sys.executable, "-P", "-m", "weights.checkpoint"]
    os.execv(sys.executable, [*module, str(folder), str(out)])


def _version_row(version: Version) -> tuple[object, ...]:
    note = version.error or json.dumps(version.metadata)
    return version.number, version.digest[:12], "yes" if version.pinned else "", note


def _report_row(report: Verification) -> tuple[object, ...]:
    gaps = ("" if gap is None else f"{gap:.1e}" for gap in (report.mean_gap, report.max_gap))
    return report.replica, report.dtype, report.version, *gaps, report.error or report.verdict


def _say_published(policy: str, number: int, as_json: bool) -> None:
    if as_json:
        print_json({"policy": policy, "version": number})
    else:
        print(f"published version {number} of {plain(policy)}")
