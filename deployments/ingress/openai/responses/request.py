"""A request of the Responses API, and the request for chat that it stands for."""

from typing import Any, Literal

from pydantic import Field

from deployments.ingress.common.bodies import StreamOptions
from deployments.ingress.common.translation import function_call, function_tool, unsupported
from deployments.ingress.responses import Json
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.limits import MAX_MESSAGES
from rollgraph.protocol.options import Strict

NAMES = {"messages": "input", "response_format": "text", "json_schema": "text"}

_LOGPROBS = "message.output_text.logprobs"
_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")


class _Reasoning(Strict):
    effort: str | None = None
    summary: str | None = None  # the reasoning itself is returned, and never a summary


class _Text(Strict):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint, which no template reads


class Body(Strict):
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    # Reasoning comes back as plain text, which serves a caller that asks for it encrypted.
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default_factory=list, fail_fast=True
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def for_chat(self) -> Json:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            "messages": system + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [_tool(f"tools[{i}]", tool) for i, tool in enumerate(self.tools)],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "enable_thinking": self.reasoning.effort and self.reasoning.effort != "none",
            "reasoning_effort": self.reasoning.effort,
            "response_format": _format(self.text.format),
            "logprobs": _LOGPROBS in self.include or None,
            "stream": self.stream,
        }


def refuse_stored_state(fields: Json) -> None:
    for key in _STORED_STATE:
        if fields.get(key):
            raise InvalidRequest(
                f"{key} is not supported, since the server stores no response or prompt: "
                "send the whole conversation in input, and wait for the reply",
                key,
            )


def _messages(items: str | list[Any]) -> list[Json]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if len(items) > MAX_MESSAGES:
        raise InvalidRequest(f"input has more than {MAX_MESSAGES} items", "input")
    messages: list[Json] = []
    for index, item in enumerate(items):
        message = _message(f"input[{index}]", item)
        if messages and _is_same_turn(messages[-1], message):
            calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            messages[-1] |= message | ({"tool_calls": calls} if calls else {})
        else:
            messages.append(message)
    return messages


def _is_same_turn(earlier: Json, later: Json) -> bool:
    """One reply is several items: its reasoning, then its text, then each of its calls."""
    if not earlier["role"] == later["role"] == "assistant":
        return False
    return "tool_calls" in later or ("content" in later and "content" not in earlier)


def _message(place: str, item: Any) -> Json:
    match item:
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(a)}:
            return {"role": "assistant", "tool_calls": [function_call(id, name, a)]}
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            return {"role": "tool", "tool_call_id": id, "content": _content(place, output)}
        case {"type": "reasoning"}:
            parts = _content(place, item.get("content") or item.get("summary") or [])
            if isinstance(parts, list):
                text = "".join(part.get("text", "") for part in parts)
                return {"role": "assistant", "reasoning_content": text}
        case {"role": str(role), "content": content} if item.get("type") in (None, "message"):
            return {"role": role, "content": _content(place, content)}
    unsupported(place, item, "a whole message, reasoning, function_call or function_call_output")


def _content(place: str, content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        unsupported(place, content, "text, or a list of parts")
    return [_part(place, part) for part in content]


def _part(place: str, part: Any) -> Json:
    match part:
        case (
            {"type": "input_text" | "output_text", "text": str(text)}
            | {"type": "reasoning_text" | "summary_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    unsupported(place, part, "input_text, output_text, or input_image with an image_url")


def _tool(place: str, tool: Json) -> Json:
    match tool:
        case {"defer_loading": True}:
            unsupported(place, "defer_loading", "a tool that the model sees from the start")
        case {"type": "function", "name": str(name)}:
            return function_tool(name, tool.get("description"), tool.get("parameters"))
    unsupported(place, tool, "a function with a name, which the caller runs")


def _tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case str():
            return choice
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
    unsupported("tool_choice", choice, "none, auto, required, or a function with its name")


def _format(format: Json | None) -> Json | None:
    match format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "schema": dict() as schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    unsupported("text.format", format, "text, json_object, or json_schema with a schema")
