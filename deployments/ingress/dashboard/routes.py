"""For operators: the status, Prometheus's metrics and the live page."""

import base64
import hashlib
import os
import re
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from deployments.ingress.dashboard.metrics import Collector
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import json_response
from rollgraph.protocol import wire


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(tags=["operators"])
    page = files(__package__).joinpath("page.html").read_text("utf-8")
    [script] = re.findall(r"<script>(.*?)</script>", page, re.S)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )

    @api.get("/v1/status")
    async def status(model: str | None = None) -> Response:
        status = await gateway.for_listed(model).transport.call(wire.STATUS, None)
        return json_response({**status, "ingress": {"pid": os.getpid()}})

    @api.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(Collector(await gateway.call(wire.STATUS, None)))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/dashboard", include_in_schema=False)
    async def dashboard() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    return api
