"""The table of tool call formats. Reading, writing and forcing a call all follow it."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from deployments.replies import readers
from deployments.replies.readers import GEMMA_QUOTE, JSON_STRING, PYTHON_STRING, ToolCall
from deployments.replies.schemas import Json, Schemas
from rollgraph.errors import InvalidRequest

VARIABLE = "rollgraph_tool_format"  # of the chat template: the format that a request names


@dataclass(frozen=True)
class Block:
    """Text that may be calls."""

    opening: str  # a pattern
    closing: str | None  # None: it goes on to the end of the reply
    read: Callable[[str, Schemas], list[ToolCall]]
    quoted: str = JSON_STRING  # a pattern for values, in which `closing` closes nothing
    needs_closing: bool = False  # since the start of a call would read as a whole one


@dataclass(frozen=True)
class Members:
    """How arguments are written, if they are not one JSON object."""

    member: str  # with KEY and VALUE to fill in
    between: str
    values: Literal["text", "json", "python", "gemma"]  # "text" is JSON, with strings left bare
    string_member: str | None = None  # if a string has a tag of its own
    python_too: bool = False  # some templates of the format write True, None and 'text'

    def write(self, arguments: Json) -> str:
        pairs = sorted(arguments.items()) if self.values == "gemma" else arguments.items()
        return self.between.join(
            fill(self.member_for(isinstance(value, str)), KEY=key, VALUE=self.write_value(value))
            for key, value in pairs
        )

    def member_for(self, string: bool) -> str:
        return self.string_member if string and self.string_member else self.member

    def write_value(self, value: Any) -> str:
        match self.values, value:
            case "text", str():
                return str(value)
            case "python", bool() | None:
                return str(value)
            case "gemma", str():
                return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
            case "gemma", list():
                return f"[{','.join(map(self.write_value, value))}]"
            case "gemma", dict():
                return f"{{{self.write(value)}}}"
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ToolFormat:
    sign: str  # a template that writes no calls, but has this text, is for a model of this format
    blocks: tuple[Block, ...]
    call: str  # with NAME and ARGUMENTS to fill in
    between: str | None  # several calls; None if there is only ever one
    around: tuple[str, str] = ("", "")
    members: Members | None = None
    lead: str = ""  # white space that the model may write first
    sampled_call: str | None = None  # how the model writes a call, if its template differs
    other_opening: str | None = None  # that some models write, in place of `around[0]`
    names: str = "(?s).+"  # a pattern for the names of tools and parameters that it can spell

    def write(self, calls: Iterable[ToolCall]) -> str:
        arguments = self.members.write if self.members else partial(json.dumps, ensure_ascii=False)
        written = (fill(self.call, NAME=c.name, ARGUMENTS=arguments(c.arguments)) for c in calls)
        between = "\n" if self.between is None else self.between
        return self.around[0] + between.join(written) + self.around[1]

    def describe(self, tools: list[Json]) -> str:
        """What tells a model of its tools, if its chat template does not."""
        listed = "\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools)
        example = self.write([ToolCall("<name>", {"<parameter>": "<value>"})])
        example = example.replace('{"<parameter>": "<value>"}', "<a JSON object>")
        return f"You can call these tools:\n{listed}\nTo call one, write:\n{example}"


def fill(text: str, **values: str) -> str:
    """In one pass, since a value may hold the name of another."""
    return re.sub("|".join(values), lambda found: values[found[0]], text)


def choose(asked: object, detected: str | None) -> ToolFormat:
    """The format for a value of `tool_format`. `qwen` covers both of Qwen's."""
    if asked == "auto" or (asked, detected) == ("qwen", "qwen_tags"):
        if detected is None:
            raise InvalidRequest(
                "tools: the chat template writes calls in a format that cannot be read back. "
                "If the model writes a known one, name it in tool_format",
                "tools",
            )
        return FORMATS[detected]
    if not (isinstance(asked, str) and asked in FORMATS):
        raise InvalidRequest(f"tool_format: there is no {asked!r:.80}", "tool_format")
    return FORMATS[asked]


def _at_start(marker: str) -> str:
    """A pattern for a marker that counts only as the first thing in an answer."""
    return rf"{re.escape(marker)}(?<=(?:\A|</think>)\s*{re.escape(marker)})"


def _from_to(opening: str, closing: str) -> str:
    """A pattern for a value between markers. It may be cut short."""
    return rf"{re.escape(opening)}.*?(?:{re.escape(closing)}|\Z)"


_QWEN = ToolFormat(
    "<tool_call>",
    (
        Block(
            "<tool_call>",
            "</tool_call>",
            readers.qwen,
            quoted=f"{JSON_STRING}|{_from_to('<parameter=', '</parameter>')}",
        ),
    ),
    '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    between="\n",
)

_GLM = ToolFormat(
    "<arg_key>",
    (
        Block(
            "<tool_call>",
            "</tool_call>",
            readers.glm,
            quoted=_from_to("<arg_value>", "</arg_value>"),
            needs_closing=True,
        ),
    ),
    "<tool_call>NAMEARGUMENTS</tool_call>",
    between="",
    members=Members("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", "", "text"),
    names=r'[^<{"(]+',
)

