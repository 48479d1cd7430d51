"""Splits an assistant's text into reasoning, content and tool calls.

transformers' `ResponseParser` finds the regions, and holds back what may yet prove to be a marker.
It is asked only for each region's text, since it cannot go on after a call that it fails to read.
A whole reply goes through the same code as a stream, and where the text is cut makes no difference.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from deployments.replies.formats import Block
from deployments.replies.readers import ToolCall
from deployments.replies.schemas import Json, Schemas
from deployments.replies.thoughts import THINK, Thought

ThoughtTo = Literal["reasoning", "content", "nowhere"]


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class MessageParser:
    """Owns the text of one reply that has not been given out yet."""

    def __init__(
        self,
        blocks: tuple[Block, ...],
        schemas: Schemas,
        thought: Thought | None = None,
        thinking: bool = False,
        thought_to: ThoughtTo = "reasoning",
    ) -> None:
        """If `thinking`, the reply starts inside a thought, with or without its opening."""
        self.calls = 0
        self._blocks, self._schemas = blocks, schemas
        self._thought, self._thought_to = thought, thought_to
        self._regions = None
        if blocks or thought:
            # Not at the top: the router must be the first to import transformers, to hide torch.
            from transformers.utils.chat_parsing import ResponseParser

            self._regions = ResponseParser(_template(blocks, thought), prefix="")
        self._may_lack_opening = thinking
        self._opening_is_ours = False
        self._block: Block | None = None  # the one that is open
        self._unread = ""
        self._tail = ""  # the end of what was read, in which a closing marker may have begun
        self._space = ""  # at the content's end: it is dropped if it only sets a call apart

    def feed(self, text: str, last: bool) -> Parts:
        if self._regions is None:
            return Parts(content=text)
        self._unread += text
        parts = Parts()
        if not last and self._waits():
            return parts
        text, self._unread = self._unread, ""
        if self._thought and self._may_lack_opening:
            self._may_lack_opening = False
            self._opening_is_ours = not text.lstrip().startswith(self._thought.opening)
            text = self._thought.opening + text if self._opening_is_ours else text
        self._tail = (self._tail + text)[-32:]
        events = self._regions.feed(text) + (self._regions.finalize()[1] if last else [])
        for event in events:
            self._take(event, parts)
        if last and not self.calls:
            parts.content += self._space
        return parts

    def _waits(self) -> bool:
        if self._thought and self._may_lack_opening:
            return self._thought.opening.startswith(self._unread.lstrip())
        if self._block:  # or a long argument would be searched again for each of its tokens
            return not self._block.closing or self._block.closing not in self._tail + self._unread
        return False

    def _take(self, event: Json, parts: Parts) -> None:
        match event["field"], event["type"]:
            case "content", "region_chunk":
                self._say(event["text"], parts)
            case "thought", "region_open" if self._thought_to != "content":
                self._space = ""
            case "thought", "region_open" if self._thought and not self._opening_is_ours:
                self._say(self._thought.opening, parts)
            case "thought", "region_chunk":
                self._think(event["text"], parts)
            case "thought", "region_close":
                self._end_thought(event["value"], parts)
            case name, "region_open" if name.isdigit():
                self._block = self._blocks[int(name)]
            case _, "region_close" if self._block:
                self._end_block(self._block, event["value"], parts)
                self._block = None

    def _end_thought(self, region: Json, parts: Parts) -> None:
        """A call in a thought is a draft, unless the thought never closes and ends with it."""
        if self._thought_to == "content":
            self._say(region["closing"], parts)
        if rest := region["rest"]:
            ending = MessageParser(self._blocks, self._schemas).feed(rest, last=True)
            if ending.content:
                self._think(rest, parts)
            else:
                self._add_calls(ending.calls, parts)

    def _end_block(self, block: Block, region: Json, parts: Parts) -> None:
        """The closing marker may be missing because it was a stop string, or an end token."""
        try:
            calls = block.read(region["text"], self._schemas)
        except (ValueError, RecursionError):
            calls = []
        if calls and (region["closing"] or not block.needs_closing):
            self._add_calls(calls, parts)
        else:
            self._say(region["opening"] + region["text"] + region["closing"], parts)

    def _add_calls(self, calls: list[ToolCall], parts: Parts) -> None:
        parts.calls += calls
        self.calls += len(calls)
        self._space = ""

    def _think(self, text: str, parts: Parts) -> None:
        if self._thought_to == "reasoning":
            parts.reasoning += text
        elif self._thought_to == "content":
            self._say(text, parts)

    def _say(self, text: str, parts: Parts) -> None:
        text = self._space + text
        said = text.rstrip()
        parts.content += said
        self._space = text[len(said) :]


@functools.cache
def _template(blocks: tuple[Block, ...], thought: Thought | None) -> Json:
    """A response template, in transformers' form. A block's field is named by its number."""
    fields: Json = {"content": {"content_args": {"strip": False}}}
    for number, block in enumerate(blocks):
        closing = None
        if block.closing:
            closing = f"(?:{block.quoted})(*SKIP)(*FAIL)|(?P<closing>{re.escape(block.closing)})"
        fields[str(number)] = _region(block.opening, closing)
    if thought:
        opening, closing = re.escape(thought.opening), re.escape(thought.closing)
        if thought is THINK:  # further on, it is only a word
            opening += rf"(?<=\A\s*{opening})"
        ends = f"(?P<closing>{closing})"
        if blocks:
            calls = "|".join(block.opening for block in blocks)
            ends += rf"|(?P<rest>(?:{calls})(?!.*{closing}).*)"
        fields["thought"] = _region(opening, ends)
        if thought.frames:
            fields["content"]["close_pattern"] = thought.frames
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _region(opening: str, closing: str | None) -> Json:
    """Its value has its text and its markers. The empty groups stand for what never comes."""
    groups = {name: f"{{{name}}}" for name in ("opening", "closing", "rest")}
    region: dict[str, Any] = {
        "open_pattern": f"(?P<opening>{opening})(?P<closing>)(?P<rest>)",
        "content_args": {"strip": False},
        "transform": groups | {"text": "{content}"},
    }
    return region | ({"close_pattern": closing} if closing else {})
