"""A request's images: takes them out of its messages, reads them, and finds them in its ids."""

import base64
import re
import time
from dataclasses import dataclass
from typing import Any

import httpx

from deployments.backends.base import ImageInput
from deployments.router.admission.chat_template import IMAGE
from deployments.router.admission.prompt_tokenizer import PromptTokenizer
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.images import decode
from rollgraph.protocol.limits import MAX_MESSAGES
from rollgraph.protocol.wire import Input
from rollgraph.types import ImageLayout
from weights.config import ImageConfig
from weights.model import vision
from weights.model.info import ModelInfo

FETCH_S = 20.0
MB = 1 << 20


@dataclass(frozen=True)
class Image:
    """An image's file, once it has been checked."""

    data: bytes
    kind: str
    spelling: vision.Spelling

    @property
    def url(self) -> str:
        return f"data:{self.kind};base64,{base64.b64encode(self.data).decode()}"


class Images:
    """Owns the limits on images, and on the hosts that they may come from."""

    def __init__(self, model: ModelInfo, settings: ImageConfig, prompts: PromptTokenizer) -> None:
        self._model = model
        self._settings = settings
        self._prompts = prompts
        self._processor_settings = prompts.processor.settings if prompts.processor else {}

    def gather(self, prompt: Input, given: list[str] | None) -> tuple[Input, list[str]]:
        """The prompt with a mark in place of each image part, and the images' URLs."""
        urls: list[str] = []

        def marked(part: Any) -> Any:
            match part:
                case {
                    "type": "image_url" | "input_image",
                    "image_url": {"url": str(url)} | str(url),
                }:
                    urls.append(url)
                case {"type": "image", "url": str(url)} | {"type": "image", "image": str(url)}:
                    urls.append(url)
                case {"type": "image"} if given and len(part) == 1:
                    pass
                case {"type": "image" | "image_url" | "input_image"}:
                    raise InvalidRequest(
                        "messages: an image needs a URL, such as a data URL", "messages"
                    )
                case _:
                    return part
            return IMAGE

        def plain(message: Any) -> Any:
            if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
                return message
            return {**message, "content": [marked(part) for part in message["content"]]}

        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            if len(prompt) > MAX_MESSAGES:
                raise InvalidRequest(f"there are more than {MAX_MESSAGES} messages", "messages")
            prompt = [plain(message) for message in prompt]
        if urls and given:
            raise InvalidRequest("images: the messages have images of their own", "images")
        return prompt, given or urls

    def read(self, urls: list[str]) -> list[Image]:
        if not urls:
            return []
        if (processor := self._prompts.processor) is None:
            raise InvalidRequest(f"images: {vision.refusal(self._model)}", "images")
        if len(urls) > (most := self._settings.max_count):
            raise InvalidRequest(f"images: there are more than images.max_count, {most}", "images")
        images = []
        for index, url in enumerate(urls):
            try:
                images.append(self._checked(self._fetch(url), processor))
            except (ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
                raise InvalidRequest(f"images[{index}]: {error!s:.300}", "images") from None
        return images

    def locate(self, images: list[Image], ids: list[int], name: str) -> tuple[ImageInput, ...]:
        if (processor := self._prompts.processor) is None:
            return ()
        image_inputs, end = [], 0
        rest: list[int] = []  # the tokens around the images
        text = "".join(map(chr, ids)) if images else ""  # so that `str.find` can search the ids
        for index, image in enumerate(images):
            own = self._prompts.piece(image.spelling.text)
            if (start := text.find("".join(map(chr, own)), end)) < 0:
                raise InvalidRequest(f"{name}: the tokens of images[{index}] are not there", name)
            frame, grid = processor.frame, image.spelling.grid
            inside = own[frame : len(own) - frame]
            image_inputs.append(
                ImageInput(image.data, start + frame, inside, self._processor_settings, grid)
            )
            rest += ids[end:start]
            end = start + len(own)
        if processor.has_image(rest + ids[end:]):
            raise InvalidRequest(f"{name} has the tokens of an image that images lacks", "images")
        return tuple(image_inputs)

    def layout(self, image_inputs: tuple[ImageInput, ...]) -> ImageLayout | None:
        """What a trainer needs, besides the files."""
        if not (image_inputs and self._prompts.processor):
            return None
        spans = [image.span for image in image_inputs]
        return ImageLayout(self._processor_settings, self._prompts.processor.token_id, spans)

    def _checked(self, data: bytes, processor: vision.Processor) -> Image:
        self._check_size(len(data))
        image, kind = decode(data, self._settings.max_megapixels)
        return Image(data, kind, processor.spell(image))

    def _fetch(self, url: str) -> bytes:
        if head := re.match(r"data:[^,]{0,200};base64,", url):
            return base64.b64decode(url[head.end() :])
        if not url.startswith(("http://", "https://")):
            raise ValueError("it is neither a base64 data URL nor an HTTP one")
        address = httpx.URL(url)
        # A host alone stands for its default port, so that no other service on it can be reached.
        if address.netloc.decode() not in map(str.lower, self._settings.hosts):
            raise ValueError(f"{address.netloc.decode()!r} is not in the setting images.hosts")
        data, deadline = bytearray(), time.monotonic() + FETCH_S
        local = address.host in ("127.0.0.1", "localhost", "::1")  # no proxy can reach it
        plain = {"accept-encoding": "identity"}
        with httpx.stream(
            "GET", address, headers=plain, timeout=FETCH_S, trust_env=not local
        ) as reply:
            if reply.status_code != 200:  # a redirect could lead anywhere
                raise ValueError(f"its server answered {reply.status_code}")
            for chunk in reply.iter_raw():
                data += chunk
                self._check_size(len(data))
                if time.monotonic() > deadline:
                    raise ValueError(f"it did not arrive in {FETCH_S:g} s")
        return bytes(data)

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_mb * MB:
            raise ValueError(f"it is over images.max_mb, {self._settings.max_mb:g}")
