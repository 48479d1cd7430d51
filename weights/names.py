"""The one mapping between the names that a module or a tensor has in a model's several classes.

A multimodal checkpoint can be loaded as its own class or as its text model, and its files may spell
a name in yet another way. Backends meet on the text model's name: `model.layers.0.mlp.up_proj`.
"""

import re
from collections.abc import Iterable

_DECODER = re.compile(r"^(model\.(language_model|text_model)(\.model)?|language_model\.model)\b")
_HEAD = re.compile(r"^(model\.)?language_model\.(?=lm_head\b)")
_TOWER = re.compile(
    r"(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector|connector)\b"
)


def text_name(name: str) -> str:
    """What the text model calls a module or a tensor. Names in a tower stay as they are."""
    return _DECODER.sub("model", _HEAD.sub("", name))


def is_in_tower(name: str) -> bool:
    """Whether a module or a tensor belongs to an encoder of images or sound."""
    return bool(_TOWER.match(name))


def has_text_names(names: Iterable[str]) -> bool:
    """Whether the tensors or the modules could all be those of the text model's own class."""
    return all(text_name(name) == name and not is_in_tower(name) for name in names)
