"""The Python client's own wire over HTTP: each method of the graph at `/rpc/<method>`."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from deployments.ingress.access import require_admin
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import error_body
from rollgraph import _wire
from rollgraph._options import invalid
from rollgraph._wire import Route
from rollgraph.errors import InvalidRequest, RollgraphError


def routes(default: Gateway) -> APIRouter:
    api = APIRouter(include_in_schema=False)

    @api.post("/rpc/{method}")
    async def call(method: str, request: Request, model: str | None = None) -> Response:
        gateway = default.exactly(model)
        if (route := _wire.ROUTES.get(method)) is None:
            raise InvalidRequest(f"this server has no method {method!r}")
        if route in _wire.CHANGES:
            require_admin(request)
        if route not in (_wire.HEALTH, _wire.STATUS):
            await gateway.served()
        if route in (_wire.PUBLISH, _wire.UPLOAD):
            limit = "max_adapter_mb" if route is _wire.PUBLISH else "max_body_mb"
            body = await gateway.body(request, limit)
            end = body.find(b"\n") + 1
            message = _parse(route, body[:end])
            message.tensors = np.frombuffer(body, np.uint8, offset=end)
        else:
            message = _parse(route, await gateway.body(request))
        if route is _wire.GENERATE:
            message.relayed = True
        if route in _wire.STREAMS:
            lines = _lines(route, gateway.transport.stream(route, message))
            return StreamingResponse(lines, media_type="application/x-ndjson")
        reply = await gateway.transport.call(route, message)
        return Response(route.reply_json.dump_json(reply), media_type="application/json")

    return api


def _parse(route: Route[Any, Any], body: bytearray) -> Any:
    try:
        return route.request_json.validate_json(body)
    except ValidationError as error:
        raise invalid(error) from None


async def _lines(
    route: Route[Any, Any], replies: AsyncGenerator[Any, None]
) -> AsyncIterator[bytes]:
    try:
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield route.reply_json.dump_json(reply) + b"\n"
    except RollgraphError as error:
        yield json.dumps(error_body(error)).encode() + b"\n"
    yield b"\n"
