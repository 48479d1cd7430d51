"""A request of the Messages API, and the request for chat that it stands for."""

import json
from typing import Any, Literal

from pydantic import Field

from deployments.ingress.common.translation import function_call, function_tool, unsupported
from deployments.ingress.responses import Json
from rollgraph.protocol.limits import MAX_MESSAGES
from rollgraph.protocol.options import Strict

NAMES = {"stop": "stop_sequences", "json_schema": "output_config"}


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None  # a target, as it is for Anthropic. `max_tokens` is the limit.
    display: Literal["summarized"] | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _OutputConfig(Strict):
    effort: str | None = None
    format: dict[str, Any] | None = None

    def required_schema(self) -> Json | None:
        match self.format:
            case None:
                return None
            case {"type": "json_schema", "schema": dict() as schema}:
                return schema
        unsupported("output_config.format", self.format, "json_schema with a schema")


class Body(Strict):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | list[Any] = ""
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    tools: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    stream: bool = False
    cache_control: dict[str, Any] | None = None  # a hint: every prefix is cached

    def for_chat(self) -> Json:
        messages = _said("system", "system", self.system) if self.system else []
        for index, message in enumerate(self.messages):
            place = f"messages[{index}]"
            if message.role == "assistant":
                messages.append(_assistant(place, message.content))
            else:
                messages += _said(place, message.role, message.content)
        return {
            "messages": messages,
            "continue_final_message": self.messages[-1].role == "assistant" or None,
            "stop": self.stop_sequences,
            "tools": [_tool(f"tools[{i}]", tool) for i, tool in enumerate(self.tools)],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": self.output_config.effort,
            "json_schema": self.output_config.required_schema(),
            "stream": self.stream,
        }


def _said(place: str, role: str, content: str | list[Any]) -> list[Json]:
    """In chat, each result of a tool is a message of its own."""
    if isinstance(content, str) or not content:
        return [{"role": role, "content": content}]
    messages: list[Json] = []
    for block in content:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)} if role == "user":
                result = block.get("content") or ""
                if isinstance(result, list):
                    result = [_part(place, part) for part in result]
                messages.append({"role": "tool", "tool_call_id": id, "content": result})
            case _:
                if not messages or messages[-1]["role"] != role:
                    messages.append({"role": role, "content": []})
                messages[-1]["content"].append(_part(place, block))
    return messages


def _part(place: str, block: Any) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    unsupported(place, block, "text, an image as base64 or a URL, or a whole tool_result")


def _assistant(place: str, content: str | list[Any]) -> Json:
    if isinstance(content, str):
        return {"role": "assistant", "content": content}
    texts, thoughts, calls = [], [], []
    for block in content:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict() as input}:
                calls.append(function_call(id, name, json.dumps(input, ensure_ascii=False)))
            case _:
                unsupported(place, block, "a whole block of text, thinking or tool_use")
    message: Json = {"role": "assistant", "content": "".join(texts)}
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def _tool(place: str, tool: Json) -> Json:
    for key in ("defer_loading", "input_examples"):
        if tool.get(key):
            unsupported(place, key, "a tool without it")
    match tool:
        case {"name": str(name), "input_schema": schema} if tool.get("type") in (None, "custom"):
            return function_tool(name, tool.get("description"), schema)
    unsupported(place, tool, "a tool with a name and an input_schema, which the caller runs")
