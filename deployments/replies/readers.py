"""Reads the text between a call's markers. A reader raises ValueError unless all of it is calls.

transformers reads Python calls. Its readers of tags and of Gemma's objects will not do: the first
skips what it cannot match, so a broken call becomes another, and the second knows too few keys.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from deployments.replies.schemas import Json, Schemas, branches

JSON_STRING = r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)'  # it may be cut short, as may the next
PYTHON_STRING = JSON_STRING + "|" + JSON_STRING.replace('"', "'")
GEMMA_QUOTE = '<|"|>'

_PYTHON_CALLS = {"start_anchor_pattern": r"\A", "fields": {"all": {"content": "python-call-list"}}}


class ToolCall(NamedTuple):
    name: str
    arguments: Json


def _unique(pairs: Iterable[tuple[str, Any]]) -> Json:
    """A key that comes twice is the sign of two calls that ran together."""
    pairs = list(pairs)
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key comes twice")
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _call(name: Any, arguments: Any) -> ToolCall:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    # Python reads NaN and half of a surrogate pair, and no reply could carry them.
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return ToolCall(name, arguments)


def _match(pattern: str, text: str, start: int = 0) -> re.Match[str]:
    if not (found := re.compile(pattern, re.S).match(text, start)):
        raise ValueError("not a call")
    return found


def _each(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """The matches, which must have nothing but white space around them."""
    end, text = 0, text.rstrip()
    while end < len(text):
        yield (found := _match(r"\s*+" + pattern, text, end))
        end = found.end()


def objects(text: str, schemas: Schemas) -> list[ToolCall]:
    """`{"name": ..., "arguments": ...}`, or several."""
    calls = []
    while text := text.lstrip(" \t\r\n;"):
        found, end = _JSON.raw_decode(text)
        calls.append(_object_call(found))
        text = text[end:]
    return calls


def listed_objects(text: str, schemas: Schemas) -> list[ToolCall]:
    if not isinstance(found := _JSON.decode(text), list):
        raise ValueError("not a list of calls")
    return list(map(_object_call, found))


def _object_call(found: Any) -> ToolCall:
    if not isinstance(found, dict):
        raise ValueError("not a call")
    return _call(found.get("name"), found.get("arguments", found.get("parameters")))


def known_objects(text: str, schemas: Schemas) -> list[ToolCall]:
    """An answer may well hold JSON, so only a known tool's name makes it a call."""
    calls = objects(text, schemas)
    return calls if all(call.name in schemas for call in calls) else []


def named_json(head: str, tail: str, text: str, schemas: Schemas) -> list[ToolCall]:
    """Calls whose arguments are JSON. The pattern `head` has a group for the name."""
    calls, end = [], 0
    while end < len(text):
        found = _match(rf"\s*{head}\s*", text, end)
        arguments, end = _JSON.raw_decode(text, found.end())
        calls.append(_call(found[1].strip(), arguments))
        end = _match(rf"\s*{tail}\s*", text, end).end()
    return calls


def python(text: str, schemas: Schemas) -> list[ToolCall]:
    """`[f(a=1), g()]`. Some templates leave a line break in a string as it is."""

    def escaped(string: re.Match[str]) -> str:
        return string[0].replace("\n", "\\n").replace("\r", "\\r")

    text = re.sub(PYTHON_STRING, escaped, text, flags=re.S)
    from transformers.utils.chat_parsing import parse_response  # late, as in parser.py

    found = parse_response(text, _PYTHON_CALLS, prefix="").get("all", [])
    return [_call(call["name"], call["arguments"]) for call in found]


def python_lines(text: str, schemas: Schemas) -> list[ToolCall]:
    """The same calls with no list around them, each on a new line."""
    listed = re.sub(rf"({PYTHON_STRING})|\)\s*\n", lambda m: m[1] or "),", text.strip(), flags=re.S)
    return python(f"[{listed}]", schemas)


