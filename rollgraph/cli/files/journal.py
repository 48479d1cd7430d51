"""Finished rows, kept beside the output until all are done, so that a run can go on."""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollgraph.errors import InvalidRequest

Record = dict[str, Any]


class Journal:
    """JSON Lines: a header, then `[row, its rollouts]` as each finishes."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequest(f"another run is writing {output}") from None
        self.header: Record | None = None
        self.done: dict[int, int] = {}  # a row's place in the file
        self._file.seek(0)
        end = 0
        for line in self._file:
            try:
                entry = json.loads(line) if line.endswith(b"\n") else None
            except ValueError:
                entry = None
            if entry is None:  # a crash cut it short
                break
            if self.header is None:
                self.header = entry
            else:
                self.done[entry[0]] = end
            end += len(line)
        self._file.truncate(end)

    def begin(self, header: Record) -> None:
        self._file.truncate(0)
        self.header, self.done = header, {}
        self._append(header)

    def add(self, row: int, rollouts: list[Record]) -> None:
        self.done[row] = self._append([row, rollouts])

    def in_order(self) -> Iterator[tuple[int, list[Record]]]:
        for row, place in sorted(self.done.items()):
            self._file.seek(place)
            yield row, json.loads(self._file.readline())[1]

    def close(self, finished: bool) -> None:
        if finished or not self.done:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _append(self, entry: object) -> int:
        place = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
        return place
