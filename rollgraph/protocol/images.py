"""An image's pixels and positions. The engines and the trainer must compute both in one way."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollgraph.types import ImageSpan

if TYPE_CHECKING:  # A text model runs without Pillow.
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some others would run outside programs


def decode(data: bytes, max_megapixels: float | None = None) -> tuple["Image", str]:
    """Upright and in RGB, as transformers' `load_image` has it, and its media type."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as file:
            if not max_megapixels or file.width * file.height <= max_megapixels * 1e6:
                return ImageOps.exif_transpose(file).convert("RGB"), Image.MIME[str(file.format)]
    except Image.DecompressionBombError:
        pass
    except Exception as error:  # each format's reader has errors of its own
        raise ValueError(
            f"it is not a whole {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file"
        ) from error
    raise ValueError(f"it is over images.max_megapixels, {max_megapixels}")


def pillow_class(processor_type: str) -> Any:
    """transformers' image processor on Pillow. Its twin on torchvision gives other pixels."""
    import transformers

    return getattr(transformers, f"{processor_type}Pil")


def pixels(settings: Mapping[str, Any], data: bytes) -> dict[str, NDArray[Any]]:
    """The model's arguments for one image's file, under an image processor's `settings`."""
    processor = pillow_class(settings["image_processor_type"]).from_dict(dict(settings))
    arrays = processor([[decode(data)[0]]], return_tensors="np")
    # SmolVLM's tiles all have one size, so its mask of the padding says nothing.
    return {name: arrays[name] for name in ("pixel_values", "image_grid_thw") if name in arrays}


def rotary_positions(spans: Sequence[ImageSpan], start: int, end: int) -> NDArray[np.int64]:
    """The time, row and column of a sequence's tokens from `start` to `end`, as [3, tokens].

    This is Qwen's M-RoPE. Text counts up in all three. An image's tokens share one time and count
    along its grid, and the text after it goes on from the largest number so far.
    """
    passed = sum(_saving(span) for span in spans if span.end <= start)
    positions = np.tile(np.arange(start, end) - passed, (3, 1))
    for span in spans:
        if span.grid and start < span.end and span.start < end:
            cells = np.arange(max(start, span.start), min(end, span.end)) - span.start
            rows, columns = np.divmod(cells, span.grid[1])
            inside = slice(max(0, span.start - start), span.end - start)
            positions[:, inside] += np.stack([0 * cells, rows, columns]) - cells
            positions[:, inside.stop :] -= _saving(span)
    return positions


def _saving(span: ImageSpan) -> int:
    """How many fewer positions an image takes than it has tokens."""
    return span.end - span.start - max(span.grid) if span.grid else 0
