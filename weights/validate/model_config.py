"""Checks that full weights come with the graph's own config, under which they would run."""

import copy
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from rollgraph.errors import InvalidAdapter

# Config keys with one of these in their name change no logprob.
_INERT = (
    *("_name_or_path", "dtype", "transformers_version", "architectures", "use_cache", "_token_id"),
    *("dropout", "pdrop", "output_", "return_dict", "initializer_range", "loss", "label"),
    "transformers.js",
)
_OLDER_KEYS = {"rope_theta", "rope_scaling"}


def check_config(ours: Any, given: dict[str, Any]) -> None:
    """`given` is the config of the whole model, or of its text model."""
    given = copy.deepcopy(given)
    text = ours.get_text_config()
    if given.get("model_type") == text.model_type != ours.model_type:
        ours = text
        # The whole model decides this, and the tensors show whether the head fits.
        given.pop("tie_word_embeddings", None)
        if hasattr(text, "tie_word_embeddings"):
            given["tie_word_embeddings"] = text.tie_word_embeddings
    kind = type(ours)
    # Only the keys that the graph's config has: others could name code to load.
    known = ours.to_dict().keys() | _OLDER_KEYS
    try:
        theirs = kind(**{key: value for key, value in given.items() if key in known}).to_dict()
    except Exception as error:
        raise InvalidAdapter(f"the weights' config is not a {kind.__name__}: {error}") from None
    theirs["model_type"] = given.get("model_type", ours.model_type)
    for key, own, other in _differences(ours, theirs):
        raise InvalidAdapter(
            f"the weights' config has {key}={other!r:.200}, and the graph's model has {own!r:.200}"
        )


def _differences(
    config: Any, theirs: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """The dotted key of each one, the graph's value, and the other."""
    ours = config.to_dict()
    for key in ("model_type", *ours):
        own = ours[key]
        other = theirs.get(key, own)
        if other == own or any(part in key for part in _INERT):
            continue
        inner = vars(config).get(key)
        if isinstance(inner, PreTrainedConfig) and isinstance(other, dict):
            yield from _differences(inner, other, f"{prefix}{key}.")
        else:
            yield _narrowed(prefix + key, own, other)


def _narrowed(key: str, own: Any, other: Any) -> tuple[str, Any, Any]:
    if isinstance(own, dict) and isinstance(other, dict):
        for inner in own | other:
            if own.get(inner) != other.get(inner):
                return _narrowed(f"{key}.{inner}", own.get(inner), other.get(inner))
    return key, own, other
