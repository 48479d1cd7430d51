"""/v1/chat/completions."""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from deployments.config import ToolFormatName
from deployments.ingress.common import routing
from deployments.ingress.common.bodies import Message, gather_template_variables, split, to_options
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import prompt_logprobs
from deployments.ingress.common.reply_plan import MessageParser, ToolCall, plan_reply
from deployments.ingress.common.response_builder import ResponseBuilder
from deployments.ingress.common.translation import Translation
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai.body import CommonBody
from deployments.ingress.responses import Json
from rollgraph.errors import InvalidRequest
from rollgraph.protocol import wire
from rollgraph.protocol.limits import MAX_MESSAGES
from rollgraph.protocol.options import Options
from rollgraph.types import Rollout


class Body(CommonBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    tool_format: ToolFormatName | None = None
    reasoning_content: bool | Literal["auto"] | None = None


async def answer(
    gateway: Gateway, fields: Json, translation: Translation | None = None
) -> Response:
    served = await gateway.served()
    body, given = split(Body, fields)
    gather_template_variables(given, body.tool_format or gateway.settings.tool_format)
    given = await routing.by_default(gateway, given) | given
    options = _options(body, given, served.model.name)
    plan = await plan_reply(
        gateway,
        body.messages,
        options,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_content=body.reasoning_content,
    )
    prefix = translation.id_prefix if translation else "chatcmpl"
    head = body.head(prefix, given.get("model", served.model.name))
    head["object"] = "chat.completion.chunk" if body.stream else "chat.completion"
    with plan.naming_errors():
        names = head["id"], body.request_id
        call = SamplingCall(
            gateway,
            [body.messages],
            plan.options,
            body,
            names=names,
            shows_one_call=not body.parallel_tool_calls,
        )
        return await _Builder(call, head, body, plan.parser).response(translation)


async def count_tokens(gateway: Gateway, fields: Json) -> int:
    """The length of the prompt that `answer` would sample from."""
    body, given = split(Body, fields)
    gather_template_variables(given, body.tool_format or gateway.settings.tool_format)
    options = _options(body, given, (await gateway.served()).model.name)
    return len(await gateway.call(wire.TOKENIZE, wire.TokenizeRequest(body.messages, options)))


def _options(body: Body, given: Json, model: str) -> Options:
    if given.get("top_logprobs") and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs: true", "top_logprobs")
    if body.max_completion_tokens:
        given["max_tokens"] = body.max_completion_tokens
    given["tools"] = given.get("tools") or None  # some templates announce an empty list
    body.apply_format(given)
    return to_options(given, body, model)


class _Builder(ResponseBuilder):
    announces_choices = True  # the openai client's stream helper fails if they start out of order

    def __init__(
        self, call: SamplingCall, head: Json, body: Body, parser: Callable[[], MessageParser]
    ) -> None:
        super().__init__(call, head, body.streaming)
        self._body = body
        self._parsers: defaultdict[int, MessageParser] = defaultdict(parser)  # by choice
        self._spellings: dict[int, tuple[str, tuple[int, ...]]] = {}  # a token's name and bytes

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
            content["logprobs"] = {"content": self._entries(rollout)}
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

    def _entries(self, rollout: Rollout) -> list[Json]:
        """A trainer asks for one for every token, so this is most of what its reply costs."""
        entries = self._listed(rollout.token_ids, rollout.logprobs)
        tops = zip(rollout.top_token_ids or (), rollout.top_logprobs or (), strict=True)
        for entry in entries:
            entry["top_logprobs"] = self._listed(*top) if (top := next(tops, None)) else ()
        return entries

    def _listed(self, token_ids: list[int], logprobs: list[float]) -> list[Json]:
        vocabulary, spellings = self._call.vocabulary, self._spellings
        for token_id in set(token_ids).difference(spellings):
            name = self._body.token_name(vocabulary, token_id)
            spellings[token_id] = name, tuple(vocabulary.token_bytes(token_id))
        pairs = zip(map(spellings.__getitem__, token_ids), logprobs, strict=True)
        return [{"token": name, "logprob": value, "bytes": data} for (name, data), value in pairs]
