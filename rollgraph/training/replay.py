"""Routing replay: makes a trainer's mixture of experts use the experts that the sampler used."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rollgraph.errors import InvalidRequest
from rollgraph.protocol.experts import Experts, experts_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module, ModuleList

PARAM = "routed_experts"


@contextlib.contextmanager
def replay_routing(model: "Module", routed_experts: "Tensor | None") -> Iterator[None]:
    """Inside the block, each token of `model`'s input goes to its `routed_experts`.

    They are `batch.routed_experts`, sliced as `input_ids` is. At -1 the model chooses for itself.
    The experts' weights come from the model's own router, so it gets gradients. The backward pass
    may come after the block, even with gradient checkpointing.
    """
    from rollgraph.training.routers import Replay

    experts = _experts(model)
    routing = _checked(routed_experts, experts)
    replay = Replay(_decoder_layers(model, routing.shape[2]), routing, experts)
    try:
        yield
    finally:
        replay.close()
    replay.check_followed()


def _experts(model: "Module") -> Experts:
    configs: Iterator[Any] = (getattr(module, "config", None) for module in model.modules())
    config = next((one for one in configs if hasattr(one, "get_text_config")), None)
    if config is None or (experts := experts_of(config)) is None:
        raise InvalidRequest("the model is not one of transformers' mixtures of experts", "model")
    return experts


def _checked(routing: "Tensor | None", experts: Experts) -> "Tensor":
    import torch

    if routing is None:
        raise InvalidRequest(f"{PARAM} is None: sample with {PARAM}=True", PARAM)
    routing = torch.as_tensor(routing)
    if routing.is_floating_point() or routing.dim() != 4 or routing.shape[3] != experts.per_token:
        raise InvalidRequest(
            f"{PARAM} must be integers of the shape [rows, tokens, layers, {experts.per_token}], "
            f"not {routing.dtype} {list(routing.shape)}",
            PARAM,
        )
    routing = routing if routing.is_signed() else routing.int()
    if routing.numel() and (highest := int(routing.max())) >= experts.total:
        raise InvalidRequest(
            f"{PARAM} names expert {highest}, and the model has {experts.total}", PARAM
        )
    return routing


def _decoder_layers(model: "Module", count: int) -> "ModuleList":
    from torch.nn import ModuleList

    found = [
        module
        for module in model.modules()
        if isinstance(module, ModuleList) and any(hasattr(m, "experts") for m in module.modules())
    ]
    fitting = [layers for layers in found if len(layers) == count]
    if len(fitting) != 1:
        sizes = " and ".join(str(len(layers)) for layers in found)
        has = f"has {sizes}" if found else "has none with a module named `experts`"
        raise InvalidRequest(f"{PARAM} has {count} layers, and the model {has}", PARAM)
    return fitting[0]
