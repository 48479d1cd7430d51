"""Undoes what Arrow does to tools and tool calls, in Parquet and in files that it exported.

Arrow has one type for each place in a column. So every object there gains the keys of all
the others, as nulls, and an integer can become a float.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

Place = tuple[str | None, ...]  # the keys that lead to a value; None stands for a list's items


class Padding:
    """Knows the places in a column that look as Arrow leaves them."""

    def __init__(self, column: Iterable[Any]) -> None:
        self._uneven: set[Place] = set()  # objects differ in their keys here, so none is padded
        self._kinds: dict[Place, set[str]] = defaultdict(set)
        keys: dict[Place, list[str]] = {}
        for place, value in _walk(column):
            self._kinds[place].add(_kind(value))
            if isinstance(value, dict) and keys.setdefault(place, list(value)) != list(value):
                self._uneven.add(place)

    @property
    def shows(self) -> bool:
        """Whether some null in a column of tools looks like padding."""
        return any(
            "null" in kinds
            and (len(kinds) > 1 or place[-2:-1] == ("properties",))
            and not any(place[:end] in self._uneven for end in range(len(place)))
            for place, kinds in self._kinds.items()
        )

    def remove(self, value: Any, schema: Any = None, place: Place = ()) -> Any:
        """`value` as it was written. Its JSON schema, if it has one, settles doubts."""
        schema = schema if isinstance(schema, dict) else {}
        if place in self._uneven:
            return value
        if isinstance(value, list):
            return [
                self.remove(item, schema.get("items", schema), (*place, None)) for item in value
            ]
        if isinstance(value, dict):
            return {
                key: self.remove(item, _schema_of(key, value, schema), (*place, key))
                for key, item in value.items()
                if item is not None or self._was_written(key, value, schema, place)
            }
        if isinstance(value, float) and value.is_integer():
            return self._whole_number(value, schema, place)
        return value

    def _was_written(self, key: str, parent: Any, schema: Any, place: Place) -> bool:
        """Whether a null is the author's own."""
        always_null = self._kinds[(*place, key)] == {"null"}
        if "arguments" not in place:
            is_keyword = key in ("default", "const") and place[-1:] != ("properties",)
            return is_keyword and (always_null or _allows(parent, "null"))
        if always_null:  # some call wrote it, though that row may since have been filtered out
            if not schema:
                raise ValueError(
                    f"has a null for the argument {key!r}, which Arrow also gives to a call "
                    "without it; store each cell as JSON text"
                )
            if _allows(_schema_of(key, {}, schema), "null"):
                return True
        return key in (schema.get("required") or ())

    def _whole_number(self, number: float, schema: Any, place: Place) -> float:
        kinds = self._kinds[place]
        if "integer" in kinds or not kinds & {"fraction", "null"}:
            return number  # nothing here could have made a float of an integer
        if _allows(schema, "integer") and not _allows(schema, "number"):
            return int(number)
        name = ".".join(filter(None, place))
        raise ValueError(
            f"has {number} for {name!r}, which Arrow also makes of {int(number)}; "
            "store each cell as JSON text"
        )


def encoded_key(column: Iterable[Any]) -> str | None:
    """A key whose values are all JSON texts of several types, as `datasets` stores mixed ones."""
    types: dict[Place, set[type | None]] = defaultdict(set)
    for place, value in _walk(column):
        if place and isinstance(value, str) and None not in types[place]:
            try:
                types[place].add(type(json.loads(value)))
            except (ValueError, RecursionError):
                types[place].add(None)
    for place, found in types.items():
        if None not in found and len(found) > 1 and found & {str, list, dict}:
            return ".".join(filter(None, place))
    return None


def _walk(column: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    """Every value in the column, at any depth."""
    for top in column:
        waiting: list[tuple[Place, Any]] = [((), top)]
        while waiting:
            place, value = waiting.pop()
            yield place, value
            if isinstance(value, dict):
                waiting += [((*place, key), item) for key, item in value.items()]
            elif isinstance(value, list):
                waiting += [((*place, None), item) for item in value]


def _kind(value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        return "fraction"
    return "null" if value is None else "integer" if isinstance(value, int) else "other"


def _schema_of(key: str, parent: dict[str, Any], schema: dict[str, Any]) -> Any:
    """The schema of `parent[key]`. Inside a tool, the parent is the schema of its own bounds."""
    if key in ("default", "const", "enum", "minimum", "maximum") and "type" in parent:
        return parent
    properties = schema.get("properties")
    return properties.get(key) if isinstance(properties, dict) else None


def _allows(schema: Any, kind: str) -> bool:
    choices = schema.get("anyOf") if isinstance(schema, dict) else None
    for choice in [schema, *(choices if isinstance(choices, list) else [])]:
        types = choice.get("type") if isinstance(choice, dict) else None
        if kind in (types if isinstance(types, list) else [types]):
            return True
    return False
