"""Splits an assistant's text into reasoning, content and tool calls.

A whole reply goes through the same code as a stream, and the result does not depend on where the
text is cut. Text that may yet prove to be a marker is held back, and so is a call until it closes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.tool_formats import Block, Schemas, ToolCall

THINK, THINK_END = "<think>", "</think>"


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class MessageParser:
    def __init__(self, thinking: bool, blocks: Iterable[Block], schemas: Schemas) -> None:
        """If `thinking`, the text is reasoning until `</think>`, and its `<think>` is optional."""
        self.calls = 0
        self._blocks, self._schemas = list(blocks), schemas
        self._thinking = self._may_open = thinking
        self._unread = ""
        self._space = ""  # at the content's end: it is dropped if it only sets a call apart
        self._has_content = False

    def feed(self, text: str, last: bool) -> Parts:
        self._unread += text
        parts = Parts()
        if self._thinking:
            self._read_thought(parts, last)
        while not self._thinking and self._read_answer(parts, last):
            pass
        if last and not self.calls:
            parts.content += self._space
        return parts

    def _read_thought(self, parts: Parts, last: bool) -> None:
        if self._may_open:
            start = self._unread.lstrip()
            if start.startswith(THINK):
                self._unread = start.removeprefix(THINK)
            elif THINK.startswith(start) and not last:
                return
            self._may_open = False
        thought, closed, rest = self._unread.partition(THINK_END)
        if closed:
            parts.reasoning, self._unread, self._thinking = thought, rest, False
        else:
            parts.reasoning = self._take(len(thought) if last else _certain(thought, [THINK_END]))

    def _read_answer(self, parts: Parts, last: bool) -> bool:
        """Read up to the end of the next block. False if more text is needed."""
        if not self._blocks:
            parts.content = self._take(len(self._unread))
            return False
        text, at_start = self._unread, not (self._has_content or self.calls)
        blocks = [block for block in self._blocks if block.closing or at_start]
        found = [
            (at, block)
            for block in blocks
            if (at := text.find(block.opening)) >= 0 and (block.closing or not text[:at].strip())
        ]
        if not found:
            openings = [block.opening for block in blocks]
            self._say(parts, self._take(len(text) if last else _certain(text, openings)))
            return False
        at, block = min(found, key=lambda match: match[0])
        self._say(parts, self._take(at))
        inside, closed = self._unread.removeprefix(block.opening), ""
        if block.closing:
            inside, closed, _ = inside.partition(block.closing)
        if not (closed or last):  # at the end, a stop string may have taken its closing marker
            return False
        whole = self._take(len(block.opening + inside + closed))
        try:
            calls = block.read(inside, self._schemas)
        except (ValueError, RecursionError):
            calls = []
        if calls:
            parts.calls += calls
            self.calls, self._space = self.calls + len(calls), ""
        else:
            self._say(parts, whole)
        return True

    def _say(self, parts: Parts, text: str) -> None:
        text = self._space + text
        said = text.rstrip()
        parts.content, self._space = parts.content + said, text[len(said) :]
        self._has_content |= bool(said)

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken


def _certain(text: str, markers: list[str]) -> int:
    """How much of `text` cannot be the start of a marker."""
    reach = max(map(len, markers), default=0)
    starts = range(max(0, len(text) - reach), len(text))
    return next((i for i in starts if any(m.startswith(text[i:]) for m in markers)), len(text))
