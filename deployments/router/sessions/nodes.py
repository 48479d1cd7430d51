"""What a session keeps of each reply, and the trajectory that a line of replies makes.

These are stored as JSON, so a change of their fields needs a new `FORMAT` in
`weights/session_store.py`.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from pydantic import TypeAdapter

from rollgraph.arrays import Array
from rollgraph.protocol.rollouts import joined
from rollgraph.types import ImageLayout, LogprobsMode, Span, Trajectory, Turn

TOKEN_BYTES = 16  # about what a node needs for each of its tokens, without routed experts

Line = tuple[str, LogprobsMode]
"""A policy and a mode. A trajectory has one of each."""


@dataclass(frozen=True, kw_only=True)
class Question:
    """The chat that a reply answered: the messages from `start` to `at`, where the reply goes."""

    after: str | None  # the id of the reply that is the message before `start`
    start: int
    at: int
    keys: str
    reasoning: dict[int, str]  # as in a `Transcript`
    setup: str  # the digest of the tools and the template's variables
    prefill: str  # the start of the reply's message, if the caller wrote that
    opening: str  # the end of the prompt before the reply's message, which a parser needs
    first_reasoning: int | None  # the first message whose reasoning is in the prompt's ids
    keep_reasoning: bool


@dataclass(eq=False, kw_only=True)
class Node:
    """One reply, with the part of its prompt that its base lacks."""

    turns: list[Turn]  # several, if the reply was cut short and then continued
    base: str | None  # the id of the node whose tokens its prompt begins with
    ids: Array  # after the base's: the rest of the prompt, then the reply
    logprobs: Array  # of the reply, as are the next four
    temperatures: Array | None
    offsets: Array | None  # NaN stands for None
    forced: list[bool] | None
    spans: list[Span]
    routed_experts: Array | None  # from the base's last token on, which that reply never read
    line: Line
    images: list[str]  # the digests of all that the conversation has shown
    image_layout: ImageLayout | None
    request: str  # a digest, by which a retry is known
    spellings: dict[int, str]  # the length and digest of each text that stands for `ids`
    question: Question | None  # None if the prompt was text or token ids
    text: str  # of a chat's reply, as the caller got it
    stop: str  # what ended that text, and is left out of it
    shows_one_call: bool  # the caller got only the first of its tool calls

    @cached_property
    def id(self) -> str:
        return self.turns[-1].id

    @cached_property
    def end(self) -> int:
        """The length of the whole conversation."""
        return self.turns[-1].end

    @property
    def reply_ids(self) -> list[int]:
        return list(self.ids[-len(self.logprobs) :].tolist())

    @property
    def size(self) -> int:
        """In tokens. Routed experts count as the tokens that would fill the same memory."""
        routing_bytes = 0 if self.routed_experts is None else self.routed_experts.nbytes
        return len(self.ids) + routing_bytes // TOKEN_BYTES

    @property
    def replica(self) -> str | None:
        return self.spans[-1].replica if self.spans else None


@dataclass(kw_only=True)
class Entry:
    """What one request added to a session. A session is the sum of its entries."""

    nodes: list[Node]
    retried: list[str] = field(default_factory=list)  # the ids of the replies that it replaces
    images: dict[str, str] = field(default_factory=dict)  # the new ones' data URLs, by digest


ENTRY_JSON = TypeAdapter(Entry)


def trajectory(path: list[Node], image_urls: dict[str, str]) -> Trajectory:
    ids: list[int] = []
    mask: list[bool] = []
    logprobs: list[float] = []
    spans: list[Span] = []
    temperatures: list[float] | None = None
    offsets: list[float | None] | None = None
    for node in path:
        given = len(node.ids) - len(node.logprobs)
        by = len(ids) + given
        spans += (replace(span, start=span.start + by, end=span.end + by) for span in node.spans)
        own_temperatures = _padded(node.temperatures, given, 1.0)
        temperatures = joined(temperatures, len(ids), own_temperatures, len(node.ids), 1.0)
        own_offsets = _padded(node.offsets, given, 0.0) or ()
        known = [None if math.isnan(offset) else offset for offset in own_offsets]
        offsets = joined(offsets, len(ids), known or None, len(node.ids), 0.0)
        ids += node.ids.tolist()
        mask += [False] * given
        mask += [not forced for forced in node.forced or [False] * len(node.logprobs)]
        logprobs += [0.0] * given + node.logprobs.tolist()
    last = path[-1]
    return Trajectory(
        token_ids=ids,
        mask=mask,
        logprobs=logprobs,
        weight_versions=spans,
        finish_reason=last.turns[-1].finish_reason,
        policy=last.line[0],
        logprobs_mode=last.line[1],
        turns=[turn for node in path for turn in node.turns],
        temperatures=temperatures,
        logprob_offsets=offsets,
        routed_experts=_routing(path),
        images=[image_urls[name] for name in last.images],
        image_layout=last.image_layout,
    )


def _padded(values: Array | None, count: int, usual: float) -> list[float] | None:
    return None if values is None else [usual] * count + values.tolist()


def _routing(path: list[Node]) -> Array | None:
    """Each position has the experts of the turn that read it first."""
    parts = [node.routed_experts for node in path if node.routed_experts is not None]
    return np.concatenate(parts) if len(parts) == len(path) else None
