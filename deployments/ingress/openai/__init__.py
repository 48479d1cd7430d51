"""OpenAI's completions, chat completions, responses and models, with vLLM's additions for RL."""

import contextlib

from fastapi import APIRouter, Request, Response

from deployments.ingress.common.bodies import request_schema, take_session
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai import chat, completions, responses
from deployments.ingress.responses import Json, json_response
from rollgraph.errors import Unavailable, UnknownVersion
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY, Options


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

    @api.post("/responses", openapi_extra=request_schema(Options, responses.Body))
    async def create_response(request: Request) -> Response:
        body = await gateway.json_object(request)
        body = take_session(request, body) | body
        return await responses.answer(gateway.for_model(body.get("model")), body)

    @api.get("/models")
    async def list_models() -> Response:
        cards = await _cards(gateway)
        for other in gateway.listed.values():
            with contextlib.suppress(Unavailable):  # one that cannot start hides no other
                # Only the default model's policies are listed as models.
                cards += (await _cards(other))[:1]
        return json_response({"object": "list", "data": cards})

    @api.get("/models/{id:path}")
    async def retrieve_model(id: str) -> Response:
        cards = await _cards(gateway.for_model(id))
        # The default policy is served before its first publish too, though it is not yet listed.
        cards.append(cards[0] | {"id": DEFAULT_POLICY, "parent": cards[0]["id"]})
        for card in cards:
            if card["id"] == id:
                return json_response(card)
        raise UnknownVersion(f"there is no model or policy {id!r:.200}", "model")

    return api


async def _cards(gateway: Gateway) -> list[Json]:
    model, status = (await gateway.served()).model, await gateway.call(wire.STATUS, None)
    card = {"object": "model", "created": 0, "owned_by": "rollgraph"}
    card["max_model_len"] = status["max_model_len"]
    policies = [name for name, latest in status["policies"].items() if latest]
    cards = [{"id": model.name, **card, "parent": None}]
    return cards + [{"id": name, **card, "parent": model.name} for name in policies]
