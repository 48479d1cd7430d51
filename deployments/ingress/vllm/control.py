"""Pausing, aborting and describing the graph, as if it were one vLLM server."""

from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from deployments.ingress.auth import ADMIN
from deployments.ingress.common.adapters import publish_checkpoint
from deployments.ingress.common.bodies import VLLM_VERSION, request_schema
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import json_response
from rollgraph.protocol import wire
from rollgraph.protocol.options import Strict, parse
from rollgraph.types import PauseMode

UNLIMITED = 65_536  # clients compare these limits with a number


class _Abort(Strict):
    request_ids: list[str] | None = None


class _Update(Strict):
    weight_dir: str = Field(min_length=1)


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter()

    @api.post("/pause", dependencies=ADMIN)
    async def pause(
        mode: PauseMode = "abort",
        clear_cache: bool = True,
        wait_for_inflight_requests: bool = False,
    ) -> Response:
        mode = "wait" if wait_for_inflight_requests else mode
        await gateway.call(wire.PAUSE, wire.PauseRequest(None, mode))
        if clear_cache:
            await gateway.ask(gateway.router.reset_prefix_caches)
        return json_response({"status": "paused"})

    @api.post("/resume", dependencies=ADMIN)
    async def resume() -> Response:
        await gateway.call(wire.RESUME, wire.ResumeRequest(None))
        return json_response({"status": "resumed"})

    @api.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await gateway.is_paused()})

    @api.post("/sleep", dependencies=ADMIN)
    async def sleep(
        level: Annotated[int, Query(ge=0, le=2)] = 1, mode: PauseMode = "abort"
    ) -> Response:
        """Levels 1 and 2 are alike, since replicas wake from stored weights. Level 0 pauses."""
        if level:
            await gateway.call(wire.SLEEP, wire.SleepRequest(mode))
        else:
            await gateway.call(wire.PAUSE, wire.PauseRequest(None, mode))
        return Response()

    @api.post("/wake_up", dependencies=ADMIN)
    async def wake_up(
        tags: Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()] = None,
    ) -> Response:
        """Waking only `weights` does nothing: a publish needs no replica to be awake."""
        if set(tags or ()) != {"weights"}:
            await gateway.call(wire.WAKE, None)
            await gateway.call(wire.RESUME, wire.ResumeRequest(None))
        return Response()

    @api.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await gateway.is_asleep()})

    @api.post("/update_weights", dependencies=ADMIN, openapi_extra=request_schema(_Update))
    async def update_weights(request: Request) -> Response:
        """prime-rl's. vLLM's own route of this name goes with its NCCL transfer."""
        folder = parse(_Update, await gateway.json_object(request)).weight_dir
        number = await publish_checkpoint(gateway, folder, "weight_dir")
        return json_response({"status": "ok", "version": number})

    @api.post("/abort_requests", dependencies=ADMIN, openapi_extra=request_schema(_Abort))
    async def abort_requests(request: Request) -> Response:
        ids = parse(_Abort, await gateway.json_object(request)).request_ids
        count = await gateway.ask(gateway.router.abort_named, ids or None)
        return json_response({"status": "aborted", "aborted": count})

    @api.post("/reset_prefix_cache", dependencies=ADMIN)
    async def reset_prefix_cache() -> Response:
        return json_response({"success": await gateway.ask(gateway.router.reset_prefix_caches)})

    @api.get("/server_info")
    async def server_info() -> Response:
        model, settings = (await gateway.served()).model, gateway.settings
        rank = await gateway.ask(gateway.router.max_rank)
        config = {
            "model_config": {
                "model": model.name,
                "served_model_name": model.name,
                "dtype": await gateway.dtype(),
                "max_model_len": await gateway.max_model_len(),
                "logprobs_mode": f"{settings.logprobs_mode}_logprobs",
                "return_sampling_mask": settings.return_sampling_mask,
                "enable_return_routed_experts": settings.return_routed_experts,
            },
            "lora_config": {"max_lora_rank": rank or UNLIMITED, "max_loras": UNLIMITED},
            # However many replicas there are, a load reaches them all.
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": None,
        }
        return json_response({"vllm_config": config})

    @api.get("/version")
    async def protocol_version() -> Response:
        try:
            return json_response({"version": f"{VLLM_VERSION}+rollgraph.{version('rollgraph')}"})
        except PackageNotFoundError:  # run from a working_dir
            return json_response({"version": f"{VLLM_VERSION}+rollgraph"})

    return api