# DeepSeek's markers have a full-width bar and a low block where others have | and _.
_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace("_", "\u2581")
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)
_DEEPSEEK_HEAD = rf"(?:{_CALL})?(?:function{_SEP}(?=[^\n]+\n```))?([^\n<]+)(?:{_SEP}|\n```json)"
_DEEPSEEK = ToolFormat(
    _CALLS,
    (
        Block(
            _CALLS, _CALLS_END, partial(readers.named_json, _DEEPSEEK_HEAD, rf"`*\s*{_CALL_END}")
        ),
        Block("```json", "```", readers.known_objects),
    ),
    f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_CALL_END}",
    between="\n",
    around=(_CALLS, _CALLS_END),
)


def _dsml(space: str, calls: str) -> ToolFormat:
    prefix = f"\uff5cDSML\uff5c{space}"
    opening, closing, tag = f"<{prefix}{calls}>", f"</{prefix}{calls}>", f"{prefix}parameter"
    member = f'<{tag} name="KEY" string="false">VALUE</{tag}>'
    quoted = _from_to(f"<{tag}", f"</{tag}>")
    return ToolFormat(
        opening,
        (Block(opening, closing, partial(readers.dsml, prefix), quoted),),
        f'<{prefix}invoke name="NAME">\nARGUMENTS\n</{prefix}invoke>',
        between="\n",
        around=(f"{opening}\n", f"\n{closing}"),
        members=Members(member, "\n", "text", string_member=member.replace("false", "true")),
        lead="\n\n",
        names='[^"]+',
    )


_PYTHON_NAME = r"(?a)[A-Za-z_]\w*(?:[-.]\w+)*"

# A template is searched for their signs in this order.
FORMATS: dict[str, ToolFormat] = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": replace(_DEEPSEEK, call=f"{_CALL}NAME{_SEP}ARGUMENTS{_CALL_END}", between=""),
    "deepseek_v4": _dsml("", "tool_calls"),
    "deepseek_v41": _dsml(" ", "calls"),
    "gemma4": ToolFormat(
        "<|tool_call>",
        (
            Block(
                r"<\|tool_call>", "<tool_call|>", readers.gemma, _from_to(GEMMA_QUOTE, GEMMA_QUOTE)
            ),
        ),
        "<|tool_call>call:NAME{ARGUMENTS}<tool_call|>",
        between="",
        members=Members("KEY:VALUE", ",", "gemma"),
        names=r'[^{}\[\],:<"]+',
    ),
    "glm45": replace(
        _GLM,
        call="<tool_call>NAME\nARGUMENTS</tool_call>",
        between="\n",
        members=Members("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n", "", "text"),
        lead="\n",
    ),
    "glm47": _GLM,
    "gpt_oss": ToolFormat(
        "<|call|>",
        (
            Block(
                r"(?:<\|channel\|>\w+)? to=functions\.",
                "<|call|>",
                partial(readers.named_json, r"([^\s<]+)[^{]*?<\|message\|>", ""),
            ),
        ),
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS<|call|>",
        between=None,
        sampled_call="<|channel|>commentary to=functions.NAME <|constrain|>json"
        "<|message|>ARGUMENTS<|call|>",
    ),
    "lfm2": ToolFormat(
        "List of tools: ",
        (Block(r"<\|tool_call_start\|>", "<|tool_call_end|>", readers.python, PYTHON_STRING),),
        "NAME(ARGUMENTS)",
        between=", ",
        around=("<|tool_call_start|>[", "]<|tool_call_end|>"),
        members=Members("KEY=VALUE", ", ", "python", python_too=True),
        names=_PYTHON_NAME,
    ),
    "mistral": ToolFormat(
        "[ARGS]",
        (
            Block(
                r"\[TOOL_CALLS\]",
                None,
                partial(readers.named_json, r"(?:\[TOOL_CALLS\])?([^\[]+)\[ARGS\]", ""),
            ),
        ),
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        between="",
    ),
    "mistral_list": ToolFormat(
        "[TOOL_CALLS]",
        (Block(r"\[TOOL_CALLS\]", None, readers.listed_objects),),
        '{"name": "NAME", "arguments": ARGUMENTS}',
        between=", ",
        around=("[TOOL_CALLS][", "]"),
        other_opening="[TOOL_CALLS] [",  # with a sentencepiece tokenizer
    ),
    "olmo3": ToolFormat(
        "<function_calls>",
        (Block("<function_calls>", "</function_calls>", readers.python_lines, PYTHON_STRING),),
        "NAME(ARGUMENTS)",
        between="\n",
        around=("<function_calls>", "</function_calls>"),
        members=Members("KEY=VALUE", ", ", "json"),
        names=_PYTHON_NAME,
    ),
    "qwen_tags": replace(
        _QWEN,
        sign="<function=",
        call="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        members=Members("<parameter=KEY>\nVALUE\n</parameter>\n", "", "text", python_too=True),
        names=r"[^>\n]+",
    ),
    "qwen": _QWEN,
    "llama": ToolFormat(
        "<|start_header_id|>",
        (
            Block(_at_start("<|python_tag|>"), None, readers.objects),
            Block(_at_start("{"), None, lambda text, schemas: readers.objects("{" + text, schemas)),
        ),
        '{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
    ),
}
