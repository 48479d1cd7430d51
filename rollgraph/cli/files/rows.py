"""Reads a file of prompts into rows, or says which line is wrong and why."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webencodings  # type: ignore[import-untyped]

from rollgraph.cli.files import tables
from rollgraph.cli.files.tables import fold
from rollgraph.errors import InvalidRequest

USUAL_COLUMNS = (
    "prompt",
    "messages",
    "question",
    "problem",
    "instruction",
    "input",
    "query",
    "text",
)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "human", "model")
# Files that were joined have a byte-order mark at the start of each part.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # for messages: "line 3"
    fields: dict[str, Any]


@dataclass(frozen=True)
class PromptFile:
    """A file's rows as they are stored. The output carries them unchanged."""

    path: Path
    rows: list[Row]
    column: str  # the one that has the prompts
    table: Any = None  # a Parquet file's Arrow table, which knows the columns' exact types


def read(path: Path, column: str | None) -> PromptFile:
    suffix = path.suffix.lower()
    wanted = (fold(column),) if column else USUAL_COLUMNS
    table = None
    try:
        if suffix in (".parquet", ".pq"):
            from rollgraph.cli.files import parquet

            table = parquet.read_table(path)
            rows = [Row(f"row {n}", fields) for n, fields in enumerate(parquet.records(table), 1)]
        elif suffix in (".csv", ".tsv"):
            records = tables.records(_lines(path), wanted, suffix == ".tsv")
            rows = [Row(f"line {n}", fields) for n, fields in records]
        elif suffix in JSON_SUFFIXES:
            rows = _json_rows(_text(path), wanted, suffix == ".json")
        elif suffix in (".txt", ".text", ""):
            lines = enumerate((line.removeprefix("\ufeff").strip() for line in _lines(path)), 1)
            rows = [Row(f"line {n}", {"prompt": line}) for n, line in lines if line]
        else:
            raise ValueError("it must be .jsonl, .json, .csv, .tsv, .parquet or .txt")
        if not rows:
            raise ValueError("it has no prompts")
        return PromptFile(path, rows, _prompt_column(rows, column, wanted), table)
    except ValueError as error:
        raise InvalidRequest(f"{path}: {error}") from None


def _text(path: Path) -> str:
    """The file's text, with plain line ends. It is UTF-8, unless a byte-order mark says UTF-16."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: it is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line}: it has a NUL character; save the file as UTF-8 text")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def _lines(path: Path) -> list[str]:
    return _text(path).split("\n")  # `splitlines` would also cut at a form feed in a prompt


def _prompt_column(rows: list[Row], column: str | None, wanted: tuple[str, ...]) -> str:
    """Finds the prompts' column, and gives it one spelling in all the rows."""
    names = list(dict.fromkeys(name for row in rows for name in row.fields))
    found = [name for usual in wanted for name in names if fold(name) == usual]
    if not found and column is None and len(names) == 1:
        found = names
    if not found:
        raise ValueError(f"{rows[0].place}: {tables.no_column(wanted, names)}")
    name = column if column and column in names else found[0]
    if column is None and fold(name) == "instruction" and "input" in map(fold, names):
        raise ValueError("it has both instruction and input; join them, or choose with --column")
    spellings = [other for other in found if fold(other) == fold(name)]
    for row in rows:
        for other in spellings:
            if name not in row.fields and other in row.fields:
                row.fields[name] = row.fields.pop(other)
    return name


def _json_rows(text: str, wanted: tuple[str, ...], may_be_wrapped: bool) -> list[Row]:
    """A row for each value in the text, or for each item if it is one array of rows."""
    values = list(_json_values(text))
    if len(values) == 1:
        _, whole = values[0]
        items = _unwrapped(whole, wanted) if may_be_wrapped else whole
        if isinstance(items, list) and not _is_one_prompt(items, wanted):
            return [_row(f"item {n}", item) for n, item in enumerate(items, 1)]
    return [_row(f"line {n}", value) for n, value in values]


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value, with the line that it starts on."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        if end and "\n" not in gap[0]:
            line += text.count("\n", start, end)
            raise ValueError(f"line {line}: it is not JSON: there is more after the value")
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the parser notices a line that was cut only on a later one.
            place = line if start and end else error.lineno
            raise ValueError(f"line {place}: it is not JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line}: it is nested too deeply") from None
        yield line, value


def _names_column(value: Any, wanted: tuple[str, ...]) -> bool:
    return isinstance(value, dict) and any(fold(key) in wanted for key in value)


def _unwrapped(value: Any, wanted: tuple[str, ...]) -> Any:
    """The array in `{"data": [...]}`, if it is alone there or its rows name the column."""
    if not isinstance(value, dict) or _names_column(value, wanted):
        return value
    arrays = [
        array
        for array in value.values()
        if isinstance(array, list)
        and (len(value) == 1 or any(_names_column(item, wanted) for item in array))
    ]
    return arrays[0] if len(arrays) == 1 else value


def _is_one_prompt(items: list[Any], wanted: tuple[str, ...]) -> bool:
    """Whether an array holds token ids or messages, and not rows."""
    return bool(items) and all(
        type(item) is int
        or (
            isinstance(item, dict) and item.get("role") in ROLES and not _names_column(item, wanted)
        )
        for item in items
    )


def _row(place: str, value: Any) -> Row:
    return Row(place, value if isinstance(value, dict) else {"prompt": value})
