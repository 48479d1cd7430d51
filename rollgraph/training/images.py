"""The arguments with which a trainer's model sees a batch's images as the sampler saw them."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollgraph.errors import InvalidRequest
from rollgraph.protocol.images import pixels, rotary_positions
from rollgraph.types import ImageLayout

Layouts = list[ImageLayout | None]
Pixels = dict[str, NDArray[Any]]


def image_inputs(input_ids: Tensor, images: list[list[str]], layouts: Layouts) -> dict[str, Tensor]:
    """For rows of which at least one has images."""
    rows = _pixels_by_row(images, layouts)
    every = [image for row in rows for image in row]
    if "image_grid_thw" in every[0]:
        width = input_ids.shape[1]
        positions = [rotary_positions(one.spans if one else (), 0, width) for one in layouts]
        arrays = {name: np.concatenate([image[name] for image in every]) for name in every[0]}
        arrays["mm_token_type_ids"] = _in_spans(input_ids, layouts).astype(np.int64)
        arrays["position_ids"] = np.stack(positions, axis=1)
    else:
        arrays = {"pixel_values": _padded_tiles(rows)}
    return {name: torch.from_numpy(array).to(input_ids.device) for name, array in arrays.items()}


@contextlib.contextmanager
def hiding_strays(model: nn.Module, input_ids: Tensor, layouts: Layouts) -> Iterator[Tensor]:
    """Gives `input_ids` without the image tokens that stand for no image, such as sampled ones.

    The sampler took those as text, and transformers would refuse them. Within the block, the
    model's embedding gets the true ids, so only its search for the images is changed.
    """
    token_id = next(layout.token_id for layout in layouts if layout)
    outside = torch.from_numpy(~_in_spans(input_ids, layouts)).to(input_ids.device)
    strays = (input_ids == token_id) & outside
    if not strays.any():
        yield input_ids
        return
    # A wrapper, such as DistributedDataParallel, lacks the method.
    inner: Any = next(one for one in model.modules() if hasattr(one, "get_input_embeddings"))
    embedding = inner.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: input_ids.to(args[0].device)):
        yield input_ids.masked_fill(strays, 0 if token_id else 1)


def _pixels_by_row(images: list[list[str]], layouts: Layouts) -> list[list[Pixels]]:
    """The rows of a group have the same files, and each file is read once."""
    known: dict[str, Pixels] = {}
    settings = next((layout.processor for layout in layouts if layout), None)
    for urls, layout in zip(images, layouts, strict=True):
        if len(urls) != len(layout.spans if layout else ()):
            raise InvalidRequest("a row's images are not those of its image_layout", "items")
        if layout and layout.processor != settings:
            raise InvalidRequest("the rows' images were prepared in different ways", "items")
        for url in urls:
            if layout and url not in known:
                known[url] = pixels(layout.processor, base64.b64decode(url.partition(",")[2]))
    return [[known[url] for url in urls] for urls in images]


def _in_spans(input_ids: Tensor, layouts: Layouts) -> NDArray[np.bool_]:
    inside = np.zeros(tuple(input_ids.shape), bool)
    for row, layout in enumerate(layouts):
        for span in layout.spans if layout else ():
            inside[row, span.start : span.end] = True
    return inside


def _padded_tiles(rows: list[list[Pixels]]) -> NDArray[np.float32]:
    """As [rows, tiles, channels, height, width]. SmolVLM passes over a tile of zeros."""
    tiles = [[tile for image in row for tile in image["pixel_values"][0]] for row in rows]
    longest = max(tiles, key=len)
    padded = np.zeros((len(rows), len(longest), *longest[0].shape), np.float32)
    for number, row in enumerate(tiles):
        if row:
            padded[number, : len(row)] = row
    return padded
