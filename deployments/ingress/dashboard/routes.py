"""For operators: the status, Prometheus's metrics and the live page."""

import os

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from deployments.ingress.dashboard import api as page_api
from deployments.ingress.dashboard import page
from deployments.ingress.dashboard.metrics import Collector
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import json_response
from rollgraph.protocol import wire


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(tags=["operators"])
    api.include_router(page.routes())
    api.include_router(page_api.routes(gateway))

    @api.get("/v1/status")
    async def status(model: str | None = None) -> Response:
        status = await gateway.for_listed(model).transport.call(wire.STATUS, None)
        return json_response({**status, "ingress": {"pid": os.getpid()}})

    @api.get("/metrics")
    async def metrics(model: str | None = None) -> Response:
        text = generate_latest(Collector(await gateway.for_listed(model).call(wire.STATUS, None)))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return api
