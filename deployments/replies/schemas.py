"""What a tool's JSON schema says of a value, for formats that do not write values as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]
Schemas = Mapping[str, Json]
"""Each tool's parameters, by its name."""

_NOTES = frozenset({"title", "description", "default", "examples", "deprecated"})


def branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives that a schema allows, with its references and unions opened.

    Each has one `type`, or none if it allows any. An `enum` holds only values of that type.
    Raises ValueError or TypeError if the schema is not valid.
    """
    return [typed for branch in _opened(schema, root, set()) for typed in _by_type(branch)]


def _opened(schema: Any, root: Json, seen: set[str]) -> Iterator[Json]:
    if not isinstance(schema, dict):
        if schema is not False:
            yield {}
        return
    rest = {key: value for key, value in schema.items() if key not in _NOTES}
    if (reference := rest.pop("$ref", None)) is not None:
        inner = [] if reference in seen else [_resolved(reference, root)]
        seen.add(reference)
    elif union := rest.pop("anyOf", None) or rest.pop("oneOf", None):
        inner = union
    elif parts := rest.pop("allOf", None):
        first, *others = parts
        inner = [first]
        rest |= {"allOf": others} if others else {}
    else:
        yield rest
        return
    for one in inner:
        for branch in _opened(one, root, seen):
            clashes = any(branch.get(key, value) != value for key, value in rest.items())
            both = {"allOf": [rest, *branch.get("allOf", ())]} if clashes else {}
            yield rest | branch | both


def _resolved(reference: Any, root: Json) -> Any:
    found: Any = {"#": root}
    for step in str(reference).split("/"):
        key = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(found, dict) or key not in found:
            raise ValueError(f"a $ref leads nowhere: there is no {key!r:.80}")
        found = found[key]
    return found


def _by_type(schema: Json) -> Iterator[Json]:
    if schema.pop("nullable", False):  # as transformers marks an optional value
        yield {"type": "null"}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "enum" in schema:
        by_type: dict[str, list[Any]] = {}
        for value in schema["enum"]:
            by_type.setdefault(_TYPES[type(value)], []).append(value)
        yield from ({"type": kind, "enum": values} for kind, values in by_type.items())
        return
    implied = "object" if "properties" in schema else "array" if "items" in schema else None
    kinds = schema.get("type", implied)
    if kinds is None:
        yield schema
        return
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        yield schema | {"type": kind}


_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPES |= {type(None): "null", list: "array", dict: "object"}
