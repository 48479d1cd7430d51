"""A chat's messages as keys, which stay the same however a client spells a message."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from rollgraph.protocol.limits import MAX_MESSAGES_SIZE, check_size

KEY_CHARS = 24
# Clients add, drop and renumber these between turns.
_LABELS = frozenset({"tool_call_id", "id", "status", "cache_control"})
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True)
class Transcript:
    """The keys of a chat's messages. Reasoning is kept apart, since a client may drop it."""

    keys: str = ""  # end to end
    reasoning: dict[int, str] = field(default_factory=dict)  # its digest, by the message's index
    # Of the messages' JSON. By these the next turn sees that its history needs no second look.
    json_size: int = 0
    json_digest: bytes = b""

    def __len__(self) -> int:
        return len(self.keys) // KEY_CHARS

    def between(self, start: int, end: int) -> str:
        return self.keys[start * KEY_CHARS : end * KEY_CHARS]

    def followed_by(self, messages: list[Any]) -> "Transcript":
        """That of `messages`. It is quick if they begin with this one's, spelled the same."""
        try:
            data = memoryview(to_json(messages))[:-1]
        except PydanticSerializationError:  # A Python client's messages can hold any object.
            data = memoryview(b"")
        hashed = hashlib.sha256(data[: self.json_size])
        known = self if data and hashed.digest() == self.json_digest else Transcript()
        hashed.update(data[self.json_size :])
        new = messages[len(known) :]
        check_size(new, "messages", MAX_MESSAGES_SIZE)
        reasoning = {
            index: digest(text)
            for index, message in enumerate(new, len(known))
            if (text := reasoning_of(message))
        }
        keys = known.keys + "".join(map(_key, new))
        json_digest = hashed.digest() if data else b""
        return Transcript(keys, known.reasoning | reasoning, len(data), json_digest)


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8))
        hashed.update(data)
    return hashed.hexdigest()[:KEY_CHARS]


def is_reply(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def reply_key(content: str, calls: Iterable[tuple[Any, Any]]) -> str:
    """The key of an assistant's message. Each call is a name and its arguments."""
    spelled = [[name, _by_value(arguments)] for name, arguments in calls]
    return digest("assistant", content.strip(), _json(spelled))


def content_of(reply: dict[str, Any]) -> str:
    return "".join(_texts(reply.get("content")))


def reasoning_of(message: Any) -> str:
    """What an assistant's message has as reasoning, apart from its content."""
    if not is_reply(message):
        return ""
    texts = (message.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
    return next((text.strip() for text in texts if text and isinstance(text, str)), "")


def _key(message: Any) -> str:
    if not isinstance(message, dict):
        return digest(repr(message))
    if is_reply(message):
        calls = message.get("tool_calls") or []
        listed = calls if isinstance(calls, list) else [calls]
        return reply_key(content_of(message), map(name_and_arguments, listed))
    kept = {key: value for key, value in message.items() if not (value is None or key in _LABELS)}
    return digest(_json(kept | {"content": "\n".join(_texts(message.get("content")))}))


def _texts(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [content or ""]
    return [_text(part) for part in parts]


def _text(part: Any) -> str:
    if isinstance(part, dict) and (name := _TEXT_PARTS.get(str(part.get("type")))):
        part = part.get(name)
    return part if isinstance(part, str) else f"\0{part!r}"


def name_and_arguments(call: Any) -> tuple[Any, Any]:
    match call:
        case {"function": {"name": name} as function} | ({"name": name} as function):
            return name, function.get("arguments") or {}
    return None, call


def _by_value(arguments: Any) -> Any:
    """Arguments are an object or its JSON, and JavaScript writes 1.0 as 1."""
    text = arguments if isinstance(arguments, str) else _json(arguments)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=_number)
    return text


def _number(text: str) -> int | float:
    return int(value) if (value := float(text)).is_integer() else value


def _json(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, default=repr)
    except (TypeError, RecursionError):  # The template will say what is wrong with it.
        return repr(type(value))
