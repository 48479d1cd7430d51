"""Turns chat messages into text. What the model's template would drop is shown, or refused."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from deployments.protocol import ReplyStyle
from deployments.replies import formats, thoughts
from deployments.router.admission import call_style
from deployments.router.admission.call_style import CallStyle, Message
from deployments.router.admission.private_api import template_environment
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.limits import MAX_MESSAGES_SIZE, check_size
from rollgraph.protocol.options import Options, did_you_mean
from weights.model.info import ModelInfo, SetupError
from weights.model.vision import Processor

IMAGE = {"type": "image"}  # in a message, once its image has been taken out
# These are arguments of `apply_chat_template` itself. One of them would run a caller's Jinja.
_NOT_VARIABLES = frozenset(
    {"conversation", "messages", "chat_template", "tools", "tokenize", "tokenizer_kwargs"}
    | {"padding", "truncation", "max_length", "return_tensors", "return_dict"}
    | {"return_assistant_tokens_mask"}
)
# Any template takes these. transformers reads the first two, and we read the third. Clients send
# the last two to every model, and one that does not reason has nothing to do for them.
_ALWAYS_TAKEN = frozenset(
    {"add_generation_prompt", "continue_final_message", formats.VARIABLE}
    | {"enable_thinking", "reasoning_effort"}
)
_KWARGS = "chat_template_kwargs"


class ChatTemplate:
    """Owns the model's template, and the default values of its variables."""

    def __init__(
        self,
        model: ModelInfo,
        processor: Processor | None,
        template: str | None,
        defaults: dict[str, Any],
    ) -> None:
        """`template` is Jinja or a file of it, to use in place of the model's own."""
        from transformers import AutoTokenizer  # slow, and only the router needs it

        self._chat: Any = AutoTokenizer.from_pretrained(
            model.source,
            revision=model.revision,
            trust_remote_code=model.trust_remote_code,
            mistral_format=False,  # mistral_common, if it is installed, would take over
        )
        self._wants_parts = processor is not None and processor.wants_parts
        self._defaults = defaults
        if processor:  # its template knows images, and the tokenizer's may not
            self._chat.chat_template = (
                processor.config.get("chat_template") or self._chat.chat_template
            )
        if template:
            try:
                self._chat.chat_template = (
                    template if "{" in template else Path(template).read_text()
                )
            except OSError as error:
                raise SetupError(f"chat_template is neither Jinja nor a file: {error}") from error
        try:
            self._check_keys(defaults)
        except InvalidRequest as error:
            raise SetupError(str(error)) from None
        thought = thoughts.name_in(self.source)
        self._style = self._find_style(thoughts.THOUGHTS[thought or "think"])
        self.reply_style = ReplyStyle(self._style.format, thought)

    @property
    def source(self) -> str:
        """To look for words in. A model may have several templates."""
        return str(self._chat.chat_template or "")

    @property
    def default(self) -> str:
        """The Jinja that renders a chat with no tools. It is empty if there is none."""
        own = self._chat.chat_template or ""
        return str(own.get("default", "") if isinstance(own, dict) else own)

    def render(self, messages: list[Any], options: Options) -> str:
        if not self._chat.chat_template:
            raise InvalidRequest(
                "the model has no chat template: send text, or set chat_template in the config",
                "messages",
            )
        check_size(messages, "messages", MAX_MESSAGES_SIZE)
        self._check_keys(given := options.chat_template_kwargs or {})
        variables = self._defaults | given
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        try:
            return self._render(messages, options.tools, variables, self._style)
        except InvalidRequest:
            raise
        except Exception as error:
            raise InvalidRequest(f"the chat template refused them: {error}", "messages") from None

    def _find_style(self, thought: thoughts.Thought) -> CallStyle:
        def render(messages: list[Message], style: CallStyle, prompts: bool) -> str:
            variables = self._defaults | {"add_generation_prompt": prompts}
            return self._render(messages, call_style.TOOLS, variables, style)

        try:
            template = self._chat.get_chat_template(tools=call_style.TOOLS)
            shows_tools = "tools" in _variables(template)
        except (ValueError, jinja2.TemplateError):  # it is missing or broken, as each chat is told
            return CallStyle("qwen")
        return call_style.find_style(render, template, shows_tools, thought)

    def _render(
        self,
        given: list[Any],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        style: CallStyle,
    ) -> str:
        template = self._chat.get_chat_template(tools=tools)
        asked = variables.pop(formats.VARIABLE, "auto")
        format = formats.choose(asked, style.format or "qwen")
        messages = [_plain_message(index, message) for index, message in enumerate(given)]
        messages = style.adapt(messages, format)
        description = ""
        if tools and "tools" not in _variables(template):
            # Not in a system message of its own: some templates have no such role.
            description = format.describe(tools)
            messages[0] = _with_preface(messages[0], description)
        for message in messages:
            if message["role"] == "developer" and "developer" not in template:
                message["role"] = "system"
            if "reasoning_content" in message and "reasoning_content" not in template:
                # gpt-oss and LFM2 have this name for it. gpt-oss refuses it in a full message.
                is_full = message["content"] and "tool_calls" in message
                if not (is_full and style.format == "gpt_oss"):
                    message.setdefault("thinking", message["reasoning_content"])
            if self._wants_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        text = self._chat.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        if description not in text:
            raise InvalidRequest(
                "tools: the chat template has no place for them, and drops the first message, "
                "which would describe them",
                "tools",
            )
        return str(text)

    def _check_keys(self, variables: dict[str, Any]) -> None:
        if reserved := _NOT_VARIABLES & variables.keys():
            raise InvalidRequest(f"{_KWARGS}: {min(reserved)!r} cannot be set", _KWARGS)
        if not (keys := variables.keys() - _ALWAYS_TAKEN):
            return
        own = self._chat.chat_template or ""
        try:
            templates = own.values() if isinstance(own, dict) else [own]
            known = _ALWAYS_TAKEN.union(*map(_variables, templates))
        except jinja2.TemplateError as error:
            raise InvalidRequest(f"the chat template is not valid: {error}", _KWARGS) from None
        if strays := keys - known:
            key = f"{min(strays):.200}"
            hint = did_you_mean(key, known - _NOT_VARIABLES)
            raise InvalidRequest(f"{_KWARGS}: the template does not use {key!r}{hint}", _KWARGS)


@functools.cache
def _variables(template: str) -> frozenset[str]:
    """The names that a template reads from its caller."""
    environment = template_environment(template)
    return frozenset(jinja2.meta.find_undeclared_variables(environment.parse(template)))


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"messages[{index}] has no role", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "" if plain["role"] == "assistant" else None)
    parts = content if isinstance(content, list) else [content]
    texts = [part_text(part) for part in parts]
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


def part_text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        part = part.get("text")
    elif isinstance(part, dict) and part.get("type") == "refusal":
        part = part.get("refusal")
    return part if isinstance(part, str) else None


def _with_preface(message: Message, preface: str) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": f"{preface}\n\n{content}"}
    return {**message, "content": [{"type": "text", "text": f"{preface}\n\n"}, *content]}


def _plain_call(call: Any) -> Any:
    """OpenAI has arguments as a string of JSON, which a template would quote a second time."""
    with contextlib.suppress(TypeError, KeyError, ValueError, RecursionError):
        arguments = json.loads(call["function"]["arguments"] or "{}")
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
