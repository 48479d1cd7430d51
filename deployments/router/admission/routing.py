"""Checks the option `routed_experts` against the model, and against a caller's rollouts."""

import numpy as np

from deployments.router.request import GenerateSpec
from rollgraph.arrays import Array
from rollgraph.errors import InvalidRequest
from rollgraph.types import Rollout
from weights.model.info import ModelInfo

OPTION = "routed_experts"


def empty(model: ModelInfo) -> Array:
    """The model's routing of no positions. It has the type and the shape that all others follow."""
    if model.experts is None:
        raise InvalidRequest(f"{OPTION}: {model.name!r} is not a mixture of experts", OPTION)
    dtype = np.min_scalar_type(model.experts.total - 1)
    return np.empty((0, model.layers, model.experts.per_token), dtype)


def check_given(rollout: Rollout, spec: GenerateSpec) -> None:
    """A rollout may come without its routing. If it goes on, it then gets all of that anew."""
    given, form = rollout.routed_experts, spec.empty_routing
    if given is None:
        return
    if form is None:
        raise InvalidRequest(f"{OPTION}: a rollout has them, and the option is off", OPTION)
    positions = len(spec.prompt) + len(rollout.token_ids) - 1 if rollout.token_ids else 0
    shape = positions, *form.shape[1:]
    if (given.dtype, given.shape) != (form.dtype, shape):
        raise InvalidRequest(
            f"{OPTION}: a rollout has {given.dtype} {given.shape}, not {form.dtype} {shape}", OPTION
        )
