"""Which models take images, and the tokens that stand for an image in their prompts."""

import itertools
import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rollgraph.protocol.images import pillow_class
from weights.model.info import ModelInfo, SetupError

if TYPE_CHECKING:  # A text model runs without Pillow.
    from PIL.Image import Image


class Spelling(NamedTuple):
    """The text that stands for one image in a prompt."""

    text: str
    grid: tuple[int, int] | None = None  # as in `ImageSpan`


class Processor(ABC):
    """What the router and the backends must agree on about one model's images."""

    processor_type: ClassVar[str]
    option_keys: ClassVar[dict[str, str]]  # the keys of `images` that it takes, by its own names
    mark: ClassVar[str]  # what the chat template writes for an image
    frame: ClassVar[int] = 0  # the tokens at each end of a spelling that the model takes as text
    wants_parts: ClassVar[bool] = False  # its chat template takes no content that is a string

    def __init__(self, model: ModelInfo) -> None:
        from transformers import ProcessorMixin

        if model.image_options.keys() - self.option_keys.keys():
            keys = " and ".join(self.option_keys.values())
            raise SetupError(f"images: the size of a {model.family} model's is set by {keys} only")
        commit: dict[str, Any] = {"revision": model.revision}
        self.token_id: int = model.config().image_token_id
        # Not a whole processor, since Qwen's needs torchvision for its videos.
        self.config, _ = ProcessorMixin.get_processor_dict(model.source, **commit)
        self._images = pillow_class(self.processor_type).from_pretrained(
            model.source, **commit, **model.image_options
        )

    @property
    def settings(self) -> dict[str, Any]:
        """All that `rollgraph.protocol.images.pixels` needs, as JSON."""
        return dict(json.loads(self._images.to_json_string()))

    @abstractmethod
    def spell(self, image: "Image") -> Spelling:
        """Raises ValueError for an image that the model cannot take."""

    @abstractmethod
    def has_image(self, token_ids: list[int]) -> bool:
        """Whether these hold an image's tokens, rather than a few that were sampled."""


class TileProcessor(Processor):
    """SmolVLM's. It cuts an image into tiles of one size."""

    processor_type = "Idefics3ImageProcessor"
    option_keys: ClassVar = {"do_image_splitting": "splitting", "size": "longest_edge"}
    mark = "<image>"
    wants_parts = True

    def __init__(self, model: ModelInfo) -> None:
        from transformers.models.idefics3 import Idefics3Processor

        super().__init__(model)
        commit: dict[str, Any] = {"revision": model.revision}
        self._whole = Idefics3Processor.from_pretrained(model.source, backend="pil", **commit)

    def spell(self, image: "Image") -> Spelling:
        tiles = self._images([[image]], return_tensors="np", return_row_col_info=True)
        return Spelling(self._whole.replace_image_token(tiles, 0))

    def has_image(self, token_ids: list[int]) -> bool:
        return bool(token_ids.count(self.token_id) >= self._whole.image_seq_len)


class GridProcessor(Processor):
    """Qwen's. It keeps an image whole, with a token for each cell of a grid."""

    processor_type = "Qwen2VLImageProcessor"
    option_keys: ClassVar = {"max_pixels": "max_pixels"}
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    frame = 1

    def __init__(self, model: ModelInfo) -> None:
        super().__init__(model)
        self._start_token_id: int = model.config().vision_start_token_id
        size = self._images.size
        size.shortest_edge = min(size.shortest_edge, size.longest_edge)  # Both count pixels.
        self._cell: int = self._images.patch_size * self._images.merge_size

    def spell(self, image: "Image") -> Spelling:
        rows, columns = (side // self._cell for side in self._size(image))
        text = f"<|vision_start|>{'<|image_pad|>' * rows * columns}<|vision_end|>"
        return Spelling(text, (rows, columns))

    def has_image(self, token_ids: list[int]) -> bool:
        if self.token_id not in token_ids:
            return False
        return (self._start_token_id, self.token_id) in itertools.pairwise(token_ids)

    def _size(self, image: "Image") -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if not self._images.do_resize:
            if image.height % self._cell or image.width % self._cell:
                raise ValueError(f"its sides must be multiples of {self._cell} pixels")
            return image.height, image.width
        size = self._images.size
        height, width = smart_resize(
            image.height, image.width, self._cell, size.shortest_edge, size.longest_edge
        )
        return height, width


FAMILIES: dict[str, type[Processor]] = {
    "idefics3": TileProcessor,
    "qwen2_5_vl": GridProcessor,
    "qwen3_vl": GridProcessor,
    "qwen3_vl_moe": GridProcessor,
    "qwen3_5": GridProcessor,
    "qwen3_5_moe": GridProcessor,
}


def takes_images(family: str, folder: Path) -> bool:
    """A checkpoint that was saved without its image processor is served as text."""
    if family not in FAMILIES:
        return False
    if (folder / "preprocessor_config.json").exists():
        return True
    whole = folder / "processor_config.json"
    return whole.exists() and b'"image_processor"' in whole.read_bytes()


def refusal(model: ModelInfo) -> str:
    """Why a model without `vision` takes no images."""
    if model.family in FAMILIES:
        return f"{model.name!r} takes only text, as it was saved without its image processor"
    if model.multimodal:
        families = ", ".join(FAMILIES)
        return f"{model.name!r} takes only text: it is a {model.family}, and images need {families}"
    return f"{model.name!r} takes only text"


def processor(model: ModelInfo) -> Processor:
    return FAMILIES[model.family](model)
