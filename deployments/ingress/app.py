"""The ingress deployment: gathers the protocols, and serves health."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncGenerator

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Message, Scope

from deployments.ingress import anthropic, openai, relayed, rpc, sessions, vllm
from deployments.ingress.auth import AuthMiddleware, is_known, key_digests, route_path
from deployments.ingress.compat import atropos, mlxsmith, nccl
from deployments.ingress.dashboard import routes as dashboard
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json, error_body, error_response, json_response, status_of
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, RollgraphError, Unavailable, UnknownVersion
from rollgraph.process.log import get_logger
from rollgraph.process.memory import keep_freed_memory
from rollgraph.protocol import wire
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Streaming

HEALTH_TIMEOUT_S = 5
STATE_TIMEOUT_S = 2  # the weights actor may be restarting, and rollouts go on without it
YOUNG_OBJECTS = 50_000  # between collections: a reply has several for each token, and no cycles
_SAMPLING_ROUTES = ("/completions", "/v1/generate", "/v1/responses", "/v1/messages")

logger = get_logger()


class Ingress(Streaming):
    """Owns the FastAPI application, and its gateway to the graph."""

    def __init__(
        self,
        runtime: Runtime,
        models: list[GraphSettings],
        digests: dict[str, bytes],
        *_bound: object,
    ) -> None:
        """`digests` are of the keys in the builder's environment, which this process may lack."""
        super().__init__()
        gc.set_threshold(YOUNG_OBJECTS)
        keep_freed_memory()  # Serve copies an upload several times on its way here.
        self._gateway = Gateway(runtime, models[0], models[1:])
        self._digests = digests | key_digests()
        keys = sorted(self._digests)
        logger.info("HTTP is guarded by %s", " and ".join(keys) or "no API key")

    def answer_http(self, scope: Scope, body: bytes) -> AsyncGenerator[list[Message], None]:
        """For Serve's proxy, which sends small requests over a link."""
        return relayed.answer(self._app, scope, body)

    def __serve_build_asgi_app__(self) -> FastAPI:
        # No documentation pages: they load their scripts from another site.
        self._app = app = FastAPI(title="rollgraph", docs_url=None, redoc_url=None)
        gateway = self._gateway
        app.add_middleware(AuthMiddleware, self._digests, gateway.settings.allowed_hosts)
        app.add_middleware(sessions.SessionPrefix)  # runs first, so that the guard sees the route
        protocols = openai, anthropic, vllm, atropos, nccl, mlxsmith, sessions, dashboard, rpc
        for protocol in protocols:
            app.include_router(protocol.routes(gateway))
        _answer_errors(app)

        @app.get("/health")
        async def health(request: Request) -> Response:
            health = await _health(gateway)
            if not is_known(request):  # paths and causes are for callers with a key
                health = {"state": health["state"], "message": f"rollgraph is {health['state']}"}
            if health["state"] == "ready":
                return json_response({"ok": True, **health})
            error = error_body(Unavailable(health["message"]))
            return json_response({"ok": False, **health, **error}, 503)

        return app


async def _health(gateway: Gateway) -> Json:
    try:
        async with asyncio.timeout(HEALTH_TIMEOUT_S):
            health: Json = {**await gateway.transport.call(wire.HEALTH, None)}
    except (TimeoutError, Unavailable):
        return {"state": "starting", "message": "the router has not answered yet"}
    if health["state"] == "ready":
        with contextlib.suppress(TimeoutError, RollgraphError):
            health |= await asyncio.wait_for(mlxsmith.state(gateway), STATE_TIMEOUT_S)
    return health


def _answer_errors(app: FastAPI) -> None:
    @app.exception_handler(RollgraphError)
    async def refused(request: Request, error: RollgraphError) -> Response:
        path = route_path(request.scope)
        if isinstance(error, UnknownVersion) and path.endswith(_SAMPLING_ROUTES):
            error = UnknownVersion(f"model: {error}", "model")  # it names policy and version
        if path.startswith(atropos.PATHS):
            return json_response(error_body(error) | {"detail": str(error)}, status_of(error))
        return error_response(error, status_of(error), path)

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        name = str(first["loc"][-1])
        return await refused(request, InvalidRequest(f"{name}: {first['msg']}", name))

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        refusal = InvalidRequest(f"{request.method} {request.scope['path']}: {error.detail}")
        response = error_response(refusal, error.status_code, route_path(request.scope))
        response.headers.update(error.headers or {})
        return response
