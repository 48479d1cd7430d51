"""/v1/chat/completions."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import Field
from starlette.responses import Response

from deployments import tool_formats
from deployments.backends.grammar import rule
from deployments.config import ToolFormatName
from deployments.ingress.common import routing
from deployments.ingress.common.bodies import Message, gather_template_variables, split, to_options
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import Candidate, positions, prompt_logprobs
from deployments.ingress.common.response_builder import ResponseBuilder
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai import forcing
from deployments.ingress.openai.body import CommonBody
from deployments.ingress.openai.parser import THINK, THINK_END, MessageParser
from deployments.ingress.responses import Json
from deployments.tool_formats import Schemas, ToolCall
from rollgraph.errors import InvalidRequest
from rollgraph.protocol import wire
from rollgraph.protocol.limits import MAX_MESSAGES
from rollgraph.protocol.options import CONSTRAINTS, Options, parse
from rollgraph.types import Rollout


class Body(CommonBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    tool_format: ToolFormatName | None = None
    reasoning_content: bool | None = None


async def answer(gateway: Gateway, fields: Json) -> Response:
    served = await gateway.served()
    settings = gateway.settings
    body, given = split(Body, fields)
    format_name = body.tool_format or settings.tool_format
    gather_template_variables(given, format_name)
    given = await routing.by_default(gateway, given) | given
    options = _options(body, given, served.model.name)
    vocabulary = served.vocabulary
    schemas = _schemas(options)
    format = tool_formats.pick(format_name, served.chat_template)
    blocks = format.blocks if schemas and body.tool_choice != "none" else ()
    asked = body.reasoning_content
    splits = settings.reasoning_content if asked is None else asked
    thinking = splits and await _starts_thinking(gateway, body, options)

    changes: Json = {}
    if forced := _forced(body, options, schemas):
        several = body.parallel_tool_calls and body.tool_choice == "required"
        calls = forcing.calls_rule(format, forced, several, vocabulary)
        changes["grammar"] = forcing.grammar(calls, thinking, vocabulary)
    elif thinking and (own := rule(options)):  # the constraint is on the answer, not the thought
        changes = dict.fromkeys(CONSTRAINTS) | {"grammar": forcing.grammar(own, True, vocabulary)}
    markers = [block.opening for block in blocks if block.closing] + [THINK_END] * thinking
    if any(vocabulary.added_id(marker) in vocabulary.special for marker in markers):
        changes["skip_special_tokens"] = False

    head = body.head("chatcmpl", given.get("model", served.model.name))
    head["object"] = "chat.completion.chunk" if body.stream else "chat.completion"
    parser = partial(MessageParser, thinking, blocks, schemas)
    try:
        final = parse(Options, dict(options) | changes) if changes else options
        names = head["id"], body.request_id
        call = SamplingCall(gateway, [body.messages], final, body, names=names)
        return await _Builder(call, head, body, parser).response()
    except InvalidRequest as error:
        if error.param != "grammar" or "grammar" not in changes:
            raise
        source = options.constraint or "tools"  # of the grammar, which the caller never saw
        raise InvalidRequest(str(error).replace("grammar", source, 1), source) from None


def _options(body: Body, given: Json, model: str) -> Options:
    if given.get("top_logprobs") and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs: true", "top_logprobs")
    if body.max_completion_tokens:
        given["max_tokens"] = body.max_completion_tokens
    given["tools"] = given.get("tools") or None  # some templates announce an empty list
    body.apply_format(given)
    return to_options(given, body, model)


def _schemas(options: Options) -> Schemas:
    schemas = {}
    for index, tool in enumerate(options.tools or []):
        match tool.get("function", tool):
            case {"name": str(name)} as function if re.fullmatch(r'[^"\\\s]+', name):
                schemas[name] = function.get("parameters") or {"additionalProperties": False}
                if isinstance(schemas[name], dict):
                    continue
        raise InvalidRequest(
            f"tools[{index}] must be a function, with a plain name and a schema for parameters",
            "tools",
        )
    return schemas


def _forced(body: Body, options: Options, schemas: Schemas) -> Schemas:
    """The tools of which one must be called, if any."""
    match body.tool_choice:
        case "auto" | "none":
            return {}
        case "required" if schemas:
            forced = schemas
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            forced = {name: schemas[name]}
        case _:
            raise InvalidRequest(
                "tool_choice must be none or auto; or required or a function, with it in tools",
                "tool_choice",
            )
    if options.constraint:
        raise InvalidRequest("tool_choice: the output has a constraint already", "tool_choice")
    return forced


async def _starts_thinking(gateway: Gateway, body: Body, options: Options) -> bool:
    """The prompt's end tells, since a template opens or closes the thought itself."""
    if options.decoding in ("thinkdeeper", "autothink"):
        return True
    prompt = await gateway.call(wire.TOKENIZE, wire.TokenizeRequest(body.messages, options))
    vocabulary = (await gateway.served()).vocabulary
    variables = gateway.settings.chat_template_kwargs | (options.chat_template_kwargs or {})
    if variables.get("continue_final_message"):
        begun = str(body.messages[-1].get("content"))
        return THINK in begun and THINK_END not in begun
    if (end := vocabulary.text(prompt[-8:]).rstrip()).endswith((THINK, THINK_END)):
        return end.endswith(THINK)
    return bool(variables.get("enable_thinking", True))


