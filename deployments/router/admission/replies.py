"""The messages that a client may have made of a reply."""

from typing import Any

from deployments.protocol import ReplyStyle
from deployments.replies import formats
from deployments.replies.formats import Block
from deployments.replies.parser import MessageParser
from deployments.replies.schemas import Schemas
from deployments.replies.thoughts import THINK, THOUGHTS
from deployments.router.sessions.history import Readings
from deployments.router.sessions.nodes import Node
from deployments.router.sessions.transcript import (
    content_of,
    digest,
    is_reply,
    reasoning_of,
    reply_key,
)
from rollgraph.protocol.options import Options

_EMPTY = reply_key("", [])


class Replies:
    """Reads replies with the parser that the chat APIs use."""

    def __init__(self, style: ReplyStyle) -> None:
        self._tool_format = style.tool_format
        self._thought = THOUGHTS[style.thought or "think"]

    def read(self, node: Node, options: Options) -> Readings:
        """Its calls and its reasoning may each have been taken out of the text, or left in it."""
        assert node.question
        prefill, thought = node.question.prefill, self._thought
        text = prefill + node.text
        is_open = node.question.opening.rstrip().endswith(thought.opening.strip())
        thinks = is_open or (thought is THINK and thought.closing in text)
        keys: dict[str, str | None] = {reply_key(one, []): None for one in (text, text + node.stop)}
        schemas = _schemas(options)

        def add(parser: MessageParser) -> set[str]:
            """Returns the reading's key, if it has reasoning."""
            parts = parser.feed(text, last=True)
            calls = parts.calls[:1] if node.shows_one_call else parts.calls
            key, reasoning = reply_key(parts.content, calls), parts.reasoning.strip()
            keys[key] = digest(reasoning) if reasoning else keys.get(key)
            return {key} if reasoning else set()

        reasoned: set[str] = set()
        all_blocks = {(), self._blocks(options)}
        for blocks in all_blocks:
            reasoned |= add(MessageParser(blocks, schemas, thought, thinks))
            add(MessageParser(blocks, schemas, thought, thinks, thought_to="content"))
        if reasoned and thought.closing in text:  # A template can find it in the content too.
            reasoned = set(keys)
        needs_reasoning = None if _EMPTY in keys else _EMPTY
        if thinks or thought is THINK:
            # A request can make a chat API take all of the text for a thought, or none of it.
            for blocks in all_blocks:
                add(MessageParser(blocks, schemas, thought, not thinks))
        return Readings(keys, frozenset(reasoned), needs_reasoning)

    def is_inline(self, message: dict[str, Any]) -> bool:
        """Whether the message has its reasoning in its content."""
        return self._thought.closing in content_of(message)

    def inline(self, reasoning: str) -> str:
        return self._thought.opening + reasoning + self._thought.closing

    def shows_reasoning(self, message: Any, rendered: str) -> bool:
        if not is_reply(message):
            return False
        before, closing, _ = content_of(message).partition(self._thought.closing)
        inline = before.rpartition(self._thought.opening)[2].strip() if closing else ""
        return bool(reasoning := reasoning_of(message) or inline) and reasoning in rendered

    def _blocks(self, options: Options) -> tuple[Block, ...]:
        asked = (options.chat_template_kwargs or {}).get(formats.VARIABLE, "auto")
        # Even if this request has no tools, since the earlier ones may have had some.
        if asked == "auto" and not self._tool_format:
            return ()
        return formats.choose(asked, self._tool_format).blocks


def _schemas(options: Options) -> Schemas:
    functions = (tool.get("function", tool) for tool in options.tools or ())
    return {
        str(one.get("name")): one.get("parameters") or {"additionalProperties": False}
        for one in functions
        if isinstance(one, dict)
    }
