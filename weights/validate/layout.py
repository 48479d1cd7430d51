"""Checks full weights against the base model. transformers itself says what a checkpoint holds."""

from functools import cached_property
from typing import Any

from rollgraph.errors import InvalidAdapter
from rollgraph.protocol.wire import TensorInfo
from weights import private_api
from weights.checkpoint import Manifest
from weights.model.info import ModelInfo
from weights.validate.lora import some

# Config keys with one of these in their name change no logprob.
_INERT = (
    *("_name_or_path", "dtype", "transformers_version", "architectures", "use_cache", "_token_id"),
    *("dropout", "pdrop", "output_", "return_dict", "initializer_range", "loss", "label"),
    "transformers.js",
)


class Layout:
    """Owns the names and the shapes that a checkpoint of the model must have."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._config = model.config()

    def manifest(self, tensors: list[TensorInfo]) -> Manifest:
        return Manifest(sorted(tensors, key=lambda t: t.name), self._config.to_json_string())

    def check(self, tensors: list[TensorInfo], config: dict[str, Any] | None) -> Manifest:
        """What to store, or `InvalidAdapter` with the reason."""
        if config is not None:
            self._check_config(config)
        shapes, tied = self._expected
        given = {tensor.name: tensor for tensor in tensors}
        for name, source in tied.items():
            copy = given.pop(name, None)
            if copy and source in given and copy.digest != given[source].digest:
                raise InvalidAdapter(f"{name} differs from {source}, and the model ties them")
        if strays := [name for name in given if name not in shapes]:
            raise InvalidAdapter(
                f"the model has no {some(strays)}. Full weights have names such as "
                f"{next(iter(shapes))}, and an adapter's state dict needs config="
            )
        if missing := [name for name in shapes if name not in given]:
            raise InvalidAdapter(f"the weights lack {some(missing)}")
        for name, tensor in given.items():
            if tensor.shape != shapes[name]:
                raise InvalidAdapter(f"{name} has shape {tensor.shape}, not {shapes[name]}")
        return self.manifest(list(given.values()))

    @property
    def tied(self) -> dict[str, str]:
        """The tensors that a checkpoint leaves out, each with the one that it equals."""
        return self._expected[1]

    @cached_property
    def _expected(self) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
        return private_api.checkpoint_shapes(self._model.without_weights(self._config))

    def _check_config(self, config: dict[str, Any]) -> None:
        """Only weights are published: they would run under the graph's config."""
        kind = type(self._config)
        ours = self._config.to_dict()
        try:
            # Only the keys that the graph's config has: others could name code to load.
            older = {"rope_theta", "rope_scaling"}
            theirs = kind(**{k: v for k, v in config.items() if k in ours.keys() | older}).to_dict()
        except Exception as error:
            raise InvalidAdapter(f"the weights' config is not a {kind.__name__}: {error}") from None
        theirs["model_type"] = config.get("model_type", ours["model_type"])
        for key in ("model_type", *ours):
            if theirs.get(key, ours[key]) != ours[key] and not any(part in key for part in _INERT):
                raise InvalidAdapter(
                    f"the weights' config has {key}={theirs[key]!r:.200}, "
                    f"and the graph's model has {ours[key]!r:.200}"
                )
