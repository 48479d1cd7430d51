"""Finds how a chat template takes tool calls, by rendering one and reading it back."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from deployments.replies.formats import FORMATS, ToolFormat
from deployments.replies.parser import MessageParser
from deployments.replies.readers import ToolCall
from deployments.replies.thoughts import Thought
from rollgraph.errors import InvalidRequest

Message = dict[str, Any]


@dataclass(frozen=True)
class CallStyle:
    """What a template needs of a history, so that it drops no call and no result."""

    format: str | None = None  # None: we cannot read the calls that it writes
    string_arguments: bool = False
    calls_in_content: bool = False
    results_as_user: bool = False
    one_call: bool = False  # in a message

    def adapt(self, messages: list[Message], format: ToolFormat) -> list[Message]:
        adapted: list[Message] = []
        after_result = False
        for message in messages:
            if self.format == "mistral_list":
                message = _with_short_ids(message)
            is_result = self.results_as_user and message["role"] == "tool"
            if is_result:
                content = _joined("<tool_response>", message["content"], "</tool_response>")
                if after_result:  # roles may have to alternate
                    content = _joined(adapted.pop()["content"], content)
                message = {"role": "user", "content": content}
            elif "tool_calls" in message:
                message = self._with_calls(message, format)
            adapted.append(message)
            after_result = is_result
        return adapted

    def _with_calls(self, message: Message, format: ToolFormat) -> Message:
        calls = message["tool_calls"]
        if self.calls_in_content:
            written = format.write(_name_and_arguments(call, format) for call in calls)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": _joined(message["content"], written)}
        if self.one_call and len(calls) > 1:
            raise InvalidRequest("the chat template takes one call in a message", "messages")
        if self.string_arguments:
            return message | {"tool_calls": [_with_string_arguments(call) for call in calls]}
        return message


def _joined(*contents: Any) -> Any:
    """A content is text, or a list of parts if it has an image."""
    if all(isinstance(one, str) for one in contents):
        return "\n".join(filter(None, contents))
    lists = [[{"type": "text", "text": one}] if isinstance(one, str) else one for one in contents]
    return [part for parts in lists for part in parts]


def _with_short_ids(message: Message) -> Message:
    """Mistral's older templates refuse an id unless it is nine letters and digits."""

    def short(id: object) -> str:
        is_short = re.fullmatch("[A-Za-z0-9]{9}", text := str(id))
        return text if is_short else hashlib.sha256(text.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _name_and_arguments(call: Any, format: ToolFormat) -> ToolCall:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}} if (
            isinstance(arguments, dict) or not format.members
        ):
            return ToolCall(name, arguments)
    raise InvalidRequest("each of tool_calls needs a function's name and arguments", "messages")


def _with_string_arguments(call: Any) -> Any:
    function = call["function"]
    if not isinstance(arguments := function["arguments"], str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


_CALL = ToolCall("probe_weather", {"city": "Oslo", "days": 2})
_SECOND = ToolCall("probe_second", {})
_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": _CALL.name, "description": "Forecasts", "parameters": _SCHEMA},
    }
]
_ID = "abcdefghi"  # of a length that every template takes
_QUESTION, _ANSWER, _RESULT = "probe_question", "probe_answer", "probe_result"

Render = Callable[[list[Message], CallStyle, bool], str]
"""Renders messages with `TOOLS`, in a style, with or without a generation prompt."""


def find_style(render: Render, template: str, shows_tools: bool, thought: Thought) -> CallStyle:
    probe = _Probe(render, thought)
    if not probe.renders:  # it may need variables that only requests give, so leave chats as sent
        return CallStyle()
    style = probe.own_style()
    if style is None:
        # It writes no calls. If it shows no tools either, we describe them, in a common format.
        signed = (name for name, format in FORMATS.items() if format.sign in template)
        name = next(signed, None if shows_tools else "qwen")
        style = CallStyle(name, calls_in_content=True)
        if name and not probe.reads(probe.reply(style, _CALL), name):
            style = replace(style, format=None)
    result = {"role": "tool", "tool_call_id": _ID, "name": _CALL.name, "content": _RESULT}
    return replace(
        style,
        results_as_user=_RESULT not in probe.text(style, [_asking(_CALL), result], True),
        one_call=_SECOND.name not in probe.reply(style, _CALL, _SECOND),
    )


def _asking(*calls: ToolCall) -> Message:
    listed = [{"id": _ID, "type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed}


class _Probe:
    def __init__(self, render: Render, thought: Thought) -> None:
        self._render, self._thought = render, thought
        self._prompt = self.text(CallStyle(), [], True)
        answered = self.text(CallStyle(), [{"role": "assistant", "content": _ANSWER}], False)
        self.renders = bool(answered)
        self._end_of_turn = answered.partition(_ANSWER)[2]

    def text(self, style: CallStyle, messages: list[Message], prompts: bool) -> str:
        """What follows the user's question. It is empty if the template refuses the messages."""
        with contextlib.suppress(Exception):  # a template may raise anything
            text = self._render([{"role": "user", "content": _QUESTION}, *messages], style, prompts)
            return text.partition(_QUESTION)[2]
        return ""

    def reply(self, style: CallStyle, *calls: ToolCall) -> str:
        """The calls, as a model would have sampled them."""
        text = self.text(style, [_asking(*calls)], False)
        return text.removeprefix(self._prompt).removesuffix(self._end_of_turn)

    def reads(self, reply: str, name: str) -> bool:
        parser = MessageParser(FORMATS[name].blocks, {_CALL.name: _SCHEMA}, self._thought)
        return parser.feed(reply, last=True).calls == [_CALL]

    def own_style(self) -> CallStyle | None:
        """None if the template writes no calls by itself."""
        unread = None
        for style in CallStyle(), CallStyle(string_arguments=True):
            reply = self.reply(style, _CALL)
            if names := [name for name in FORMATS if self.reads(reply, name)]:
                # Formats that read alike differ in what they write, and so in what they force.
                exact = (name for name in names if FORMATS[name].write([_CALL]) in reply)
                return replace(style, format=next(exact, names[-1]))
            if _CALL.name in reply:
                unread = unread or style
        return unread