def gemma(text: str, schemas: Schemas) -> list[ToolCall]:
    """`call:f{a:1}`. It is JSON with bare keys and its own quotes. Some templates write None."""

    def as_json(found: re.Match[str]) -> str:
        if found["key"]:
            return json.dumps(found["key"].rstrip()) + ":"
        if found["string"] is not None:
            return json.dumps(found["string"])
        return "null" if found[0] == "None" else found[0]

    name, body = _match(r"\s*call:([^\s{]+)(.*)", text).groups()
    quote = re.escape(GEMMA_QUOTE)
    key = r'(?<=[{,])\s*+(?P<key>[^{}\[\],:<"]++):'
    parts = rf"{quote}(?P<string>.*?){quote}|{key}|{JSON_STRING}|None"
    return [_call(name, _JSON.decode(re.sub(parts, as_json, body, flags=re.S)))]


def qwen(text: str, schemas: Schemas) -> list[ToolCall]:
    """JSON, or the tags of Qwen3-Coder and later."""
    if not text.lstrip().startswith("<"):
        return objects(text, schemas)
    name, body = _match(r"\s*<function=([^>\n]+)>(.*)</function>\s*\Z", text).groups()
    tags = _each(rf"<parameter=([^>\n]+)>\n?({_without('<parameter=')})\n?</parameter>", body)
    return [_typed_call(name, tags, schemas)]


def glm(text: str, schemas: Schemas) -> list[ToolCall]:
    name, body = _match(r'\s*([^\s<{"(]+)(.*)', text).groups()
    value = _without("<arg_key>")
    tags = _each(rf"<arg_key>([^<]+)</arg_key>\s*<arg_value>({value})</arg_value>", body)
    return [_typed_call(name, tags, schemas)]


def dsml(prefix: str, text: str, schemas: Schemas) -> list[ToolCall]:
    """DeepSeek V4's tags, whose names start with `prefix`. Each says if its value is a string."""
    call, tag = f"{prefix}invoke", f"{prefix}parameter"
    parameter = rf'<{tag} name="([^"]+)" string="(true|false)">({_without(f"<{tag}")})</{tag}>'
    calls = []
    for found in _each(rf'<{call} name="([^"]+)">(.*?)</{call}>', text):
        tags = _each(parameter, found[2])
        pairs = [(t[1], t[3] if t[2] == "true" else _JSON.decode(t[3])) for t in tags]
        calls.append(_call(found[1], _unique(pairs)))
    return calls


def _without(opening: str) -> str:
    """A tag's value. If the next tag opens inside it, the model forgot to close it."""
    return rf"(?:(?!{opening}).)*?"


def _typed_call(name: str, tags: Iterable[re.Match[str]], schemas: Schemas) -> ToolCall:
    schema = schemas.get(name, {})
    return _call(name, _unique((tag[1], _typed(tag[2], tag[1], schema)) for tag in tags))


def _typed(text: str, key: str, root: Json) -> Any:
    """A tag's value has no type but the schema's. What may be a string stays one, except null."""
    try:
        allowed = [
            branch
            for own in branches(root, root)
            for branch in branches(
                own.get("properties", {}).get(key, own.get("additionalProperties")), root
            )
        ]
    except (ValueError, TypeError, AttributeError):  # only a forced call needs a valid schema
        return text
    strings = [branch for branch in allowed if branch.get("type", "string") == "string"]
    nullable = any(branch.get("type") == "null" for branch in allowed)
    if any(text in branch.get("enum", ()) for branch in strings):
        return text
    if text in ("null", "None") and nullable:
        return None
    if len(strings) == len(allowed) or any("enum" not in branch for branch in strings):
        return text
    with contextlib.suppress(ValueError):
        return _JSON.decode(text)
    with contextlib.suppress(ValueError):  # some templates write Python's values
        [(_, arguments)] = python(f"[f(value={text})]", {})
        [value] = arguments.values()
        return value
    return text
