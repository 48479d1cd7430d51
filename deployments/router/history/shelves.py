"""The history in memory. Each kind of entry has a shelf of its own, so none crowds out another."""

import contextlib
import functools
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from weights.history.api import Row

T = TypeVar("T")


@functools.cache
def _json(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Shelf(Generic[T]):
    """Owns at most `limit` entries, and knows which of them are not on disk yet."""

    def __init__(self, name: str, kind: type[T], limit: int) -> None:
        self.name = name
        self.limit = limit
        self._kind: Any = kind
        self._entries: OrderedDict[str, tuple[float, T]] = OrderedDict()  # in the order of change
        self._unsaved: dict[str, None] = {}  # keys

    def get(self, key: str) -> T | None:
        return self._entries[key][1] if key in self._entries else None

    def put(self, key: str, entry: T, changed_at: float | None = None) -> T | None:
        """Add an entry, or say that it has changed. Returns the one that fell off, if one did."""
        self._entries[key] = time.time() if changed_at is None else changed_at, entry
        self._entries.move_to_end(key)
        self._unsaved[key] = None
        if len(self._entries) <= self.limit:
            return None
        oldest, (_, fallen) = self._entries.popitem(last=False)
        self._unsaved.pop(oldest, None)
        return fallen

    def changed_since(self, since: float) -> list[T]:
        """The one that changed last comes last."""
        newest = itertools.takewhile(lambda one: one[0] >= since, reversed(self._entries.values()))
        return [entry for _, entry in newest][::-1]

    def restore(self, row: Row) -> None:
        """Give it the newest row first. They all go before what it has had since the start."""
        if row.key not in self._entries and len(self._entries) < self.limit:
            with contextlib.suppress(ValueError):  # A damaged row is left out.
                self._entries[row.key] = row.changed_at, _json(self._kind).validate_json(row.data)
                self._entries.move_to_end(row.key, last=False)

    def take_unsaved(self) -> Iterator[Row]:
        keys, self._unsaved = self._unsaved, {}
        for key in sorted(keys, key=lambda key: self._entries[key][0]):
            changed_at, entry = self._entries[key]
            yield Row(self.name, key, changed_at, _json(self._kind).dump_json(entry))

    def mark_unsaved(self, keys: Iterable[str] | None = None) -> None:
        """Those of `keys` that it still has, or all."""
        wanted = self._entries if keys is None else filter(self._entries.__contains__, keys)
        self._unsaved |= dict.fromkeys(wanted)


class Shelves:
    """Owns the shelves, and turns them into rows and back."""

    def __init__(self) -> None:
        self._shelves: dict[str, Shelf[Any]] = {}

    def add(self, name: str, kind: type[T], limit: int) -> Shelf[T]:
        self._shelves[name] = shelf = Shelf(name, kind, limit)
        return shelf

    def restore(self, rows: list[Row]) -> None:
        for row in reversed(rows):
            if shelf := self._shelves.get(row.shelf):
                shelf.restore(row)

    def take_unsaved(self) -> tuple[list[Row], dict[str, int]]:
        """The rows to write, and the limits of their shelves."""
        rows = [row for shelf in self._shelves.values() for row in shelf.take_unsaved()]
        return rows, {row.shelf: self._shelves[row.shelf].limit for row in rows}

    def give_back(self, rows: list[Row]) -> None:
        """They were not written."""
        for row in rows:
            self._shelves[row.shelf].mark_unsaved([row.key])

    def mark_all_unsaved(self) -> None:
        for shelf in self._shelves.values():
            shelf.mark_unsaved()
