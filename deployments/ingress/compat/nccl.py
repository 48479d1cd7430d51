"""Atropos's /nccl routes, by which its trainer has the graph join a process group."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from deployments.ingress.auth import ADMIN
from deployments.ingress.common.bodies import request_schema
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import error_body, json_response, status_of
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.protocol.options import Strict, parse
from weights.sources.atropos.group_member import RANK, Layout


class _Metadata(Strict):
    param_names: list[str]
    param_shapes: dict[str, Annotated[list[Annotated[int, Field(ge=1)]], Field(max_length=8)]]
    param_dtypes: dict[str, Annotated[str, Field(pattern=r"^(torch\.)?(float32|b?float16)$")]]
    num_params: int | None = None

    def layout(self) -> Layout:
        names, shapes, dtypes = self.param_names, self.param_shapes, self.param_dtypes
        if not (len(set(names)) == len(names) and set(names) == shapes.keys() == dtypes.keys()):
            raise InvalidRequest(
                "each of param_names needs one shape and one dtype", "param_metadata"
            )
        return {name: (shapes[name], dtypes[name].removeprefix("torch.")) for name in names}


class _Start(Strict):
    init_method: str = "tcp://localhost:29500"
    world_size: int = Field(2, ge=2, le=1024)
    param_metadata: _Metadata
    param_mappings: dict[str, Any] | None = None  # onto vLLM's own tensors, of no use here
    lora_alpha: float | None = Field(None, gt=0)


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(prefix="/nccl", tags=["atropos"])

    @api.post("/start_receiver", dependencies=ADMIN, openapi_extra=request_schema(_Start))
    async def start_receiver(request: Request) -> Response:
        try:
            body = parse(_Start, await gateway.json_object(request))
            args = body.init_method, body.world_size, body.param_metadata.layout(), body.lora_alpha
            await gateway.ask(gateway.weights.start_receiver, *args)
        except RollgraphError as error:
            refusal = {"status": "error", "message": str(error), **error_body(error)}
            return json_response(refusal, status_of(error))
        group = {"rank": RANK, "world_size": body.world_size}
        return json_response({"status": "ok", "message": "the receiver is starting", **group})

    @api.post("/stop_receiver", dependencies=ADMIN)
    async def stop_receiver() -> Response:
        await gateway.ask(gateway.weights.receiver_status, True)
        return json_response({"status": "ok", "message": "no receiver is running"})

    @api.get("/status")
    async def nccl_status() -> Response:
        return json_response(await gateway.ask(gateway.weights.receiver_status))

    return api
