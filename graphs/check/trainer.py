"""The second process of the check of shared weights."""

import copy
from typing import Any

import torch

from rollgraph.shared_weights.bridge import open_model

REPLICA = "check"


def step_on_shared_weights(bridge_file: str) -> None:
    model = open_model(bridge_file, REPLICA)
    _step(model)
    if model.device.type == "cuda":
        torch.cuda.synchronize()


def stepped(model: Any) -> Any:
    """A copy, with the same change."""
    return _step(copy.deepcopy(model))


@torch.no_grad()
def _step(model: Any) -> Any:
    """It moves values and computes none, so it is the same in any type and on any device."""
    for parameter in model.parameters():
        parameter.copy_(parameter.flip(0))
    return model
