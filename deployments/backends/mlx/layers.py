"""What the layers that stand in for mlx-lm's own have in common."""

import re
from typing import Any

from mlx.nn.layers.base import Module
from mlx.utils import tree_unflatten


class Wrapper(Module):
    """Takes a layer's place. A model that reads the layer's attributes still finds them."""

    def __init__(self, inner: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inner = inner

    def __getattr__(self, key: str) -> Any:
        if key in self:
            return self[key]
        if "inner" not in self:
            raise AttributeError(key)
        return getattr(self["inner"], key)

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


def replace_layers(model: Any, by_path: dict[str, Any]) -> None:
    if by_path:
        model.update_modules(tree_unflatten(list(by_path.items())))


def layer_index(path: str) -> int:
    """Of the decoder layer that a module is in. It is -1 outside of them."""
    match = re.search(r"\.(\d+)\.", path)
    return int(match[1]) if match else -1
