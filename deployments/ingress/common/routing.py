"""A rollout's routed experts, in the forms that vLLM's clients read."""

import base64
import io

import numpy as np

from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json
from rollgraph.arrays import Array, to_json


async def by_default(gateway: Gateway, given: Json) -> Json:
    """vLLM's clients do not ask for the routing. They rely on a setting of the server."""
    possible = (await gateway.served()).model.experts and "decoding" not in given
    return {"routed_experts": True} if possible and gateway.settings.return_routed_experts else {}


def as_npy(routing: Array, start: int) -> str:
    """vLLM's own form: the base64 of a `.npy` file."""
    file = io.BytesIO()
    np.save(file, routing[start:], allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def as_object(routing: Array, start: int) -> Json:
    """The form of prime-rl's server, which is the one that verifiers reads."""
    return {**to_json(routing[start:]), "start": start}
