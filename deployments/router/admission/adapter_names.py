"""optillm's way to name one of the config's `adapters`: `base+adapter`, and `active_adapter`."""

from collections.abc import Container
from typing import TypeVar

from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import DEFAULT_POLICY, Selection
from weights.api import adapter_policy
from weights.model.info import ModelInfo

S = TypeVar("S", bound=Selection)


def as_policy(options: S, model: ModelInfo, adapters: Container[str]) -> S:
    """Checks the model's name. If it names an adapter, the result has that adapter's policy."""
    name, active = options.model or "", options.active_adapter
    if not name.startswith(f"{model.name}+"):
        model.check_name(options.model)
        if active is not None:
            message = "active_adapter: needs a model such as base+adapter"
            raise InvalidRequest(message, "active_adapter")
        return options
    named = name.removeprefix(f"{model.name}+").split("+")
    if strays := [one for one in named if one not in adapters]:
        raise InvalidRequest(f"model: {strays[0]!r:.200} is not in the setting adapters", "model")
    if active not in (None, *named):
        raise InvalidRequest(f"active_adapter: model names no {active!r:.200}", "active_adapter")
    if options.policy != DEFAULT_POLICY:
        raise InvalidRequest("policy: model names an adapter already", "policy")
    policy = adapter_policy(active or named[-1])
    changes = {"model": model.name, "policy": policy, "active_adapter": None}
    return options.model_copy(update=changes)
