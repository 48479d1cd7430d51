"""Reads a file of prompts as people save them, or says which line is wrong and why."""

import codecs
import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
DELIMITERS = ",;\t|"
TITLE_ROWS = 20  # the most that may come before a table's header


@dataclass(frozen=True)
class Row:
    place: str  # for messages: "line 3"
    fields: dict[str, Any]


def read(path: Path, column: str | None) -> tuple[list[Row], str]:
    """The rows, and the name of the column that has the prompts."""
    data, suffix = path.read_bytes(), path.suffix.lower()
    wanted = (_plain(column),) if column else USUAL_COLUMNS
    try:
        if data.startswith(b"PAR1"):
            rows = _parquet(data)
        elif suffix in (".csv", ".tsv"):
            rows = _table(_decode(data), wanted)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            rows = _json(_decode(data))
        elif suffix in (".txt", ".text", ""):
            lines = enumerate(_lines(_decode(data)), 1)
            rows = [Row(f"line {n}", {"prompt": line.strip()}) for n, line in lines if line.strip()]
        else:
            raise ValueError("it must be .jsonl, .json, .csv, .tsv, .parquet or .txt")
        if not rows:
            raise ValueError("it has no prompts")
        return _with_one_spelling(rows, column, wanted)
    except ValueError as error:
        raise InvalidRequest(f"{path}: {error}") from None


def _plain(name: str) -> str:
    return name.strip().casefold()


def _with_one_spelling(
    rows: list[Row], column: str | None, wanted: tuple[str, ...]
) -> tuple[list[Row], str]:
    names = list(dict.fromkeys(name for row in rows for name in row.fields))
    found = [name for usual in wanted for name in names if _plain(name) == usual]
    if not found and column is None and len(names) == 1:
        found = names
    if not found:
        missing = f"there is no column {column!r}" if column else "no column has a usual name"
        raise ValueError(f"{missing}; pass --column with one of {', '.join(map(repr, names[:20]))}")
    name = column if column in names else found[0]
    assert name is not None
    if column is None and _plain(name) == "instruction" and "input" in map(_plain, names):
        raise ValueError("it has both instruction and input; join them, or choose with --column")
    for row in rows:
        other = next((key for key in row.fields if _plain(key) == _plain(name)), None)
        if name not in row.fields and other is not None:
            row.fields[name] = row.fields.pop(other)
        value = row.fields.get(name)
        if not (value.strip() if isinstance(value, str) else isinstance(value, list) and value):
            what = (
                "is empty"
                if value is None or isinstance(value, str | list)
                else f"is {value!r:.40}, not text"
            )
            raise ValueError(f"{row.place}: {name!r} {what}")
    return rows, name


def _decode(data: bytes) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("it is a spreadsheet or an archive: save it as CSV")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:  # which of the old encodings it is can only be guessed
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line}: it is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def _lines(text: str) -> list[str]:
    return [line.removeprefix("\ufeff") for line in text.split("\n")]  # files get joined


def _json(text: str) -> list[Row]:
    """One array, an object round one, or a value a line."""
    lines = [(n, line) for n, line in enumerate(_lines(text), 1) if line.strip()]
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if lines and error.msg != "Extra data" and not _is_json(lines[-1][1]):
            raise ValueError(f"line {error.lineno}: it is not JSON: {error.msg}") from None
        return [_row(f"line {n}", _json_line(n, line)) for n, line in lines]
    if isinstance(whole, dict) and not set(map(_plain, whole)) & set(USUAL_COLUMNS):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else whole
    if not isinstance(whole, list) or _is_chat(whole):
        return [_row(f"line {lines[0][0]}", whole)]
    return [_row(f"item {n}", item) for n, item in enumerate(whole, 1)]


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and all(
        isinstance(m, dict) and {"role", "content"} <= m.keys() for m in items
    )


def _json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number}: it is not JSON: {error.msg}") from None


def _row(place: str, value: Any) -> Row:
    return Row(place, value if isinstance(value, dict) else {"prompt": value})


def _parquet(data: bytes) -> list[Row]:
    import pyarrow.parquet  # slow

    try:
        records = pyarrow.parquet.read_table(pyarrow.BufferReader(data)).to_pylist()
    except OSError as error:
        raise ValueError(str(error)) from None
    return [Row(f"row {n}", record) for n, record in enumerate(records, 1)]


def _table(text: str, wanted: tuple[str, ...]) -> list[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    start, delimiter = _header(lines, wanted)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, end = [], start
    try:
        names = [name.strip() for name in next(reader, [])]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"line {start + 1}: two columns have the name {twice[0]!r}")
        end = start + reader.line_num
        for cells in reader:
            place, end = f"line {end + 1}", start + reader.line_num
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == names:
                continue
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{place}: it has {len(cells)} cells for {len(names)} columns; "
                    f"text with {delimiter!r} in it needs quotes"
                )
            pairs = enumerate(zip(names, [*cells, *[""] * len(names)], strict=False), 1)
            rows.append(Row(place, {n or f"column {i}": c for i, (n, c) in pairs if n or c}))
    except csv.Error as error:
        raise ValueError(f"line {end + 1}: its quotes do not pair up ({error})") from None
    return rows


def _header(lines: list[str], wanted: tuple[str, ...]) -> tuple[int, str]:
    """The line that names the prompt's column, and what divides it. A title may come before."""

    def cells(index: int, delimiter: str) -> list[str]:
        parts = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True), [])
        return [_plain(part) for part in parts if part.strip()]

    filled = [i for i, line in enumerate(lines) if line.strip(f"{DELIMITERS} \n")][:TITLE_ROWS]
    tries = [(i, d) for i in filled for d in DELIMITERS if not lines[i].lower().startswith("sep=")]
    named = [one for one in tries if not set(cells(*one)).isdisjoint(wanted)]
    if best := max(named, key=lambda one: len(cells(*one)), default=None):
        if len(cells(*best)) > 1 or best[1] in lines[best[0]]:
            return best
        return best[0], "\0"  # one column, whose text may well have commas
    first = [one for one in tries if one[0] == tries[0][0]]
    best = max(first, key=lambda one: len(cells(*one)), default=(0, ","))
    if first and len(cells(*best)) == 1:  # it may be a prompt, and not a header
        raise ValueError(
            f"line {best[0] + 1}: no column is named {wanted[0]!r}; add a header, or pass --column"
        )
    return best
