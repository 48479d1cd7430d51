"""The prompt box's request: one rollout, streamed as lines of JSON."""

from fastapi import Response

from deployments.ingress.common.bodies import VllmExtras, split
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.dashboard.pieces import Pieces
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import Options, Strict, parse
from rollgraph.protocol.wire import Input, Update


class Body(Strict):
    """Its other fields are options."""

    prompt: str
    chat: bool = True


async def answer(gateway: Gateway, fields: Json) -> Response:
    body, given = split(Body, fields)
    options = parse(Options, given)
    if options.n != 1:
        raise InvalidRequest("n: this route samples one rollout", "n")
    prompt: Input = [{"role": "user", "content": body.prompt}] if body.chat else body.prompt
    call = SamplingCall(gateway, [prompt], options, VllmExtras())
    pieces: Pieces | None = None

    def render(update: Update | None) -> list[Json]:
        nonlocal pieces
        if update is None:
            return []
        pieces = pieces or Pieces(call.vocabulary, call.prompts[0])
        # While the request waits out a pause, its version is None.
        lines: list[Json] = [
            {"version": accepted.version, "logprobs_mode": accepted.logprobs_mode}
            for accepted in update.accepted
        ]
        for delta in update.deltas:
            part = delta.rollout
            new = pieces.add(part.token_ids, part.logprobs, last=part.finish_reason is not None)
            lines.append({"pieces": new, "finish_reason": part.finish_reason})
        return lines

    return await call.stream(render, events=False, shows_aborts=True)