class _Builder(ResponseBuilder):
    announces_choices = True  # the openai client's stream helper fails if they start out of order

    def __init__(
        self, call: SamplingCall, head: Json, body: Body, parser: Callable[[], MessageParser]
    ) -> None:
        super().__init__(call, head, body.streaming)
        self._body = body
        self._parsers: defaultdict[int, MessageParser] = defaultdict(parser)  # by choice

    def _opening(self) -> Json:
        opening: Json = {}
        if self._body.return_token_ids:
            opening["prompt_token_ids"] = self._call.prompts[0]
        if self._call.scores:
            opening["prompt_logprobs"] = prompt_logprobs(self._call, 0)
        return opening

    def _content(self, index: int, rollout: Rollout, first: bool) -> Json:
        body, message = self._body, self._message(index, rollout, first)
        content: Json = {"delta" if body.stream else "message": message, "logprobs": None}
        if rollout.confidence is not None:  # where optillm has it
            message["logprobs"] = {"confidence_score": rollout.confidence}
        if body.logprobs:
            places = positions(rollout.token_ids, rollout, self._call.options.top_logprobs)
            entries = [
                {**self._entry(token), "top_logprobs": [self._entry(one) for one in top]}
                for token, top in places
            ]
            content["logprobs"] = {"content": entries}
        if body.return_token_ids:
            content["token_ids"] = rollout.token_ids
        if rollout.finish_reason == "stop" and self._parsers[index].calls:
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, index: int, rollout: Rollout, first: bool) -> Json:
        body, parser = self._body, self._parsers[index]
        earlier = parser.calls
        parts = parser.feed(rollout.text, last=rollout.finish_reason is not None)
        message: Json = {"content": parts.content}
        if first:
            message = {"role": "assistant", "content": self._echo() + parts.content}
        if parts.reasoning:  # under DeepSeek's name and vLLM's
            message["reasoning_content"] = message["reasoning"] = parts.reasoning
        numbered = enumerate(parts.calls, earlier)
        calls = [self._tool_call(n, c) for n, c in numbered if body.parallel_tool_calls or not n]
        if calls:
            message["tool_calls"] = calls
            if not (body.stream or message["content"]):
                message["content"] = None
        return message

    def _echo(self) -> str:
        """As in vLLM: the last message, if the reply goes on with it."""
        last = self._body.messages[-1]
        if not self._body.echo or last["role"] != "assistant":
            return ""
        return text if isinstance(text := last.get("content"), str) else ""

    def _tool_call(self, number: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        whole = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        return {"index": number, **whole} if self._body.stream else whole

    def _entry(self, one: Candidate) -> Json:
        name = self._body.token_name(self._call.vocabulary, one.token_id)
        data = list(self._call.vocabulary.token_bytes(one.token_id))
        return {"token": name, "logprob": one.logprob, "bytes": data}
