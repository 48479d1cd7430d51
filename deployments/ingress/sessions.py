"""Sessions over HTTP: reading one, closing one, and the base URL that names one."""

import re

from fastapi import APIRouter, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.auth import route_path
from deployments.ingress.common.bodies import SESSION_IN_URL
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import json_response
from rollgraph.protocol import wire

_PREFIX = re.compile(r"/sessions/([^/]+)(?=/)")


class SessionPrefix:
    """Serves every route under `/sessions/<name>` too, for agents that cannot set a header."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (prefix := _PREFIX.match(route_path(scope))):
            root = scope.get("root_path", "") + prefix[0]
            scope = {**scope, "root_path": root, SESSION_IN_URL: prefix[1]}
        await self._app(scope, receive, send)


def routes(default: Gateway) -> APIRouter:
    api = APIRouter(prefix="/v1/sessions", tags=["sessions"])

    @api.get("/{name:path}")
    async def read_session(name: str, model: str | None = None) -> Response:
        found = await default.for_listed(model).call(wire.TRAJECTORY, wire.SessionRequest(name))
        listed = wire.TRAJECTORY.reply_json.dump_json(found)
        return Response(b'{"trajectories":%b}' % listed, media_type="application/json")

    @api.delete("/{name:path}")
    async def close_session(name: str, model: str | None = None) -> Response:
        await default.for_listed(model).call(wire.CLOSE_SESSION, wire.SessionRequest(name))
        return json_response({"id": name, "deleted": True})

    return api
