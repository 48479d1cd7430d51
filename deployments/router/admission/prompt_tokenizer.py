"""Turns prompts into token ids."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

from deployments.router.admission.chat_template import ChatTemplate
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest, PromptTooLong
from rollgraph.protocol.limits import max_prompt_size
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import Input
from weights.model import vision
from weights.model.info import ModelInfo


def is_chat(prompt: Input) -> TypeGuard[list[dict[str, Any]]]:
    return bool(prompt) and isinstance(prompt, list) and isinstance(prompt[0], dict)


class PromptTokenizer:
    """Owns the model's tokenizer and its chat template."""

    def __init__(self, model: ModelInfo, template: str | None, defaults: dict[str, Any]) -> None:
        """`template` is Jinja or a file of it, and `defaults` are its variables."""
        self._model = model
        self.vocabulary = Vocabulary.from_json(model.tokenizer_json)
        self.processor = vision.processor(model) if model.vision else None
        self._template = ChatTemplate(model, self.processor, template, defaults)
        self.reply_style = self._template.reply_style
        self._longest_token = max(map(len, self.vocabulary.tokenizer.get_vocab()))

    @property
    def template(self) -> str:
        return self._template.default

    def encode(
        self, prompt: Input, options: Options, must_fit: bool = False, images: Sequence[str] = ()
    ) -> list[int]:
        if is_chat(prompt):
            text, name = self.render(prompt, options), "messages"
        else:
            self.check_not_for_chat(options)
            if not isinstance(prompt, str):
                self._check_length(prompt, "prompt")
                return self.check_ids(prompt, "prompt")
            text, name = prompt, "prompt"
        return self.first_ids(self.whole_text(text, name, images, must_fit), name, options)

    def render(self, messages: list[Any], options: Options) -> str:
        return self._template.render(messages, options)

    def check_not_for_chat(self, options: Options) -> None:
        for name in ("tools", "chat_template_kwargs"):
            if getattr(options, name):
                raise InvalidRequest(f"{name} applies only to chat messages", name)

    def whole_text(self, text: str, name: str, images: Sequence[str], must_fit: bool) -> str:
        """With `images` in the places of its image tokens. `name` is the field that it is from."""
        self._check_length(text, name)
        if images and self.processor:
            first, *rest = text.split(mark := self.processor.mark)
            if len(rest) != len(images):
                raise InvalidRequest(
                    f"{name} has {mark} {len(rest)} times, for {len(images)} images", name
                )
            text = first + "".join(map(str.__add__, images, rest))
        most = self._model.max_model_len
        if must_fit and len(text) > most * self._longest_token:  # not worth tokenizing
            raise PromptTooLong.of(f"far over {most}", most, name)
        return text

    def first_ids(self, text: str, name: str, options: Options) -> list[int]:
        """Of a text that starts a sequence. A template writes its own special tokens."""
        asked = options.add_special_tokens
        special = name != "messages" if asked is None else asked
        return self._encoded(
            partial(self.vocabulary.encode, add_special_tokens=special), text, name
        )

    def later_ids(self, text: str, name: str) -> list[int]:
        return self._encoded(self.vocabulary.encode_piece, text, name)

    def piece(self, text: str) -> list[int]:
        """The ids of some text that is to follow other tokens."""
        ids = self.later_ids(text, "decoding")
        if text and not ids:
            raise InvalidRequest(
                f"decoding: the tokenizer makes nothing of {text!r:.80}", "decoding"
            )
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        self._check_length(token_ids, "token_ids")
        ids = self.check_ids(token_ids, "token_ids")
        return str(self.vocabulary.tokenizer.decode(ids, skip_special_tokens))

    def check_ids(self, ids: Any, name: str) -> list[int]:
        size = self._model.vocab_size
        if ids and not (min(ids) >= 0 and max(ids) < size):
            stray = next(token for token in ids if not 0 <= token < size)
            raise InvalidRequest(
                f"{name}: token id {stray} is outside the vocabulary (0 to {size - 1})", name
            )
        return list(ids)

    def _encoded(self, encode: Callable[[str], list[int]], text: str, name: str) -> list[int]:
        try:
            return self.check_ids(encode(text), name)
        except TypeError:
            raise InvalidRequest(f"{name} is not valid Unicode", name) from None

    def _check_length(self, prompt: str | list[Any], name: str) -> None:
        if len(prompt) > (most := max_prompt_size(self._model.max_model_len)):
            unit = "characters" if isinstance(prompt, str) else "token ids"
            raise PromptTooLong(f"{name} has {len(prompt)} {unit}, over the limit of {most}", name)
