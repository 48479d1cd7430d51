"""Where each of transformers' matrices lies in mlx-lm's model, and so where its adapter goes.

mlx-lm renames, splits and folds matrices as it loads them. Their values tell where they went, so
no family needs rules of its own. A matrix that mlx-lm has changed in another way has no site.
"""

import hashlib
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rollgraph.protocol.tensors import Array
from weights.names import text_name

Part = Literal["whole", "embedding", "head", "first", "second", "even", "odd", "keys", "values"]

_SPLITS: tuple[tuple[Part, ...], ...] = (("whole",), ("first", "second"), ("even", "odd"))


class Site(NamedTuple):
    """A module of mlx-lm's model, and the part of a matrix that it holds."""

    path: str
    part: Part


Sites = dict[str, list[Site]]
"""By the keys of an `Adapter`."""


def outputs_of(part: Part, matrix: Array, text: Any) -> Array:
    """The rows of a matrix [..., out, n] that belong to a part. `text` is the model's config."""
    half = matrix.shape[-2] // 2
    if part in ("keys", "values"):  # Latent attention has them apart, for each head.
        heads = matrix.reshape(text.num_attention_heads, -1, matrix.shape[-1])
        keys, values = np.split(heads, [text.qk_nope_head_dim], axis=1)
        return keys if part == "keys" else values
    rows = {
        "first": slice(half),
        "second": slice(half, None),
        "even": slice(0, None, 2),
        "odd": slice(1, None, 2),
    }
    return matrix[..., rows.get(part, slice(None)), :]


def find_sites(reference: Any, model: Any) -> Sites:
    """For transformers' model and mlx-lm's, which have the same random weights in float32."""
    text = reference.config.get_text_config()
    paths: dict[bytes, str] = {
        _digest(np.asarray(module["weight"])): path
        for path, module in model.named_modules()
        if "weight" in module
    }

    def path_of(part: Part, matrix: Array) -> str:
        rows = outputs_of(part, matrix, text)
        return paths.get(_digest(rows.swapaxes(-1, -2) if part == "keys" else rows), "")

    sites = {}
    for name, parameter in reference.named_parameters(remove_duplicate=False):
        if parameter.dim() < 2:
            continue
        matrix = parameter.detach().numpy()
        candidates = (
            [Site(path_of(part, oriented), part) for part in split]
            for split, oriented in _layouts(reference, name, matrix)
        )
        if found := next((c for c in candidates if all(site.path for site in c)), None):
            sites[text_name(name.removesuffix(".weight"))] = found
    return sites


def _layouts(reference: Any, name: str, matrix: Array) -> list[tuple[tuple[Part, ...], Array]]:
    """The ways in which mlx-lm may hold a matrix. transformers stores some as [in, out]."""
    module = reference.get_submodule(name.rpartition(".")[0])
    if module is reference.get_output_embeddings():
        return [(("head",), matrix)]
    if isinstance(module, torch.nn.Embedding):
        return [(("embedding",), matrix)]
    if name.endswith(".kv_b_proj.weight"):
        return [(("whole",), matrix), (("keys", "values"), matrix)]
    return [(split, each) for each in (matrix, matrix.swapaxes(-1, -2)) for split in _SPLITS]


def _digest(matrix: Array) -> bytes:
    return hashlib.sha256(matrix.tobytes()).digest()
