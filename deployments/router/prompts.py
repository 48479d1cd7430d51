"""Turns prompts into token ids."""

import contextlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from deployments.router.history import History
from deployments.vocabulary import Vocabulary
from rollgraph._options import Options
from rollgraph._wire import Input
from rollgraph.errors import InvalidRequest
from weights import vision
from weights.model_info import ModelInfo, SetupError

IMAGE = {"type": "image"}  # in a message, once its image has been taken out
# These are arguments of `apply_chat_template` itself. One of them would run a caller's Jinja.
_NOT_VARIABLES = frozenset(
    {"conversation", "messages", "chat_template", "tools", "tokenize", "tokenizer_kwargs"}
    | {"padding", "truncation", "max_length", "return_tensors", "return_dict"}
    | {"return_assistant_tokens_mask"}
)


class Prompts:
    def __init__(self, model: ModelInfo, template: str | None, defaults: dict[str, Any]) -> None:
        """`template` is Jinja or a file of it, and `defaults` are its variables."""
        from transformers import AutoTokenizer  # slow, and only the router needs it

        self._model, self._defaults = model, defaults
        self._chat: Any = AutoTokenizer.from_pretrained(
            model.source, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
        self.vocabulary = Vocabulary.from_json(model.tokenizer_json)
        self.processor = vision.processor(model) if model.vision else None
        if self.processor:  # its template knows images, and the tokenizer's may not
            self._chat.chat_template = self.processor.chat_template or self._chat.chat_template
        self._longest_token = max(map(len, self.vocabulary.tokenizer.get_vocab()))
        if template:
            try:
                self._chat.chat_template = (
                    template if "{" in template else Path(template).read_text()
                )
            except OSError as error:
                raise SetupError(f"chat_template is neither Jinja nor a file: {error}") from error

    @property
    def template(self) -> str:
        """To look for words in. A model may have several."""
        return str(self._chat.chat_template or "")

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
            text, special, name = (
                self._render(prompt, options),
                bool(options.add_special_tokens),
                "messages",
            )
        elif stray := next(
            (n for n in ("tools", "chat_template_kwargs") if getattr(options, n)), None
        ):
            raise InvalidRequest(f"{stray} applies only to chat messages", stray)
        elif isinstance(prompt, str):
            text, special, name = prompt, options.add_special_tokens is not False, "prompt"
        else:
            return self.check_ids(prompt, "prompt"), None
        if images and self.processor:
            first, *rest = text.split(mark := self.processor.image_token)
            if len(rest) != len(images):
                raise InvalidRequest(
                    f"{name} has {mark} {len(rest)} times, for {len(images)} images", name
                )
            text = first + "".join(map(str.__add__, images, rest))
        most = self._model.max_model_len
        if must_fit and len(text) > most * self._longest_token:  # not worth tokenizing
            raise InvalidRequest(f"{name} is far longer than max_model_len, {most} tokens", name)
        if history and (found := history.begun_by_text(text)):
            turn, size = found
            rest = self._encoded(self.vocabulary.encode_piece, text[size:], name)
            return turn.all_ids() + rest, text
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

    def question(self, prompt: Any) -> str:
        """A chat's last user message, or all of another prompt."""
        if isinstance(prompt, str):
            return prompt
        if not isinstance(prompt[0], dict):
            return self.decode(prompt)
        content = next((m["content"] for m in prompt[::-1] if m["role"] == "user"), "")
        parts = content if isinstance(content, list) else [content]
        return "\n".join(filter(None, map(_part_text, parts)))

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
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

    def _render(self, messages: list[Any], options: Options) -> str:
        if not self._chat.chat_template:
            raise InvalidRequest(
                "the model has no chat template: send text, or set chat_template in the config",
                "messages",
            )
        variables = {**self._defaults, **(options.chat_template_kwargs or {})}
        if reserved := _NOT_VARIABLES & variables.keys():
            name = "chat_template_kwargs"
            raise InvalidRequest(f"{name}: {min(reserved)!r} cannot be set", name)
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        for message in plain:
            if message["role"] == "developer" and "developer" not in self.template:
                message["role"] = "system"
            if "tool_calls" in message and "tool_calls" not in self.template:  # it would drop them
                written = [message["content"], *map(_written_call, message["tool_calls"])]
                message["content"] = "\n".join(filter(None, written))
            if self.processor and isinstance(message["content"], str):  # its template wants parts
                message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            text = self._chat.apply_chat_template(
                plain, tools=options.tools, tokenize=False, **variables
            )
        except Exception as error:
            raise InvalidRequest(f"the chat template refused them: {error}", "messages") from None
        return str(text)


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"messages[{index}] has no role", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "" if plain["role"] == "assistant" else None)
    parts = content if isinstance(content, list) else [content]
    texts = [_part_text(part) for part in parts]
    if not isinstance(content, str | list) or any(
        t is None and p is not IMAGE for p, t in zip(parts, texts, strict=True)
    ):
        raise InvalidRequest(f"messages[{index}].content must be text", "messages")
    if None in texts:
        content = [IMAGE if text is None else {"type": "text", "text": text} for text in texts]
    else:
        content = "\n".join(map(str, texts))
    if "reasoning" in plain:  # vLLM's name, and the templates'
        plain.setdefault("reasoning_content", plain["reasoning"])
    if isinstance(calls := plain.pop("tool_calls", None), list) and calls:
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    elif calls:
        raise InvalidRequest(f"messages[{index}].tool_calls must be a list", "messages")
    return {**plain, "content": content}


def _part_text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        part = part.get("text")
    elif isinstance(part, dict) and part.get("type") == "refusal":
        part = part.get("refusal")
    return part if isinstance(part, str) else None


def _written_call(call: Any) -> str:
    """In Qwen's format, as the chat route reads calls from such a model."""
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
            return f"<tool_call>\n{text}\n</tool_call>"
    raise InvalidRequest("each of tool_calls needs a function's name and arguments", "messages")


def _plain_call(call: Any) -> Any:
    """OpenAI has arguments as a string of JSON, which a template would quote a second time."""
    with contextlib.suppress(TypeError, KeyError, ValueError, RecursionError):
        arguments = json.loads(call["function"]["arguments"] or "{}")
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
