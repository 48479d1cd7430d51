"""What the page asks for. Only it calls these routes, so the OpenAPI spec leaves them out."""

import asyncio

from fastapi import APIRouter, Query, Request, Response
from pydantic_core import to_json

from deployments.ingress.auth import is_restricted
from deployments.ingress.dashboard import sample
from deployments.ingress.dashboard.pieces import Pieces
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json
from deployments.vocabulary import Vocabulary
from rollgraph.errors import Unauthorized
from rollgraph.protocol import wire
from rollgraph.protocol.history import CallRequest, HistoryRequest, RecordedRollout, RolloutsRequest
from rollgraph.transport.http import ADMIN_KEY

ROLLOUTS_ON_A_PAGE = 4
PROMPT_END_TOKENS = 20  # what shows of a prompt until it is opened


def routes(default: Gateway) -> APIRouter:
    api = APIRouter(prefix="/dashboard/api", include_in_schema=False)

    @api.get("/state")
    async def state(model: str | None = None, since: float = 0.0) -> Response:
        # Nothing is tried again here: the page must learn at once that the router is away.
        transport = default.for_listed(model).transport
        status = await transport.call(wire.STATUS, None)
        has_started = "model" in status
        history = await transport.call(wire.HISTORY, HistoryRequest(since)) if has_started else None
        models = [default.settings.model, *default.listed]
        return _json({"models": models, "status": status, "history": history})

    @api.get("/call")
    async def call(id: str, model: str | None = None) -> Response:
        return _json(await default.for_listed(model).call(wire.CALL, CallRequest(id)))

    @api.get("/rollouts")
    async def rollouts(
        policy: str,
        model: str | None = None,
        version: int | None = Query(None, ge=0),
        offset: int = Query(0, ge=0),
    ) -> Response:
        if is_restricted():
            raise Unauthorized(f"recorded rollouts need the key in {ADMIN_KEY}")
        gateway = default.for_listed(model)
        request = RolloutsRequest(policy, version, offset, ROLLOUTS_ON_A_PAGE)
        page = await gateway.call(wire.ROLLOUTS, request)
        vocabulary = (await gateway.served()).vocabulary
        shown = await asyncio.to_thread(lambda: [_shown(one, vocabulary) for one in page.rollouts])
        return _json(vars(page) | {"rollouts": shown, "limit": request.limit})

    @api.post("/sample")
    async def sample_once(request: Request, model: str | None = None) -> Response:
        gateway = default.for_listed(model)
        return await sample.answer(gateway, await gateway.json_object(request))

    return api


def _shown(rollout: RecordedRollout, vocabulary: Vocabulary) -> Json:
    pieces = Pieces(vocabulary, rollout.prompt_token_ids)
    names = "at", "prompt", "finish_reason", "error", "logprobs_mode"
    plain = [id for id in rollout.prompt_token_ids if id not in vocabulary.special]
    cut = "…" if len(plain) > PROMPT_END_TOKENS else ""
    end = vocabulary.spell(plain[-PROMPT_END_TOKENS:]).lstrip("\N{REPLACEMENT CHARACTER}")
    return {
        "prompt_end": cut + end,
        **{name: getattr(rollout, name) for name in names},
        "versions": list(dict.fromkeys(span.version for span in rollout.weight_versions)),
        "pieces": pieces.add(rollout.token_ids, rollout.logprobs, last=True),
    }


def _json(content: object) -> Response:
    body = to_json(content, inf_nan_mode="null")
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")
