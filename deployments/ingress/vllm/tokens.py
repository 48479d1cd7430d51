"""Tokens in, tokens out: /inference/v1/generate, and the routes of the tokenizer."""

import uuid
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, WithJsonSchema

from deployments.ingress.common import routing
from deployments.ingress.common.bodies import (
    Message,
    StreamOptions,
    VllmExtras,
    VllmSamplingParams,
    gather_template_variables,
    request_schema,
    schema,
    split,
    take_session,
    to_options,
)
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import Candidate, positions, prompt_logprobs
from deployments.ingress.common.response_builder import ResponseBuilder
from deployments.ingress.gateway import Gateway, without_nulls
from deployments.ingress.responses import Json, json_response
from rollgraph.arrays import Array
from rollgraph.errors import InvalidRequest
from rollgraph.protocol import wire
from rollgraph.protocol.limits import MAX_MESSAGES
from rollgraph.protocol.options import Name, Options, Strict, parse
from rollgraph.types import Rollout


class _SamplingParams(VllmSamplingParams):
    return_token_ids: bool = False  # prime-rl sends the body's field here


_PARAMS = schema(Options, _SamplingParams, without=("top_logprobs",))


class _Generate(Strict):
    token_ids: list[StrictInt] = Field(min_length=1, fail_fast=True)
    sampling_params: Annotated[Json, WithJsonSchema(_PARAMS)] = Field(default_factory=dict)
    model: str | None = None
    request_id: Name | None = None
    cache_salt: str | None = None
    priority: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False  # of the prompt
    output_mode: Literal["tokens", "text"] = "tokens"


class _Tokenize(Strict):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _Detokenize(Strict):
    model: str | None = None
    tokens: list[StrictInt] = Field(fail_fast=True)


def routes(default: Gateway) -> APIRouter:
    api = APIRouter()

    async def read(request: Request) -> tuple[Gateway, Json]:
        fields = await default.json_object(request)
        return default.for_model(fields.get("model")), fields

    @api.post("/inference/v1/generate", openapi_extra=request_schema(_Generate))
    async def generate_tokens(request: Request) -> Response:
        gateway, fields = await read(request)
        served, session = await gateway.served(), take_session(request, fields)
        body, rest = split(_Generate, fields)
        parse(Strict, rest)  # refuses whatever is left
        params, given = split(_SamplingParams, without_nulls(body.sampling_params))
        if params.return_token_ids:
            body = body.model_copy(update={"return_token_ids": True})
        outer = {"model": body.model, "cache_salt": body.cache_salt, "priority": body.priority}
        given |= without_nulls({**outer, "top_logprobs": params.logprobs})
        given = await routing.by_default(gateway, given) | given
        options = to_options(session | given, params, served.model.name)
        if gateway.settings.return_sampling_mask and "sampling_mask" not in given:
            options = options.model_copy(update={"sampling_mask": options.truncates})
        id = body.request_id or uuid.uuid4().hex
        call = SamplingCall(gateway, [body.token_ids], options, params, names=[id])
        head = {"request_id": id, "model": body.model or served.model.name}
        return await _Builder(call, head, body, params.logprobs).response()

    @api.post("/tokenize", openapi_extra=request_schema(_Tokenize))
    async def tokenize(request: Request) -> Response:
        gateway, fields = await read(request)
        served = await gateway.served()
        if "messages" in fields:
            gather_template_variables(fields, gateway.settings.tool_format)
        body = parse(_Tokenize, fields)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("send either prompt or messages", "prompt")
        given = body.model_dump(include=set(Options.model_fields), exclude_none=True)
        options = to_options(given, VllmExtras(), served.model.name)
        prompt = body.messages or body.prompt or ""
        ids = await gateway.call(wire.TOKENIZE, wire.TokenizeRequest(prompt, options))
        pieces = [served.vocabulary.piece(id) for id in ids] if body.return_token_strs else None
        reply = {"count": len(ids), "max_model_len": await gateway.max_model_len()}
        return json_response({**reply, "tokens": ids, "token_strs": pieces})

    @api.post("/detokenize", openapi_extra=request_schema(_Detokenize))
    async def detokenize(request: Request) -> Response:
        gateway, fields = await read(request)
        body = parse(_Detokenize, fields)
        message = wire.DetokenizeRequest(body.tokens, Options(skip_special_tokens=False))
        return json_response({"prompt": await gateway.call(wire.DETOKENIZE, message)})

    @api.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        served = await default.served()
        info = {"eos_token": None, **served.model.special_tokens}
        return json_response({**info, "chat_template": served.chat_template or None})

    return api


class _Builder(ResponseBuilder):
    def __init__(self, call: SamplingCall, head: Json, body: _Generate, top: int | None) -> None:
        head["output_mode"] = body.output_mode
        super().__init__(call, head, body.stream_options if body.stream else None)
        self._body = body
        self._top = top

    def _opening(self) -> Json:
        call = self._call
        return {
            "prompt_token_ids": call.prompts[0] if self._body.return_token_ids else None,
            "prompt_logprobs": prompt_logprobs(call, 0) if call.scores else None,
        }

    def _routed_experts(self, whole: Array, start: int) -> Json:
        return routing.as_object(whole, start)

    def _content(self, index: int, rollout: Rollout, first: bool) -> Json:
        content: Json = {"token_ids": rollout.token_ids, "logprobs": None}
        content["sampling_mask"] = (
            (rollout.sampling_mask or []) if self._call.options.sampling_mask else None
        )
        if self._body.output_mode == "text":
            content["text"] = rollout.text
        if self._top is not None:
            entries = []
            for place in positions(rollout.token_ids, rollout, self._top):
                top = [_entry(one) for one in place.candidates[: max(1, self._top)]]  # as vLLM cuts
                entries.append({**_entry(place.token), "top_logprobs": top})
            content["logprobs"] = {"content": entries}
        return content


def _entry(one: Candidate) -> Json:
    """vLLM 0.32 replaced `token` by `token_id`, and each has clients that need it."""
    return {"token": f"token_id:{one.token_id}", **one._asdict()}
