"""Adapters by name. A name is a policy, and the base model's name is the default policy."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from deployments.ingress.auth import ADMIN
from deployments.ingress.common.adapters import publish_folder
from deployments.ingress.common.bodies import request_schema
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import json_response
from rollgraph.errors import InvalidRequest, UnknownVersion, VersionConflict
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY, Strict, parse
from rollgraph.types import Version
from weights.api import LOADED_BY


class _Load(Strict):
    lora_name: str = Field(min_length=1)
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # such tensors are refused for their shape


class _Unload(Strict):
    lora_name: str
    lora_int_id: int | None = None


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(dependencies=ADMIN)
    run = gateway.settings.run

    async def find(name: str) -> tuple[str, Version | None]:
        """The policy, and its latest version."""
        policy = DEFAULT_POLICY if name == (await gateway.served()).model.name else name
        try:
            versions = await gateway.call(wire.VERSIONS, wire.PolicyRequest(None, policy))
        except UnknownVersion:
            versions = []
        return policy, versions[-1] if versions else None

    async def load(body: _Load, replace: bool) -> None:
        policy, latest = await find(body.lora_name)
        # A restart makes vLLM forget its names, and a trainer that starts again relies on that.
        left_over = latest and latest.metadata.get(LOADED_BY, run) != run
        expected = None if replace else latest.number if latest and left_over else 0
        metadata = {"name": body.lora_name, LOADED_BY: run}
        try:
            await publish_folder(gateway, body.lora_path, "lora_path", metadata, policy, expected)
        except VersionConflict:
            raise InvalidRequest(
                f"lora_name: {body.lora_name!r} is loaded already; unload it, or set load_inplace",
                "lora_name",
            ) from None

    @api.post("/v1/load_lora_adapter", openapi_extra=request_schema(_Load))
    async def load_lora_adapter(request: Request) -> Response:
        body = parse(_Load, await gateway.json_object(request))
        await load(body, replace=body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @api.post("/load_lora_adapter", openapi_extra=request_schema(_Load))
    async def replace_lora_adapter(request: Request) -> Response:
        """prime-rl's: it loads under the same name at every step."""
        await load(parse(_Load, await gateway.json_object(request)), replace=True)
        return json_response({"status": "ok"})

    @api.post("/v1/unload_lora_adapter", openapi_extra=request_schema(_Unload))
    async def unload_lora_adapter(request: Request) -> Response:
        name = parse(_Unload, await gateway.json_object(request)).lora_name
        policy, latest = await find(name)
        if latest is None:
            raise UnknownVersion(f"lora_name: {name!r} is not loaded", "lora_name")
        await gateway.call(wire.DELETE_POLICY, wire.PolicyRequest(None, policy))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return api
