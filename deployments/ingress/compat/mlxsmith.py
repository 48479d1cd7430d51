"""mlxsmith's inference worker. The weights actor follows its pointer file."""

import time
import uuid
from collections.abc import Iterable

from fastapi import APIRouter, Request, Response
from pydantic import Field

from deployments.ingress.auth import ADMIN
from deployments.ingress.common.adapters import publish_folder
from deployments.ingress.common.bodies import VllmExtras, request_schema
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import Position, positions, prompt_positions, version_spans
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json, json_response
from rollgraph.errors import RollgraphError, UnknownVersion
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY, MAX_TOP_LOGPROBS, Options, Strict, parse
from rollgraph.types import Group
from weights.api import CurrentVersion

SAMPLING = {"max_tokens", "temperature", "top_p", "top_k", "seed", "stop"}


class _Rollout(Strict):
    prompt: str
    max_tokens: int = 256
    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    include_tokens: bool = True
    include_logprobs: bool = True
    include_text: bool = True
    include_prompt_logprobs: bool = False
    include_top_k_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    include_prompt_top_k_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


class _Reload(Strict):
    adapter_path: str | None = None


async def state(gateway: Gateway) -> Json:
    """Its fields of /health. `pointer_error` says why the pointer's adapter is not served."""
    active = await gateway.active()
    return {
        "base_model": (await gateway.served()).model.name,
        "adapter_path": active.metadata.get("source"),
        "adapter_version": _adapter_version(active),
        "pointer_error": active.pointer_error,
    }


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(prefix="/internal", tags=["mlxsmith"])

    @api.post("/rollout", openapi_extra=request_schema(_Rollout))
    async def rollout(request: Request) -> Response:
        served, body = await gateway.served(), parse(_Rollout, await gateway.json_object(request))
        active, call, group = await _sample(gateway, body)
        [sample], prompt = group.rollouts, group.prompt_token_ids

        def by_text(places: Iterable[Position]) -> list[dict[str, float]]:
            text = served.vocabulary.token_text  # of two that read alike, the likelier stays
            tables = (
                {text(one.token_id): one.logprob for one in place.top[::-1]} for place in places
            )
            return [dict(sorted(table.items(), key=lambda item: -item[1])) for table in tables]

        reply = {
            "id": f"rollout-{uuid.uuid4().hex[:12]}",
            "created": int(time.time()),
            "model": served.model.name,
            "prompt_len": len(prompt),
            "token_ids": prompt + sample.token_ids if body.include_tokens else None,
            "logprobs": sample.logprobs if body.include_logprobs else None,
            "completion": sample.text if body.include_text else None,
            "adapter_version": _adapter_version(active),
            "finish_reason": sample.finish_reason,
            "weight_versions": version_spans(sample),
            "prompt_logprobs": call.scores[0].logprobs if body.include_prompt_logprobs else None,
            "top_k_logprobs": None,
            "prompt_top_k_logprobs": None,
        }
        if top := body.include_top_k_logprobs:
            reply["top_k_logprobs"] = by_text(positions(sample.token_ids, sample, top))
        if body.include_prompt_top_k_logprobs:
            reply["prompt_top_k_logprobs"] = by_text(prompt_positions(call, 0))
        return json_response(reply)

    @api.post("/adapter/reload", dependencies=ADMIN, openapi_extra=request_schema(_Reload))
    async def reload_adapter(request: Request) -> Response:
        """200 even if it fails, as its callers expect: they read `ok`."""
        path, error = parse(_Reload, await gateway.json_object(request)).adapter_path, None
        if path:
            unchanged = {"pointer_version": _adapter_version(await gateway.active())}
            try:
                await publish_folder(gateway, path, "adapter_path", unchanged)
            except RollgraphError as cause:
                error = str(cause)
        now = await state(gateway)
        error = error if path else now["pointer_error"]
        return json_response({"ok": error is None, "error": error, **now})

    return api


async def _sample(gateway: Gateway, body: _Rollout) -> tuple[CurrentVersion, SamplingCall, Group]:
    """The version is fixed first, so that the reply names the one that sampled."""
    given = body.model_dump(include=SAMPLING)
    given |= {"logprobs_mode": "raw", "top_logprobs": body.include_top_k_logprobs}
    scored = body.include_prompt_logprobs or body.include_prompt_top_k_logprobs
    extras = VllmExtras(prompt_logprobs=body.include_prompt_top_k_logprobs if scored else None)
    while True:
        await gateway.call(wire.LATEST, wire.PolicyRequest(None, DEFAULT_POLICY))  # or it refuses
        active = await gateway.active()
        options = parse(Options, {**given, "version": active.key.number})
        call = SamplingCall(gateway, [body.prompt], options, extras)
        try:
            return active, call, (await call.groups())[0]
        except UnknownVersion:  # retention may have dropped it just now
            if (await gateway.active()).key == active.key:
                raise


def _adapter_version(active: CurrentVersion) -> int:
    version = active.metadata.get("pointer_version")
    return version if isinstance(version, int) else 0 if active.has_pointer else -1
