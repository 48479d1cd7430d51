"""Turns prompts into token ids."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from deployments.router.admission.chat_template import ChatTemplate
from deployments.router.sessions.history import History
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest, PromptTooLong
from rollgraph.protocol.limits import max_prompt_size
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import Input
from weights.model import vision
from weights.model.info import ModelInfo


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
        return self._template.source

    def encode(
        self,
        prompt: Input,
        options: Options,
        history: History | None = None,
        must_fit: bool = False,
        images: Sequence[str] = (),
    ) -> tuple[list[int], str | None]:
        """The ids, and their text if they came from one.

        A `history` lends its turns' ids. `images` take the places of the text's image tokens.
        """
        if prompt and isinstance(prompt, list) and isinstance(prompt[0], dict):
            text = self._template.render(prompt, options)
            special, name = bool(options.add_special_tokens), "messages"
        elif stray := next(
            (n for n in ("tools", "chat_template_kwargs") if getattr(options, n)), None
        ):
            raise InvalidRequest(f"{stray} applies only to chat messages", stray)
        elif isinstance(prompt, str):
            text, special, name = prompt, options.add_special_tokens is not False, "prompt"
        else:
            self._check_length(prompt, "prompt")
            return self.check_ids(prompt, "prompt"), None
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
        if history and (found := history.begun_by_text(text)):
            turn, size = found
            added = self._encoded(self.vocabulary.encode_piece, text[size:], name)
            return turn.all_ids() + added, text
        encode = partial(self.vocabulary.encode, add_special_tokens=special)
        return self._encoded(encode, text, name), text

    def piece(self, text: str) -> list[int]:
        """The ids of some text that is to follow other tokens."""
        ids = self._encoded(self.vocabulary.encode_piece, text, "decoding")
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
