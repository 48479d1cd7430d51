"""The Python client's own wire over HTTP: each method of the graph at `/rpc/<method>`."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from deployments.ingress.auth import require_admin
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import error_body
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.protocol import wire
from rollgraph.protocol.options import invalid
from rollgraph.protocol.wire import Route
from rollgraph.transport import http

HEARTBEAT = b" "  # which JSON allows before any value
UNBUFFERED = {"x-accel-buffering": "no"}  # else nginx would keep the heartbeats to itself


def routes(default: Gateway) -> APIRouter:
    api = APIRouter(include_in_schema=False)

    @api.post("/rpc/{method}")
    async def call(method: str, request: Request, model: str | None = None) -> Response:
        gateway = default.for_listed(model)
        if (route := wire.ROUTES.get(method)) is None:
            raise InvalidRequest(f"this server has no method {method!r}")
        if route in wire.CHANGES:
            require_admin()
        if route in (wire.PUBLISH, wire.UPLOAD):
            limit = "max_adapter_mb" if route is wire.PUBLISH else "max_body_mb"
            body = await gateway.body(request, limit)
            end = body.find(b"\n") + 1
            message = _parse(route, body[:end])
            message.tensors = np.frombuffer(body, np.uint8, offset=end)
        else:
            message = _parse(route, await gateway.body(request))
        if route is wire.GENERATE:
            message.relayed = True
        if route in wire.STREAMS:
            lines = _with_heartbeats(_lines(gateway, route, message))
            return StreamingResponse(lines, headers=UNBUFFERED, media_type="application/x-ndjson")
        # A reply that is ready before the first heartbeat has the status of its error.
        parts = _with_heartbeats(_reply(gateway, route, message))
        if (first := await anext(parts)) != HEARTBEAT:
            await parts.aclose()
            return Response(first, media_type="application/json")
        return StreamingResponse(_late(parts), headers=UNBUFFERED, media_type="application/json")

    return api


def _parse(route: Route[Any, Any], body: bytearray) -> Any:
    try:
        return route.request_json.validate_json(body)
    except ValidationError as error:
        raise invalid(error) from None


async def _reply(
    gateway: Gateway, route: Route[Any, Any], message: Any
) -> AsyncGenerator[bytes, None]:
    if route not in (wire.HEALTH, wire.STATUS):
        await gateway.served()
    yield route.reply_json.dump_json(await gateway.transport.call(route, message))


async def _late(parts: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
    """The rest of a reply whose first heartbeat is due."""
    try:
        async with contextlib.aclosing(parts):
            yield HEARTBEAT
            async for part in parts:
                yield part
    except RollgraphError as error:
        yield json.dumps(error_body(error)).encode()


async def _lines(
    gateway: Gateway, route: Route[Any, Any], message: Any
) -> AsyncGenerator[bytes, None]:
    try:
        await gateway.served()
        async with contextlib.aclosing(gateway.transport.stream(route, message)) as replies:
            async for reply in replies:
                yield route.reply_json.dump_json(reply) + b"\n"
    except RollgraphError as error:
        yield json.dumps(error_body(error)).encode() + b"\n"
    yield b"\n"


async def _with_heartbeats(parts: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Fills each silence, so that no proxy cuts the reply, and the client can tell a dead host."""
    while True:
        following = asyncio.ensure_future(anext(parts, None))
        try:
            while not (await asyncio.wait([following], timeout=http.HEARTBEAT_S))[0]:
                yield HEARTBEAT
            if (part := following.result()) is None:
                return
            yield part
        except BaseException:
            if not following.cancel():  # else the cancellation ends `parts`
                await parts.aclose()
            raise
