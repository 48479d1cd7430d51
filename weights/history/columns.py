"""The format of a Parquet file of rollouts. docs/guides/history.md describes each column."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollgraph.protocol.history import RecordedRollout
from rollgraph.types import Span
from weights.history.api import RecordedGroup

FORMAT = {b"rollgraph.format": b"1"}

_IDS = pa.list_(pa.int32())
_NUMBERS = pa.list_(pa.float32())
_SPAN = {"version": pa.int64(), "start": pa.int32(), "end": pa.int32(), "replica": pa.string()}
SCHEMA = pa.schema(
    {
        "time": pa.timestamp("us", "UTC"),
        "policy": pa.string(),
        "version": pa.int64(),
        "call": pa.string(),
        "index": pa.int64(),
        "sample": pa.int32(),
        "prompt": pa.string(),
        "text": pa.string(),
        "length": pa.int32(),
        "finish_reason": pa.string(),
        "stop_reason": pa.string(),
        "error": pa.string(),
        "prompt_token_ids": _IDS,
        "token_ids": _IDS,
        "logprobs": _NUMBERS,
        "logprobs_mode": pa.string(),
        "options": pa.string(),
        "weight_versions": pa.list_(pa.struct(_SPAN)),
        "top_token_ids": pa.list_(_IDS),
        "top_logprobs": pa.list_(_NUMBERS),
        "ranks": _IDS,
        "sampling_mask": pa.list_(_IDS),
        "forced": pa.list_(pa.bool_()),
        "confidence": pa.float64(),
        "temperatures": pa.list_(pa.float64()),
        "logprob_offsets": _NUMBERS,
    },
    metadata=FORMAT,
)
_ARRAYS = ("prompt_token_ids", "token_ids", "logprobs")  # These come as numpy's.


def encode(groups: list[RecordedGroup]) -> memoryview:
    """The bytes of a file, with a row for each rollout."""
    rows = [group.shared | rollout for group in groups for rollout in group.rollouts]
    columns = [_column(field, [row.get(field.name) for row in rows]) for field in SCHEMA]
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(columns, schema=SCHEMA),
        sink,
        compression="zstd",
        use_dictionary=["policy", "prompt", "options"],
        write_statistics=["time", "policy", "version"],
        write_page_checksum=True,
    )
    return memoryview(sink.getvalue())


def count(file: Path) -> Counter[tuple[str, int]]:
    """Its rollouts by policy and version."""
    table = _read(file, ["policy", "version"])
    return Counter(zip(table["policy"].to_pylist(), table["version"].to_pylist(), strict=True))


def decode(file: Path, policy: str, version: int, part: slice) -> list[RecordedRollout]:
    """That part of its rollouts of one version."""
    table = _read(file, SCHEMA.names)
    keys = zip(table["policy"].to_pylist(), table["version"].to_pylist(), strict=True)
    places = [place for place, key in enumerate(keys) if key == (policy, version)]
    return [_rollout(row) for row in table.take(places[part]).to_pylist()]


def _column(field: Any, values: list[Any]) -> Any:
    if field.name in _ARRAYS:
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, np.concatenate(values), field.type)
    if field.type == pa.string():  # Arrow refuses a lone surrogate, which an error may quote.
        values = [value and value.encode(errors="replace") for value in values]
    return pa.array(values, field.type)


def _read(file: Path, names: list[str]) -> Any:
    """Raises `ValueError` or `OSError` if the file is damaged, or is of another format."""
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
            if not FORMAT.items() <= (parquet.metadata.metadata or {}).items():
                raise ValueError("it has a format that this rollgraph does not read")
            return parquet.read(names, use_threads=False)
    except pa.ArrowException as error:
        raise ValueError(str(error)) from None


def _rollout(row: dict[str, Any]) -> RecordedRollout:
    del row["length"]
    row["at"] = row.pop("time").timestamp()
    row["options"] = json.loads(row["options"])
    row["stop_reason"] = row["stop_reason"] and json.loads(row["stop_reason"])
    row["weight_versions"] = [Span(**span) for span in row["weight_versions"]]
    return RecordedRollout(**row)
