"""Reads full weights from whatever `publish` was given.

Only a few tensors and one chunk are ever copied at a time.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rollgraph import private_api
from rollgraph.errors import InvalidAdapter
from rollgraph.export import adapter_folders
from rollgraph.export.values import Whole, check_whole, is_mlx_module, plain_config
from rollgraph.protocol import folders
from rollgraph.protocol.folders import INDEX_FILE, WEIGHTS_FILE, Checked
from rollgraph.protocol.patches import digest_of
from rollgraph.protocol.tensors import Buffer, split
from rollgraph.protocol.wire import Piece, Recipe, TensorInfo

CHUNK_BYTES = 16 << 20

WRAPPERS = re.compile(
    r"^(module\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

_Stored = tuple[str, Iterable[int], Callable[[], Buffer]]  # its type, its shape, and its bytes


class Checkpoint:
    """Owns the list of a model's tensors, and reads each one again when it is to be sent."""

    def __init__(
        self,
        tensors: Mapping[str, _Stored],
        config: dict[str, Any] | None,
        digests: Mapping[str, str] | None = None,
    ) -> None:
        """`digests` has those that are known already."""
        self.config = config
        self.manifest = []
        self._tensors = tensors
        self.read = lru_cache(1)(lambda name: tensors[name][2]())
        for name, (stored_as, shape, _) in sorted(tensors.items()):
            dtype: Any = _DTYPES.get(stored_as, stored_as)
            if dtype not in _DTYPES.values():
                raise InvalidAdapter(f"{name} has type {dtype}; weights have {', '.join(_DTYPES)}")
            digest = (digests or {}).get(name) or digest_of(self.read(name))
            self.manifest.append(TensorInfo(name, dtype, tuple(shape), digest))

    def gather(self, pieces: list[Piece]) -> Buffer:
        return np.concatenate([self.read(name)[start:end] for name, start, end in pieces])

    def remade(self, recipes: list[Recipe]) -> "Checkpoint":
        """The same weights, under other names and with their experts fused or apart."""
        # The experts of a layer are cut from its two fused tensors in turns.
        read = lru_cache(2)(lambda name: self._tensors[name][2]())

        def make(recipe: Recipe) -> Buffer:
            parts = [read(name)[start:end] for name, start, end in recipe.pieces]
            data = parts[0] if len(parts) == 1 else np.concatenate(parts)
            if recipe.transposed:
                *outer, rows, columns = recipe.shape
                return data.reshape(*outer, columns, rows, -1).swapaxes(-2, -3).flatten()
            return data

        own = {tensor.name: tensor for tensor in self.manifest}
        tensors: dict[str, _Stored] = {}
        digests = {}
        for recipe in recipes:
            source = own[recipe.pieces[0][0]]
            tensors[recipe.name] = source.dtype, recipe.shape, partial(make, recipe)
            if recipe.pieces == [(source.name, 0, source.size)] and not recipe.transposed:
                digests[recipe.name] = source.digest
        return Checkpoint(tensors, self.config, digests)


def chunks(sizes: Mapping[str, int]) -> Iterator[list[Piece]]:
    """Small tensors or files share a chunk, and a large one spans several."""
    pieces, room = list[Piece](), CHUNK_BYTES
    for name, size in sizes.items():
        start = 0
        while start < size:
            end = min(size, start + room)
            pieces.append((name, start, end))
            start, room = end, room - (end - start)
            if not room:
                yield pieces
                pieces, room = [], CHUNK_BYTES
    if pieces:
        yield pieces


def read(source: Any, config: Any, whole: Whole | None = None) -> Checkpoint | None:
    """None if `source` is not full weights: then it must be an adapter."""
    if config is not None:
        return None
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        signs = ("config.json", WEIGHTS_FILE, INDEX_FILE)
        is_model = any(os.path.exists(folder / name) for name in signs)
        return from_folder(folder) if is_model and not adapter_folders.find(folder) else None
    if is_mlx_module(source):
        state = dict(sys.modules["mlx.utils"].tree_flatten(source.parameters()))
        return _from_state(state, None)
    if isinstance(source, Mapping):
        return _from_state(source, None, whole)
    while not hasattr(source, "config") and hasattr(source, "module"):  # DDP and its like
        source = source.module
    source = private_api.uncompiled(source)
    if hasattr(source, "peft_config") or not hasattr(source, "save_pretrained"):
        return None
    for name, tensor in source.named_parameters():  # on a sharded model, state_dict() is collective
        check_whole(name, tensor, whole is not None)
    if whole:  # `as_saved` would gather all fused experts at once. The graph's recipes do its work.
        return _from_state(source.state_dict(keep_vars=True), plain_config(source.config), whole)
    state = {
        WRAPPERS.sub("", name): tensor.detach() for name, tensor in source.state_dict().items()
    }
    return _from_state(private_api.as_saved(source, state), plain_config(source.config))


def from_folder(folder: Path, checked: Checked = Path) -> Checkpoint:
    """Every file goes through `checked` before it is opened."""
    tensors: dict[str, _Stored] = {}
    try:
        files = folders.weights_files(folder, checked)
        if not folders.has_weights(folder):
            raise InvalidAdapter(f"{folder} has no {WEIGHTS_FILE}, and weights are never unpickled")
        file = checked(folder / "config.json")
        config = plain_config(json.loads(file.read_text("utf-8-sig"))) if file.exists() else None
        for name in files:
            header, _, data = split(np.memmap(checked(folder / name), np.uint8, "r"))
            for key, entry in header.items():
                view = data[slice(*entry["data_offsets"])]
                tensors[key] = entry["dtype"], entry["shape"], partial(np.asarray, view)
        return Checkpoint(tensors, config)
    except folders.UNREADABLE as error:
        raise InvalidAdapter(f"{folder} is not a whole checkpoint: {error}") from None


def _from_state(
    state: Mapping[Any, Any], config: dict[str, Any] | None, whole: Whole | None = None
) -> Checkpoint | None:
    tensors: dict[str, _Stored] = {}
    for name, tensor in state.items():
        check_whole(name, tensor, whole is not None)
        if "lora_" in name:
            return None
        if not hasattr(tensor, "dtype"):
            raise InvalidAdapter(f"{name} is not a tensor")
        dtype = str(tensor.dtype).rpartition(".")[2]
        tensors[WRAPPERS.sub("", name)] = dtype, tensor.shape, partial(_bytes, tensor, whole)
    return Checkpoint(tensors, config)


def _bytes(tensor: Any, whole: Whole | None) -> Buffer:
    tensor = whole(tensor) if whole else tensor
    if hasattr(tensor, "detach"):
        tensor = (
            tensor.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy()
        )
    elif not isinstance(tensor, np.ndarray):
        tensor = np.array(tensor.reshape(-1).view(sys.modules["mlx.core"].uint8))
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
