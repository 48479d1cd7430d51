"""Checks full weights, and lays them out as the configured checkpoint is laid out.

Every engine has loaded that checkpoint, so it can load any other with the same names and shapes.
A trainer's tensors may have other names, may have their experts fused or apart, and may lack the
towers and whatever else transformers does not load. Those come from the configured checkpoint.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from rollgraph.errors import InvalidAdapter, Unavailable
from rollgraph.export.checkpoints import CHUNK_BYTES, chunks
from rollgraph.protocol.folders import StoredTensor
from rollgraph.protocol.patches import hasher
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import Piece, Recipe, TensorInfo
from weights.checkpoint.manifest import Manifest
from weights.checkpoint.writer import CheckpointWriter
from weights.model.hub_tensors import configured_tensors
from weights.model.info import ModelInfo
from weights.names import is_in_tower, text_name
from weights.validate.lora import some
from weights.validate.model_config import check_config
from weights.validate.spelling import Spelling

_Given = dict[str, TensorInfo]


class Layout:
    """Owns the names and the shapes that a checkpoint of the model must have."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._config = model.config()
        self._borrowed: dict[str, TensorInfo] = {}  # from the configured checkpoint

    def manifest(self, tensors: list[TensorInfo]) -> Manifest:
        return Manifest(sorted(tensors, key=lambda t: t.name), self._config.to_json_string())

    def recipes(self, tensors: list[TensorInfo], config: dict[str, Any] | None) -> list[Recipe]:
        """How to make the tensors to store from these, or `InvalidAdapter` with the reason."""
        if config is not None:
            check_config(self._config, config)
        given = {tensor.name: tensor for tensor in tensors}
        groups = self._spelling.by_key({name: tensor.shape for name, tensor in given.items()})
        recipes = self._unloaded(groups.pop(None, []), given)
        self._drop_tied(groups, given)
        has_tower = any(key and is_in_tower(key) for key in groups)
        wanted = {
            key: names
            for key, names in self._groups.items()
            if key and (has_tower or not is_in_tower(key))
        }
        if missing := [name for key in wanted.keys() - groups.keys() for name in wanted[key]]:
            raise InvalidAdapter(f"the weights lack {some(missing)}")
        # A tower that the checkpoint has no weights for is never run.
        extra = [key for key in groups if key and key not in wanted and not is_in_tower(key)]
        if extra:
            raise InvalidAdapter(f"the graph's checkpoint has no {some(extra)}")
        for key, names in wanted.items():
            recipes += self._recipes_of(key, names, [given[name] for name in groups[key]])
        return recipes

    def complete(self, tensors: list[TensorInfo]) -> Manifest:
        """Those that `recipes` gave, with the rest of the configured checkpoint."""
        given = {tensor.name for tensor in tensors}
        lacking = [name for names in self._groups.values() for name in names if name not in given]
        return self.manifest([*tensors, *map(self._borrow, lacking)])

    def fill(self, writer: CheckpointWriter) -> None:
        """Write the tensors that `complete` added."""
        borrowed = {t.name: t.size for t in writer.missing if self._borrowed.get(t.name) == t}
        for pieces in chunks(borrowed):
            writer.write(pieces, np.concatenate([self._read(*piece) for piece in pieces]))

    @property
    def tied(self) -> dict[str, str]:
        """The tensors that a checkpoint may leave out, each with the one that it equals."""
        return self._spelling.tied

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._model.without_weights(self._config))

    @cached_property
    def _original(self) -> dict[str, StoredTensor]:
        with self._reading():
            return configured_tensors(self._model)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._original.items()}

    @cached_property
    def _groups(self) -> dict[str | None, list[str]]:
        """The names to store, by the tensor in memory that they load into."""
        groups = self._spelling.by_key(self._shapes)
        return {
            key: names
            for key, names in groups.items()
            if not (key in self.tied and self.tied[key] in groups)
        }

    def _unloaded(self, names: list[str], given: _Given) -> list[Recipe]:
        """Of the tensors that transformers would not load, keep those that the checkpoint has."""
        stored = {text_name(name): name for name in self._groups.get(None, [])}
        unknown = [name for name in names if text_name(name) not in stored]
        if strays := [name for name in unknown if not self._spelling.is_unused(name)]:
            raise InvalidAdapter(
                f"the model has no {some(strays)}. Full weights have names such as "
                f"{next(iter(self._spelling.shapes))}, and an adapter's state dict needs config="
            )
        return [
            self._renamed(given[name], stored[text_name(name)])
            for name in names
            if text_name(name) in stored
        ]

    def _drop_tied(self, groups: dict[str | None, list[str]], given: _Given) -> None:
        """Of two tied tensors, leave the one that the checkpoint has."""
        for key, source in self.tied.items():
            kept, spare = (key, source) if key in self._groups else (source, key)
            if copies := groups.pop(spare, None):
                names = groups.setdefault(kept, copies)
                if given[copies[0]].digest != given[names[0]].digest:
                    raise InvalidAdapter(
                        f"{copies[0]} differs from {names[0]}, and the model ties them"
                    )

    def _recipes_of(self, key: str, names: list[str], tensors: list[TensorInfo]) -> list[Recipe]:
        """Make the checkpoint's `names` from the trainer's `tensors`, which all load into `key`."""
        given = {tensor.name: tensor for tensor in tensors}
        stored = {text_name(name): name for name in names}
        if sorted(map(text_name, given)) == sorted(stored):
            return [self._renamed(tensor, stored[text_name(tensor.name)]) for tensor in tensors]
        shapes = {name: tensor.shape for name, tensor in given.items()}
        sources = self._spelling.in_memory_order(key, list(given), shapes)
        targets = self._spelling.in_memory_order(key, names, self._shapes)
        if not (sources and targets):
            raise InvalidAdapter(
                f"{some(list(given))} (of shape {tensors[0].shape}) cannot be made into the "
                f"checkpoint's {some(names)} (of shape {self._shapes[names[0]]})"
            )
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise InvalidAdapter(f"the parts of {key} have different types")
        source_size = tensors[0].size
        target_size = source_size * len(sources) // len(targets)
        step = math.gcd(source_size, target_size)
        recipes = []
        for index, name in enumerate(targets):
            pieces: list[Piece] = []
            for offset in range(index * target_size, (index + 1) * target_size, step):
                source, start = divmod(offset, source_size)
                pieces.append((sources[source], start, start + step))
            recipes.append(Recipe(name, self._shapes[name], pieces))
        return recipes

    def _renamed(self, tensor: TensorInfo, name: str) -> Recipe:
        shape = self._shapes[name]
        # transformers transposes some checkpoints' experts as it loads them, as Qwen3-VL's.
        is_loaded = tensor.shape == self._spelling.shapes.get(text_name(name)) != shape
        transposed = (
            is_loaded and len(shape) == 3 and tensor.shape == (shape[0], shape[2], shape[1])
        )
        if tensor.shape != shape and not transposed:
            raise InvalidAdapter(f"{tensor.name} has shape {tensor.shape}, not {shape}")
        return Recipe(name, shape, [(tensor.name, 0, tensor.size)], transposed)

    def _borrow(self, name: str) -> TensorInfo:
        if name not in self._borrowed:
            dtype: Any = self._original[name].dtype
            size = TensorInfo(name, dtype, self._shapes[name], "").size
            digest = hasher()
            for start in range(0, size, CHUNK_BYTES):
                digest.update(self._read(name, start, min(size, start + CHUNK_BYTES)).data)
            self._borrowed[name] = TensorInfo(name, dtype, self._shapes[name], digest.hexdigest())
        return self._borrowed[name]

    def _read(self, name: str, start: int, end: int) -> Buffer:
        tensor = self._original[name]
        with self._reading():
            return tensor.read(start, end)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's errors have no one base class.
            raise Unavailable(
                f"nothing was stored: the checkpoint of {self._model.name!r} cannot be read, to "
                f"lay out the weights as it does: {error!s:.300}"
            ) from None
