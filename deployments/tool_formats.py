"""How each family of models writes a tool call: to read one, and to make it write one."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from deployments.config import ToolFormatName

VARIABLE = "rollgraph_tool_format"  # of the chat template: the format that the ingress will read

Json = dict[str, Any]
Schemas = Mapping[str, Json]
"""Each tool's parameters, by its name."""

# DeepSeek's markers have a full-width bar and a low block where others have | and _.
_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace("_", "\u2581")
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)


class ToolCall(NamedTuple):
    name: str
    arguments: Json


class Block(NamedTuple):
    """Text between two markers. `read` raises ValueError unless it holds whole calls."""

    opening: str
    closing: str | None  # None: it is the whole answer
    read: Callable[[str, Schemas], list[ToolCall]]


@dataclass(frozen=True)
class ToolFormat:
    blocks: tuple[Block, ...]
    call: tuple[str, ...]  # a forced call's pieces, with NAME and ARGUMENTS to fill in
    between: str | None  # several calls; None if there is only ever one
    around: tuple[str, str] = ("", "")

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Calls as the model writes them. Each is a name, and its arguments as JSON."""
        written = (
            "".join(arguments if p == "ARGUMENTS" else p.replace("NAME", name) for p in self.call)
            for name, arguments in calls
        )
        between = "\n" if self.between is None else self.between
        return self.around[0] + between.join(written) + self.around[1]

    def describe(self, tools: list[Json]) -> str:
        """What tells a model of its tools, if its chat template does not."""
        listed = "\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools)
        example = self.write([("<name>", "<a JSON object>")])
        return f"You can call these tools:\n{listed}\nTo call one, write:\n{example}"


def pick(name: ToolFormatName, chat_template: str) -> ToolFormat:
    """`auto` goes by the template, and else takes Qwen's, which many other models share."""
    if name == "auto" and _CALLS in chat_template:
        name = "deepseek_v3" if "```json" in chat_template else "deepseek_v31"
    elif name == "auto":
        llama = "<|start_header_id|>" in chat_template and "<tool_call>" not in chat_template
        name = "llama" if llama else "qwen"
    return FORMATS[name]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


def _call(name: Any, arguments: Any) -> ToolCall:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, arguments)


def _read_objects(text: str, schemas: Schemas) -> list[ToolCall]:
    """`{"name": ..., "parameters": ...}`, or several."""
    calls = []
    while text := text.lstrip(" \t\r\n;"):
        found, end = _JSON.raw_decode(text)
        if not isinstance(found, dict):
            raise ValueError("not a call")
        calls.append(_call(found.get("name"), found.get("arguments", found.get("parameters"))))
        text = text[end:]
    return calls


def _read_qwen(text: str, schemas: Schemas) -> list[ToolCall]:
    """JSON; or the tags of Qwen3-Coder and later, whose values have no type but the schema's."""
    if not (function := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.S)):
        return _read_objects(text, schemas)
    declared, arguments = schemas.get(function[1], {}).get("properties"), {}
    for key, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.S):
        arguments[key], own = value, declared.get(key) if isinstance(declared, dict) else None
        if isinstance(own, dict) and own.get("type") != "string":
            with contextlib.suppress(ValueError):  # its templates write Python's True and None
                spelled = {"True": "true", "False": "false", "None": "null"}.get(value, value)
                arguments[key] = _JSON.decode(spelled)
    return [ToolCall(function[1], arguments)]


def _read_deepseek(text: str, schemas: Schemas) -> list[ToolCall]:
    *items, rest = text.split(_CALL_END)
    if rest.strip():
        raise ValueError("a call is cut short")
    calls = []
    for item in items:
        name, _, arguments = item.strip().removeprefix(_CALL).partition(_SEP)
        if fenced := re.fullmatch(r"([^\n]+)\n```json\n(.*)```\s*", arguments, re.S):  # V3 and R1
            name, arguments = fenced.groups()
        calls.append(_call(name.strip(), arguments))
    return calls


def _read_fenced(text: str, schemas: Schemas) -> list[ToolCall]:
    """An answer may well hold JSON, so only a known tool's name makes it a call."""
    calls = _read_objects(text, schemas)
    return calls if all(call.name in schemas for call in calls) else []


_DEEPSEEK = Block(_CALLS, _CALLS_END, _read_deepseek), Block("```json", "```", _read_fenced)

FORMATS: dict[str, ToolFormat] = {
    "qwen": ToolFormat(
        (Block("<tool_call>", "</tool_call>", _read_qwen),),
        ("<tool_call>", '\n{"name": "NAME", "arguments": ', "ARGUMENTS", "}\n", "</tool_call>"),
        between="\n",
    ),
    "llama": ToolFormat(
        (
            Block("<|python_tag|>", None, _read_objects),
            Block("{", None, lambda text, schemas: _read_objects("{" + text, schemas)),
        ),
        ('{"name": "NAME", "parameters": ', "ARGUMENTS", "}"),
        between=None,
    ),
    "deepseek_v3": ToolFormat(
        _DEEPSEEK,
        (_CALL, "function", _SEP, "NAME\n```json\n", "ARGUMENTS", "\n```", _CALL_END),
        between="\n",
        around=(_CALLS, _CALLS_END),
    ),
    "deepseek_v31": ToolFormat(
        _DEEPSEEK,
        (_CALL, "NAME", _SEP, "ARGUMENTS", _CALL_END),
        between="",
        around=(_CALLS, _CALLS_END),
    ),
}
