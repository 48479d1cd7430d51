"""What the router and the backends must agree on about a vision model's images."""

import io
from typing import Any

from PIL import Image, ImageOps

from weights.model.info import ModelInfo

FAMILIES = ("idefics3",)  # SmolVLM's
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some others would run outside programs


def processor(model: ModelInfo) -> Any:
    """Always on Pillow: torchvision, if it happens to be installed, gives other pixels."""
    from transformers.models.idefics3 import Idefics3ImageProcessorPil, Idefics3Processor

    commit: dict[str, Any] = {"revision": model.revision}
    loaded = Idefics3Processor.from_pretrained(model.source, backend="pil", **commit)
    loaded.image_processor = Idefics3ImageProcessorPil.from_pretrained(
        model.source, **commit, **model.image_options
    )
    return loaded


def decode(data: bytes, max_megapixels: float | None = None) -> tuple[Image.Image, str]:
    """Upright and in RGB, as transformers' `load_image` has it, and its media type."""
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


def tiles(processor: Any, image: Image.Image) -> Any:
    """`pixel_values` as [1, tiles, channels, height, width], and their `rows` and `cols`."""
    return processor.image_processor([[image]], return_tensors="np", return_row_col_info=True)


def spelling(processor: Any, image: Image.Image) -> str:
    """The text that stands for an image in a prompt."""
    return str(processor.replace_image_token(tiles(processor, image), 0))
