"""What the commands share: their options for the server, and how they print."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Annotated, Any, ParamSpec

import typer
from rich.console import Console
from rich.table import Table

from rollgraph.client.blocking import Client
from rollgraph.client.connect import ready_client
from rollgraph.errors import InvalidRequest, RollgraphError, Unavailable
from rollgraph.transport.http import ADMIN_KEY, API_KEY, HttpTransport

DEFAULT_URL = "http://127.0.0.1:8000"

P = ParamSpec("P")
Url = Annotated[str, typer.Option(envvar="ROLLGRAPH_URL", help="The server.")]
Policy = Annotated[str, typer.Option(help="A named line of versions.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# No markup: what is printed holds users' text.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def reporting(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (RollgraphError, OSError) as error:
            err.print(f"error: {plain(error)}", style="red")
            raise typer.Exit(1) from None

    return run


def transport(url: str) -> HttpTransport:
    url = url if "://" in url else f"http://{url}"
    if not re.fullmatch(r"https?://(\[[\w:.]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", url):
        raise InvalidRequest(f"--url must be like {DEFAULT_URL}, not {url!r}")
    return HttpTransport(url, os.environ.get(ADMIN_KEY) or os.environ.get(API_KEY))


def client(url: str, policy: str) -> Client:
    """It waits for a graph that is loading, but not for one that is not there."""

    def check(state: str, message: str) -> None:
        if state == "unreachable":
            raise Unavailable(f"{message}. Start one with `rollgraph serve`, or pass --url")

    return Client(ready_client(transport(url), None, policy, None, check))


def plain(value: object) -> str:
    """Text with nothing in it that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", "" if value is None else str(value))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=asdict))


def print_table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in head:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    out.print(table)
