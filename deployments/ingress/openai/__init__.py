"""OpenAI's completions, chat completions and model list, with vLLM's additions for RL."""

import contextlib

from fastapi import APIRouter, Request, Response

from deployments.ingress.common.bodies import request_schema, take_session
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai import chat, completions
from deployments.ingress.responses import Json, json_response
from rollgraph.errors import Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(prefix="/v1", tags=["openai"])

    @api.post(
        "/completions",
        openapi_extra=request_schema(Options, completions.Body, without=("top_logprobs",)),
    )
    async def create_completion(request: Request) -> Response:
        body = await gateway.json_object(request)
        body = take_session(request, body) | body
        return await completions.answer(gateway.for_model(body.get("model")), body)

    @api.post("/chat/completions", openapi_extra=request_schema(Options, chat.Body))
    async def create_chat_completion(request: Request) -> Response:
        body = await gateway.json_object(request)
        body = take_session(request, body) | body
        return await chat.answer(gateway.for_model(body.get("model")), body)

    @api.get("/models")
    async def list_models() -> Response:
        cards = await _cards(gateway)
        for other in gateway.listed.values():
            with contextlib.suppress(Unavailable):  # one that cannot start hides no other
                # Only the default model's policies are listed as models.
                cards += (await _cards(other))[:1]
        return json_response({"object": "list", "data": cards})

    return api


async def _cards(gateway: Gateway) -> list[Json]:
    model, status = (await gateway.served()).model, await gateway.call(wire.STATUS, None)
    card = {"object": "model", "created": 0, "owned_by": "rollgraph"}
    card["max_model_len"] = model.max_model_len
    policies = [name for name, latest in status["policies"].items() if latest]
    cards = [{"id": model.name, **card, "parent": None}]
    return cards + [{"id": name, **card, "parent": model.name} for name in policies]
