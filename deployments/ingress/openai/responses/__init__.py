"""/v1/responses, as a translation to and from chat. It stores no response."""

from starlette.responses import Response

from deployments.ingress.common.bodies import split
from deployments.ingress.common.translation import chat_fields, renaming
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai import chat
from deployments.ingress.openai.responses.reply import Reply
from deployments.ingress.openai.responses.request import NAMES, Body, refuse_stored_state
from deployments.ingress.responses import Json

__all__ = ["Body", "answer"]


async def answer(gateway: Gateway, fields: Json) -> Response:
    refuse_stored_state(fields)
    body, extra = split(Body, fields)
    translated = chat_fields(gateway, body.for_chat(), extra)
    reply = Reply(body, fields, (await gateway.served()).vocabulary)
    with renaming(NAMES):
        return await chat.answer(gateway, translated, reply)
