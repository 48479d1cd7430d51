"""An image's pixels and positions. The engines and the trainer must compute both in one way."""

import io
from collections.abc import Iterable, Mapping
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


def rotary_positions(spans: Iterable[ImageSpan], start: int, end: int) -> NDArray[np.int64]:
    """The time, row and column of a sequence's tokens from `start` to `end`, as [3, tokens].

    This is Qwen's M-RoPE. Text counts up in all three. An image's tokens share one time and count
    along its grid, and the text after it goes on from the largest number so far.
    """
    places = np.arange(start, end)
    positions = np.tile(places, (3, 1))
    saved = 0  # how far the count is behind the number of tokens
    for span in spans:
        if span.grid is None or span.start >= end:
            continue
        inside = (span.start <= places) & (places < span.end)
        rows, columns = np.divmod(places[inside] - span.start, span.grid[1])
        positions[:, inside] = span.start - saved + np.stack([0 * rows, rows, columns])
        saved += span.end - span.start - max(span.grid)
        after = places >= span.end
        positions[:, after] = places[after] - saved
    return positions
