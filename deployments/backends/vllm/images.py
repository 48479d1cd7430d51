"""Hands images to vLLM so that it sees the pixels that the other pools and the trainer see.

vLLM installs torchvision, on which transformers' processors resize differently from Pillow.
"""

import asyncio
from typing import Any

from PIL import Image

from deployments.backends.base import NO_ENCODER, EngineSpec, ImageInput
from rollgraph.protocol.images import decode
from weights.model import vision
from weights.model.info import ModelInfo


def image_arguments(spec: EngineSpec) -> dict[str, Any]:
    """The engine's arguments, for a model that takes images."""
    processor = vision.processor(spec.model)
    arguments: dict[str, Any] = {"skip_mm_profiling": not spec.gpus}
    if isinstance(processor, vision.TileProcessor):
        return arguments | {"mm_processor_kwargs": {**spec.model.image_options, "backend": "pil"}}
    # Qwen's images arrive resized. vLLM keeps room for the largest, and none for a video.
    largest = {"images_kwargs": {"size": processor.settings["size"]}}
    return arguments | {"mm_processor_kwargs": largest, "limit_mm_per_prompt": {"video": 0}}


class ImagePrompts:
    """Turns our prompts into vLLM's, which have one token for each image until it renders them."""

    def __init__(self, model: ModelInfo) -> None:
        self._token_id: int | None = model.config().image_token_id if model.vision else None

    async def render(
        self, renderer: Any, given: dict[str, Any], image_inputs: tuple[ImageInput, ...]
    ) -> Any:
        """`given` has the whole prompt's ids, and so has the result."""
        if not image_inputs:
            return (await renderer.render_cmpl_async([given]))[0]
        if self._token_id is None:
            raise RuntimeError(NO_ENCODER)
        prompt = given["prompt_token_ids"]
        # vLLM would take an image token that an earlier turn sampled for the place of an image.
        masked = [0 if token == self._token_id else token for token in prompt]
        short = list(masked)
        for image in reversed(image_inputs):
            masked[image.start : image.span.end] = image.token_ids
            short[image.start : image.span.end] = [self._token_id]
        images = await asyncio.to_thread(list, map(_prepared, image_inputs))
        given = given | {"prompt_token_ids": short, "multi_modal_data": {"image": images}}
        if image_inputs[0].grid:
            given["mm_processor_kwargs"] = {"do_resize": False}
        [rendered] = await renderer.render_cmpl_async([given])
        if rendered["prompt_token_ids"] != masked:
            raise RuntimeError("it lays the images out in other tokens than the prompt's")
        return rendered | {"prompt_token_ids": prompt}


def _prepared(image_input: ImageInput) -> Image.Image:
    image, settings = decode(image_input.data)[0], image_input.processor
    if image_input.grid is None:
        return image
    rows, columns = image_input.grid
    cell = settings["patch_size"] * settings["merge_size"]
    return image.resize((columns * cell, rows * cell), settings["resample"])
