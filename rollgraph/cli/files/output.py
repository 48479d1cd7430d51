"""Writes each rollout beside the columns of its prompt's row."""

import base64
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollgraph.cli.common import err, plain
from rollgraph.cli.files.journal import Record
from rollgraph.cli.files.rows import PromptFile
from rollgraph.errors import InvalidRequest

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
BATCH = 4096  # rollouts in memory, and in a row group of a Parquet file


class Output:
    """The file of rollouts. Whatever would keep it from being written is raised before sampling."""

    def __init__(self, path: Path, source: PromptFile) -> None:
        self._path = path
        self._draft = path.with_name(f".{path.name}.draft")
        self._rows = source.rows
        names = list(dict.fromkeys(name for row in source.rows for name in row.fields))
        if taken := set(names) & {PREFIX + name for name in COLUMNS}:
            raise InvalidRequest(
                f"{source.path} has a column {min(taken)!r}, which the output needs"
            )
        if path.is_dir():
            raise InvalidRequest(f"{path} is a folder: choose another name")
        try:
            self._table = _table(source, names) if path.suffix.lower() == ".parquet" else None
            self._write_draft(iter([dict.fromkeys(COLUMNS) | {"row": 0}]))
        except (ValueError, NotImplementedError) as error:
            raise InvalidRequest(f"{path} cannot hold the input's columns: {error}") from None
        finally:
            self._draft.unlink(missing_ok=True)

    def write(self, rollouts: Iterator[Record]) -> None:
        """`rollouts` come in the order of their rows. The file appears whole, or not at all."""
        try:
            self._write_draft(rollouts)
            self._draft.replace(self._path)
        finally:
            self._draft.unlink(missing_ok=True)

    def _write_draft(self, rollouts: Iterator[Record]) -> None:
        if self._table is None:
            self._write_lines(rollouts)
        else:
            self._write_parquet(self._table, rollouts)

    def _write_lines(self, rollouts: Iterator[Record]) -> None:
        with self._draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for rollout in rollouts:
                own = {PREFIX + name: rollout[name] for name in COLUMNS}
                record = self._rows[rollout["row"]].fields | own
                print(json.dumps(record, ensure_ascii=False, default=_as_text), file=file)

    def _write_parquet(self, table: Any, rollouts: Iterator[Record]) -> None:
        import pyarrow as pa  # slow
        import pyarrow.parquet as pq

        types = {"text": pa.string(), "finish_reason": pa.string()}
        types |= dict.fromkeys(("row", "sample", "version"), pa.int64())
        types |= dict.fromkeys(("token_ids", "prompt_token_ids"), pa.list_(pa.int64()))
        types["logprobs"] = pa.list_(pa.float64())
        own = [pa.field(PREFIX + name, types[name]) for name in COLUMNS]
        with pq.ParquetWriter(self._draft, pa.schema([*table.schema, *own])) as writer:
            while batch := list(itertools.islice(rollouts, BATCH)):
                # `take` first joins all the chunks that it is given, so it gets only these rows.
                first = batch[0]["row"]
                rows = table.slice(first, batch[-1]["row"] - first + 1)
                rows = rows.take([rollout["row"] - first for rollout in batch])
                for name, field in zip(COLUMNS, own, strict=True):
                    values = [rollout[name] for rollout in batch]
                    rows = rows.append_column(field, pa.array(values, field.type))
                writer.write_table(rows)


def _table(source: PromptFile, names: list[str]) -> Any:
    """The input's columns, as an Arrow table."""
    import pyarrow  # slow

    from rollgraph.cli.files import parquet

    if source.table is not None:
        return source.table
    columns = {}
    for name in names:
        values = [row.fields.get(name) for row in source.rows]
        columns[name] = parquet.column_of(values)
        if columns[name] is None:
            err.print(plain(f"No type of Parquet fits the column {name!r}: it is written as JSON"))
            columns[name] = parquet.json_column_of(values)
    return pyarrow.table(columns)


def _as_text(value: object) -> str:
    """For the values of a Parquet file that JSON has no type for."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
