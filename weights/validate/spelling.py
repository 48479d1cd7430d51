"""Says which of the model's tensors in memory a tensor of a checkpoint is, or is a part of."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from weights import private_api
from weights.names import text_name

Shapes = Mapping[str, tuple[int, ...]]


class Spelling:
    """Owns the names and the shapes of the model in memory. A `key` is a tensor's `text_name`."""

    def __init__(self, model: Any) -> None:
        state = model.state_dict()
        self.shapes = {text_name(name): tuple(tensor.shape) for name, tensor in state.items()}
        self.tied = {
            text_name(name): text_name(source)
            for name, source in private_api.tied_tensors(model).items()
        }
        self._unused = private_api.unused_tensors(model)
        self._load_as = private_api.loading_rules(model)
        modules = [name for name, _ in model.named_modules() if text_name(name) == "model"]
        self._decoder = max(modules, key=len, default="model")

    def by_key(self, shapes: Shapes) -> dict[str | None, list[str]]:
        """The names that load into each key. Under None are those that load into nothing."""
        groups = defaultdict(list)
        for name in shapes:
            groups[self._find(name)[0]].append(name)
        return dict(groups)

    def is_unused(self, name: str) -> bool:
        """Whether transformers expects to pass it over, as it does a head that drafts tokens."""
        return any(re.search(pattern, name) for pattern in self._unused)

    def in_memory_order(self, key: str, names: list[str], shapes: Shapes) -> list[str] | None:
        """The order in which the bytes of `names` make up `key`, if there is one."""
        whole = self.shapes[key]
        parts = {}
        for name in names:
            if (part := self._find(name)[1]) is None:
                return None
            parts[name] = part
        if len(names) == 1 and parts[names[0]] == ():
            return names if shapes[names[0]] == whole else None
        # Each expert has one matrix here, or several that are stacked by rows.
        each = len(names) // whole[0]
        wanted = [(expert, index) for expert in range(whole[0]) for index in range(each)]
        if sorted(parts.values()) != wanted:
            return None
        if any(shapes[name] != (whole[1] / each, *whole[2:]) for name in names):
            return None
        return sorted(names, key=parts.__getitem__)

    def _find(self, name: str) -> tuple[str | None, tuple[int, ...] | None]:
        if (key := text_name(name)) in self.shapes:
            return key, ()
        # transformers' rules know the checkpoint's names, and those of its own class.
        for spelled in name, re.sub(r"^model(?=\.)", self._decoder, key):
            loaded, part = self._load_as(spelled)
            if text_name(loaded) in self.shapes:
                return text_name(loaded), part
        return None, None
