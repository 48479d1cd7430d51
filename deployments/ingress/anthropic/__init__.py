"""Anthropic's Messages API, as a translation to and from chat."""

from fastapi import APIRouter, Request, Response

from deployments.ingress.anthropic.reply import Reply
from deployments.ingress.anthropic.request import NAMES, Body
from deployments.ingress.common.bodies import request_schema, split, take_session
from deployments.ingress.common.translation import chat_fields, renaming
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai import chat
from deployments.ingress.responses import Json, json_response
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import Options


def routes(default: Gateway) -> APIRouter:
    api = APIRouter(prefix="/v1", tags=["anthropic"])

    async def read(request: Request) -> tuple[Gateway, Json]:
        """The model's gateway, and the request as one for chat."""
        fields = await default.json_object(request)
        if "thread" in fields:
            reason = "the server stores no message: send the whole conversation in messages"
            raise InvalidRequest(f"thread is not supported, since {reason}", "thread")
        body, extra = split(Body, take_session(request, fields) | fields)
        gateway = default.for_model(fields.get("model"))
        return gateway, chat_fields(gateway, body.for_chat(), extra)

    @api.post("/messages", openapi_extra=request_schema(Options, Body))
    async def create_message(request: Request) -> Response:
        gateway, fields = await read(request)
        reply = Reply(await gateway.max_model_len(), fields.get("max_tokens"))
        with renaming(NAMES):
            return await chat.answer(gateway, fields, reply)

    @api.post("/messages/count_tokens", openapi_extra=request_schema(Options, Body))
    async def count_tokens(request: Request) -> Response:
        gateway, fields = await read(request)
        with renaming(NAMES):
            return json_response({"input_tokens": await chat.count_tokens(gateway, fields)})

    return api
