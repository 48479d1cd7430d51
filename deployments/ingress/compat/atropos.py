"""Atropos's inference server: /generate, /lora and /bridge.

Its requests name no weights, and its trainer loads them by either of two routes. So they run on
the newest of the default policy's version and the adapters that have its trainer's names.
"""

import asyncio
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from deployments.ingress.auth import ADMIN
from deployments.ingress.common import routing
from deployments.ingress.common.adapters import available, publish_folder
from deployments.ingress.common.bodies import (
    VLLM_VERSION,
    VllmExtras,
    VllmSamplingParams,
    request_schema,
    split,
    to_options,
)
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import Position, positions, prompt_positions, version_spans
from deployments.ingress.gateway import Gateway, without_nulls
from deployments.ingress.responses import Json, json_response
from rollgraph.errors import InvalidRequest, Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY, Options, Strict, parse
from rollgraph.types import Group

PATHS = ("/generate", "/health_generate", "/lora/", "/bridge/")  # their errors have a `detail`
PROBE_S = 30
_NOT_HERE = ("top_logprobs", "first")  # of the options


class _Ids(Strict):
    prompt_token_ids: list[StrictInt] = Field(fail_fast=True)


class _Generate(VllmSamplingParams):
    prompt: str | _Ids
    stream: bool = False


class _Load(Strict):
    adapter_path: str = Field(min_length=1)
    adapter_name: str | None = None


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(tags=["atropos"])
    for part in (_generation, _lora, _bridge):
        api.include_router(part(gateway))
    return api


def _generation(gateway: Gateway) -> APIRouter:
    api = APIRouter()

    @api.post("/generate", openapi_extra=request_schema(Options, _Generate, without=_NOT_HERE))
    async def generate(request: Request) -> Response:
        served, fields = await gateway.served(), await gateway.json_object(request)
        if isinstance(fields.get("extra_body"), dict):  # its client passes this on as it is
            fields = without_nulls(fields.pop("extra_body")) | fields
        body, given = split(_Generate, fields)
        if "first" in given:
            raise InvalidRequest("first: this route cannot show the rollouts it aborts", "first")
        if given.keys().isdisjoint(("model", "policy")):
            given["policy"] = (await gateway.active(or_named=True)).key.policy
        given = {"max_tokens": 16, **given, "top_logprobs": body.logprobs}
        prompt = body.prompt if isinstance(body.prompt, str) else body.prompt.prompt_token_ids
        call = SamplingCall(gateway, [prompt], to_options(given, body, served.model.name), body)

        def prompt_text() -> str:
            return prompt if isinstance(prompt, str) else served.vocabulary.text(call.prompts[0])

        if not body.stream:
            [group] = await call.groups()
            return json_response({"prompt": prompt_text(), **_reply(call, group, body.logprobs)})
        texts: list[str] = []

        def render(update: wire.Update | None) -> list[Json]:
            texts[:] = texts or [prompt_text()] * call.options.n
            for delta in update.deltas if update else ():
                texts[delta.sample] += delta.rollout.text
            return [{"text": texts}] if update and update.deltas else []

        return await call.stream(render, events=False)

    @api.get("/health_generate")
    async def health_generate() -> Response:
        options = Options(max_tokens=1, priority=-(2**31), deadline_s=PROBE_S)
        [group] = await SamplingCall(gateway, [[0]], options, VllmExtras()).groups()
        if not group.rollouts[0].token_ids:
            raise Unavailable(f"no token came in {PROBE_S} s")
        return Response()

    return api


def _reply(call: SamplingCall, group: Group, top: int | None) -> Json:
    def table(place: Position) -> Json:
        return {str(one.token_id): one.logprob for one in place.candidates}

    rollouts = group.rollouts
    reply: Json = {
        "text": [rollout.text for rollout in rollouts],
        # Its client knows only these two. A deadline is a budget, as max_tokens is.
        "finish_reasons": ["stop" if r.finish_reason == "stop" else "length" for r in rollouts],
        "weight_versions": [version_spans(rollout) for rollout in rollouts],
        "policy": group.policy,
        "logprobs_mode": group.logprobs_mode,
    }
    if top is not None:
        reply["logprobs"] = [[[table(p)] for p in positions(r.token_ids, r, top)] for r in rollouts]
        reply["prompt_token_ids"] = group.prompt_token_ids
        reply["token_ids"] = [rollout.token_ids for rollout in rollouts]
    if call.options.sampling_mask:
        reply["sampling_mask"] = [rollout.sampling_mask for rollout in rollouts]
    if call.options.routed_experts:
        start = call.extras.routed_experts_prompt_start
        arrays = (rollout.routed_experts for rollout in rollouts)
        reply["routed_experts"] = [routing.as_npy(one, start) for one in arrays if one is not None]
    if call.scores:
        reply["prompt_logprobs"] = [None, *map(table, prompt_positions(call, 0))]
    return reply


