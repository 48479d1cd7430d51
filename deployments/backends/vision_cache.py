"""Turns a prompt's images into the embeddings of their tokens."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from deployments.backends.base import ImageInput
from rollgraph.protocol.images import pixels
from rollgraph.protocol.tensors import Array
from weights.model import vision
from weights.model.info import ModelInfo

KEPT = 32  # images. The encoder takes no adapter, so their embeddings hold for every version.

T = TypeVar("T")


class VisionEncoderCache(Generic[T]):
    """Owns the embeddings of the images that were used last."""

    def __init__(self, model: ModelInfo, encode: Callable[[Array], T]) -> None:
        """`encode` takes [tiles, channels, height, width], and gives a row for each image token."""
        processor = vision.processor(model)
        self._token_id = processor.token_id

        @functools.lru_cache(maxsize=KEPT)
        def embeddings(data: bytes) -> Any:
            return encode(pixels(processor.settings, data)["pixel_values"][0])

        self._embeddings = embeddings

    def within(
        self, image_inputs: tuple[ImageInput, ...], start: int, end: int
    ) -> Iterator[tuple[list[int], T]]:
        """For the positions from `start` to `end`: which of them, and their embeddings."""
        for image in image_inputs:
            if image.start < end and start < image.start + len(image.token_ids):
                places = np.flatnonzero(np.array(image.token_ids) == self._token_id) + image.start
                low, high = map(int, np.searchsorted(places, (start, end)))
                if low < high:
                    embeddings = self._embeddings(image.data)[low:high]
                    yield (places[low:high] - start).tolist(), embeddings
