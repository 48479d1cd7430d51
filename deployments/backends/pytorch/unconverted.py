"""Opens a checkpoint whose tensors transformers would load as they are, without building a model.

For a model that is loaded already, building a second one would be half of a change of weights.
"""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from rollgraph.protocol.folders import weights_files
from weights import private_api


class Unconverted:
    """Owns the names and the shapes of a model's tensors, as transformers has them in memory."""

    def __init__(self, model: Any) -> None:
        """`model` needs no weights."""
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._tied = private_api.tied_tensors(model)
        load_as = private_api.loading_rules(model)
        # A conversion may keep a tensor's name and shape, so the files alone cannot tell.
        self._is_possible = all(load_as(name) == (name, ()) for name in self._shapes)

    def state(self, folder: Path) -> dict[str, Tensor] | None:
        """Mapped from the files. It is None unless they have just the model's tensors."""
        if not self._is_possible:
            return None
        state: dict[str, Tensor] = {}
        for name in weights_files(folder):
            state |= load_file(folder / name)
        state = {name: state[tie] for name, tie in self._tied.items() if tie in state} | state
        shapes = {name: tensor.shape for name, tensor in state.items()}
        has_one_type = len({tensor.dtype for tensor in state.values()}) == 1
        return state if shapes == self._shapes and has_one_type else None
