"""Reads steering vectors from a file, or from a data set on the hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from deployments.decoders.steering import KEY_CHARACTERS, KEY_TOKENS, Vectors, backwards

FORMATS = (".parquet", ".jsonl", ".json")


def read_vectors(source: str, width: int, encode: Callable[[str], list[int]]) -> Vectors:
    """`source` is an absolute path or a hub id. Any mistake is a ValueError or an OSError."""
    files = [Path(source)] if Path(source).is_absolute() else _first_split(source)
    contexts, directions, patterns, deltas = [], [], [], []
    for number, row in enumerate((row for file in files for row in _rows(file)), 1):
        try:
            context, vector = row["pivot_context"], row["steering_vector"]
            vector = np.array(json.loads(vector) if isinstance(vector, str) else vector, np.float64)
            patterns.append(str(row["reasoning_pattern"]))
            deltas.append(float(row.get("prob_delta") or 0))
        except KeyError as error:
            raise ValueError(f"row {number} has no {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"row {number}: {error}") from None
        if not (isinstance(context, str) and context):
            raise ValueError(f"row {number}: pivot_context must be text")
        if vector.shape != (width,):
            raise ValueError(
                f"row {number} has {vector.size} values, and the model's width is {width}"
            )
        if not 0 < (length := np.linalg.norm(vector)) < np.inf or not np.isfinite(deltas[-1]):
            raise ValueError(f"row {number} has a vector of zeros, or a value that is not finite")
        contexts.append(context)
        directions.append(vector / length)
    if not contexts:
        raise ValueError("it has no rows")
    tokens = backwards([encode(context) for context in contexts], KEY_TOKENS)
    endings = [list(map(ord, context[-KEY_CHARACTERS:])) for context in contexts]
    characters = backwards(endings, KEY_CHARACTERS)
    return Vectors(tokens, characters, np.array(directions, np.float32), patterns, deltas)


def _first_split(name: str) -> list[Path]:
    """Its files of one format: those of `train`, if it has splits."""
    from huggingface_hub import snapshot_download

    patterns = [f"*{suffix}" for suffix in FORMATS]
    folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
    for pattern in patterns:
        if files := sorted(
            f for f in folder.rglob(pattern) if not f.stem.startswith("dataset_info")
        ):
            return [file for file in files if "train" in str(file.relative_to(folder))] or files
    raise ValueError(f"it has no {' or '.join(FORMATS)} file")


def _rows(file: Path) -> list[Any]:
    if file.suffix == ".parquet":
        from pyarrow import parquet

        return list(parquet.read_table(file).to_pylist())
    text = file.read_text("utf-8-sig")
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    return [json.loads(line) for line in text.split("\n") if line.strip()]