def _lora(gateway: Gateway) -> APIRouter:
    api = APIRouter(prefix="/lora")

    @api.get("/status")
    async def lora_status() -> Response:
        active = await gateway.active(or_named=True)
        key, metadata = active.key, active.metadata
        is_base = not key.number or metadata.get("rollback_of") == 0
        return json_response(
            {
                "lora_available": True,
                "active_adapter_path": metadata.get("source"),
                "active_adapter_name": None if is_base else metadata.get("name", str(key)),
                "active_adapter_id": None if is_base else active.published,
                "load_count": active.published,
                "available_adapters": await asyncio.to_thread(available, gateway.settings),
            }
        )

    @api.post("/load", dependencies=ADMIN, openapi_extra=request_schema(_Load))
    async def lora_load(request: Request) -> Response:
        body = parse(_Load, await gateway.json_object(request))
        count, path = (await gateway.active()).published, body.adapter_path
        name = body.adapter_name or f"adapter_{count}"
        config = await publish_folder(gateway, path, "adapter_path", {"name": name})
        summary = {key: config.get(key) for key in ("r", "lora_alpha", "target_modules")}
        return json_response(
            {
                "status": "ok",
                "adapter_path": path,
                "adapter_name": name,
                "adapter_id": count + 1,
                "load_count": count + 1,
                "adapter_config": {**summary, "base_model": config.get("base_model_name_or_path")},
            }
        )

    @api.post("/unload", dependencies=ADMIN)
    async def lora_unload() -> Response:
        active = await gateway.active(or_named=True)
        if active.key.number:
            id, metadata = uuid.uuid4().hex, {"rollback_of": 0}
            request = wire.RollbackRequest(None, DEFAULT_POLICY, id, metadata, None, 0)
            await gateway.call(wire.ROLLBACK, request)
        path, name = active.metadata.get("source"), active.metadata.get("name")
        return json_response({"status": "ok", "previous_adapter": path, "previous_name": name})

    return api


def _bridge(gateway: Gateway) -> APIRouter:
    api = APIRouter(prefix="/bridge")
    shared = gateway.settings.sharing == "unannounced"  # the only mode that its trainer can use

    async def model_config() -> Json:
        return {"model": (await gateway.served()).model.name, "dtype": await gateway.dtype()}

    @api.get("/info")
    async def bridge_info() -> Response:
        active = await gateway.active(or_named=True)
        return json_response(
            {
                "enabled": shared,
                "shared_weights": shared,
                "update_count": active.published,
                "last_update_time": active.created,
                "model_name": (await gateway.served()).model.name,
                "device": "cuda" if any(p.num_gpus for p in gateway.settings.pools) else "cpu",
            }
        )

    @api.get("/state_dict_info")
    async def state_dict_info() -> Response:
        return json_response({**await model_config(), "shared_weights_enabled": shared})

    @api.get("/debug")
    async def debug() -> Response:
        replicas = (await gateway.call(wire.STATUS, None))["replicas"]
        return json_response(
            {
                "engine_type": "rollgraph",
                "vllm_version": VLLM_VERSION,
                "patches_applied": False,
                "shared_weights_env": str(int(shared)),
                "num_inference_nodes": len({replica["node"] for replica in replicas}),
                "logdir": None,
                "model_config": await model_config(),
            }
        )

    @api.get("/list_endpoints")
    async def list_endpoints(request: Request) -> Response:
        paths: dict[str, Any] = request.app.openapi()["paths"]
        endpoints = [{"path": p, "methods": [m.upper() for m in own]} for p, own in paths.items()]
        return json_response({"endpoints": endpoints})

    @api.post("/pause", dependencies=ADMIN)
    async def bridge_pause() -> Response:
        # Not `abort`: its client could not tell such a rollout from a finished one.
        await gateway.call(wire.PAUSE, wire.PauseRequest(None, "keep"))
        return json_response({"status": "paused"})

    @api.post("/resume", dependencies=ADMIN)
    async def bridge_resume() -> Response:
        await gateway.call(wire.RESUME, wire.ResumeRequest(None))
        return json_response({"status": "resumed"})

    @api.post("/sleep", dependencies=ADMIN)
    async def bridge_sleep() -> Response:
        await gateway.call(wire.SLEEP, wire.SleepRequest("keep"))
        return json_response({"status": "sleeping"})

    @api.post("/wake_up", dependencies=ADMIN)
    async def bridge_wake_up() -> Response:
        await gateway.call(wire.WAKE, None)
        return json_response({"status": "awake"})

    @api.get("/is_paused")
    async def bridge_is_paused() -> Response:
        return json_response({"paused": await gateway.is_paused()})

    @api.get("/is_sleeping")
    async def bridge_is_sleeping() -> Response:
        return json_response({"sleeping": await gateway.is_asleep()})

    return api
