"""Turns Arrow's columns into plain values, and plain values into columns that Parquet can hold."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def read_table(path: Path) -> Any:
    try:
        with pq.ParquetFile(path) as file:
            table = file.read()
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from None
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two of its columns have the same name")
    # Arrow cannot repeat the rows of a view. The schema's metadata would not fit the output.
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for index, field in enumerate(table.schema):
        if pa.types.is_string_view(field.type) or pa.types.is_binary_view(field.type):
            table = table.set_column(index, field.name, table[index].cast(plain[field.type]))
    return table.replace_schema_metadata(None)


def records(table: Any) -> list[dict[str, Any]]:
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            readable = _readable(column.type)
            values = (column if readable == column.type else column.cast(readable)).to_pylist()
            decode = _decoder(column.type)
            columns.append(list(map(decode, values)) if decode else values)
        except (ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
            raise ValueError(f"the column {name!r} cannot be read: {error}") from None
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def column_of(values: list[Any]) -> Any | None:
    """A column that Parquet can store, or None if it has no type that keeps these values."""
    try:
        column = pa.array(values)
        pq.write_table(pa.table([column.slice(0, 1)], ["trial"]), pa.MockOutputStream())
    except (ValueError, OverflowError, RecursionError, pa.ArrowException):
        return None
    # Arrow gives every object in a column the keys of all the others.
    changed = pa.types.is_nested(column.type) and column.to_pylist() != values
    return None if changed else column


def json_column_of(values: list[Any]) -> Any:
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.json_())


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _readable(kind: Any) -> Any:
    """The type with text for its times in nanoseconds, which Python's classes cannot hold."""
    if getattr(kind, "unit", None) == "ns":
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_readable(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_readable(kind.key_type), _readable(kind.item_type))
    if _is_list(kind) and (item := _readable(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return kind


def _decoder(kind: Any) -> Callable[[Any], Any] | None:
    """What makes objects of a value's JSON texts and maps. None if the type has neither."""
    decode: Callable[[Any], Any]
    if isinstance(kind, pa.JsonType):
        decode = json.loads
    elif pa.types.is_map(kind) and kind.key_type in (pa.string(), pa.large_string()):
        of_item = _decoder(kind.item_type) or (lambda item: item)

        def decode(pairs: Any) -> Any:
            return {key: of_item(item) for key, item in pairs}
    elif _is_list(kind) and (of_element := _decoder(kind.value_type)):

        def decode(elements: Any) -> Any:
            return list(map(of_element, elements))
    elif pa.types.is_struct(kind) and (
        of_fields := {field.name: found for field in kind if (found := _decoder(field.type))}
    ):

        def decode(fields: Any) -> Any:
            return fields | {name: of_field(fields[name]) for name, of_field in of_fields.items()}
    else:
        return None
    return lambda value: None if value is None else decode(value)
