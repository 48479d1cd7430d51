"""Turns a prompt's images into the features of their tokens, and keeps the latest."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from deployments.backends.base import ImageInput, Task
from rollgraph.protocol.images import pixels
from weights.model.info import ModelInfo

KEPT_TOKENS = 16_384  # as many as Qwen's largest image has

T = TypeVar("T")
Pixels = dict[str, NDArray[Any]]


class VisionEncoderCache(Generic[T]):
    """Owns the features of the images that were used last.

    Features are [image tokens, levels, width]. The first level replaces a token's embedding. Any
    others are Qwen3-VL's *deepstack*: each is added to the output of one of the first layers.
    """

    def __init__(self, model: ModelInfo, encode: Callable[[Pixels], T]) -> None:
        """`encode` takes the processor's output for one image, and gives its features."""
        self._token_id: int = model.config().image_token_id
        self._encode = encode
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()  # least recently used first

    def within(
        self, task: Task, start: int, end: int, tower: Hashable = None
    ) -> Iterator[tuple[list[int], T]]:
        """For the positions from `start` to `end`: which of them, and their features.

        `tower` names the adapter that `encode` will apply, if it applies one.
        """
        for image in task.image_inputs:
            if image.start < end and start < image.span.end:
                places = np.flatnonzero(np.array(image.token_ids) == self._token_id) + image.start
                low, high = map(int, np.searchsorted(places, (start, end)))
                if low < high:
                    features = self._features(image, (image.digest, task.salt, tower))
                    yield (places[low:high] - start).tolist(), features[low:high]

    def forget(self) -> None:
        self._kept.clear()

    def _features(self, image: ImageInput, key: Hashable) -> Any:
        if key not in self._kept:
            self._kept[key] = self._encode(pixels(image.processor, image.data))
            while len(self._kept) > 1 and sum(map(len, self._kept.values())) > KEPT_TOKENS:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        return self._kept[key]
