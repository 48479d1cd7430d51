"""One session's turns, as a tree: a turn's parent is the one whose tokens its prompt went on from.

A prompt reuses a turn's ids only if its text begins with exactly what those ids spell. So an
edited history finds no parent, or an earlier one, and never a wrong one.
"""

import hashlib
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deployments.vocabulary import Vocabulary
from rollgraph.arrays import Array
from rollgraph.protocol.rollouts import joined
from rollgraph.types import FinishReason, ImageLayout, LogprobsMode, Rollout, Span, Trajectory

TOKEN_BYTES = 12  # about what a turn needs for each of its tokens, without routed experts


@dataclass(eq=False, slots=True, kw_only=True)
class Turn:
    """One rollout, with the part of its prompt that its parent lacks."""

    parent: "Turn | None"
    ids: "array[int]"  # after the parent's: the rest of the prompt, then the rollout
    logprobs: "array[float]"  # of the rollout, as are the next three
    temperatures: "array[float] | None"
    offsets: "array[float] | None"  # NaN stands for None
    forced: list[bool] | None
    routed_experts: Array | None  # from the parent's last token on, which that turn never read
    spans: list[Span]
    finish_reason: FinishReason | None
    line: tuple[str, LogprobsMode]  # a trajectory has one policy and one mode
    images: list[str]  # the data URLs of all that the conversation has shown
    image_layout: ImageLayout | None
    length: int  # of the whole conversation, as are the rest; digests keep it linear in size
    ids_digest: bytes
    spellings: dict[int, bytes]  # the length and digest of each text that stands for it

    def path(self) -> list["Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def all_ids(self) -> list[int]:
        return [token for turn in self.path() for token in turn.ids]

    @property
    def size(self) -> int:
        """In tokens. Routed experts count as the tokens that would fill the same memory."""
        routing_bytes = 0 if self.routed_experts is None else self.routed_experts.nbytes
        return len(self.ids) + routing_bytes // TOKEN_BYTES

    @property
    def replica(self) -> str | None:
        return self.spans[-1].replica if self.spans else None


class History:
    """Owns the turns of one session."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []  # replaced whole: admission reads it from other threads
        self.tokens = 0
        self.image_bytes = 0
        self._images: dict[str, str] = {}  # Each turn sends them again, and one copy is kept.

    def begun_by_text(self, text: str) -> tuple[Turn, int] | None:
        """The turn that spells most of `text`, and how much. Of equals, the latest."""
        turns = self.turns
        known = [
            (size, index, digest)
            for index, turn in enumerate(turns)
            for size, digest in turn.spellings.items()
        ]
        for size, index, digest in sorted(known, reverse=True):
            if size <= len(text) and _text_digest(text[:size]) == digest:
                return turns[index], size
        return None

    def begun_by_ids(self, ids: list[int]) -> Turn | None:
        data = memoryview(array("i", ids))
        for turn in sorted(self.turns, key=lambda turn: turn.length)[::-1]:
            if turn.length <= len(ids) and _digest(data[: turn.length]) == turn.ids_digest:
                return turn
        return None

    def record(
        self,
        prompt: list[int],
        text: str | None,
        rollouts: list[Rollout],
        line: tuple[str, LogprobsMode],
        images: list[str],
        vocabulary: Vocabulary,
        continued: bool,
        image_layout: ImageLayout | None = None,
    ) -> None:
        """`text` is the prompt's, if it came as text."""
        images = [self._images.setdefault(url, url) for url in images]
        self.image_bytes = sum(map(len, self._images))
        parent = self.begun_by_ids(prompt)
        if parent and (parent.line, parent.images) != (line, images[: len(parent.images)]):
            parent = None
        text = vocabulary.text(prompt) if text is None else text
        for rollout in filter(lambda rollout: rollout.token_ids, rollouts):
            ids = prompt + rollout.token_ids
            said = {vocabulary.spell(rollout.token_ids)}
            if isinstance(rollout.stop_reason, int):  # as the caller saw it, without special tokens
                said.add(rollout.text + vocabulary.token_text(rollout.stop_reason))
            routing = rollout.routed_experts
            if routing is not None:
                routing = routing[parent.length - 1 if parent else 0 :].copy()
            turn = Turn(
                parent=parent,
                ids=array("i", ids[parent.length if parent else 0 :]),
                logprobs=array("d", rollout.logprobs),
                temperatures=_packed(rollout.temperatures),
                offsets=_packed(rollout.logprob_offsets),
                forced=rollout.forced,
                routed_experts=routing,
                spans=rollout.weight_versions,
                finish_reason=rollout.finish_reason,
                line=line,
                images=images,
                image_layout=image_layout,
                length=len(ids),
                ids_digest=_digest(memoryview(array("i", ids))),
                spellings={len(text + one): _text_digest(text + one) for one in said},
            )
            self._add(turn, continued)

    def trajectories(self) -> list[Trajectory]:
        parents = {turn.parent for turn in self.turns}
        return [_trajectory(turn) for turn in self.turns if turn not in parents]

    def _add(self, new: Turn, continued: bool) -> None:
        turns = self.turns
        if continued:  # it takes the place of the part that was recorded before
            parents = {turn.parent for turn in turns}
            for old in (turn for turn in turns if _is_start_of(turn, new)):
                if len(old.ids) == len(new.ids):
                    return
                if old not in parents:
                    turns = [turn for turn in turns if turn is not old]
                    self.tokens -= old.size
                    break
        self.turns = [*turns, new]
        self.tokens += new.size


def _is_start_of(old: Turn, new: Turn) -> bool:
    return (
        old.parent is new.parent
        and old.ids == new.ids[: len(old.ids)]
        and old.logprobs == new.logprobs[: len(old.logprobs)]
    )


def _trajectory(last: Turn) -> Trajectory:
    ids: list[int] = []
    mask: list[bool] = []
    logprobs: list[float] = []
    spans: list[Span] = []
    temperatures: list[float] | None = None
    offsets: list[float | None] | None = None
    for turn in last.path():
        given = len(turn.ids) - len(turn.logprobs)
        by = len(ids) + given
        spans += (replace(span, start=span.start + by, end=span.end + by) for span in turn.spans)
        own_temperatures = [*[1.0] * given, *turn.temperatures] if turn.temperatures else None
        temperatures = joined(temperatures, len(ids), own_temperatures, len(turn.ids), 1.0)
        known = [None if math.isnan(offset) else offset for offset in turn.offsets or ()]
        own_offsets = [*[0.0] * given, *known] if known else None
        offsets = joined(offsets, len(ids), own_offsets, len(turn.ids), 0.0)
        ids += turn.ids
        mask += [False] * given
        mask += [not forced for forced in turn.forced or [False] * len(turn.logprobs)]
        logprobs += [*[0.0] * given, *turn.logprobs]
    return Trajectory(
        token_ids=ids,
        mask=mask,
        logprobs=logprobs,
        weight_versions=spans,
        finish_reason=last.finish_reason,
        policy=last.line[0],
        logprobs_mode=last.line[1],
        temperatures=temperatures,
        logprob_offsets=offsets,
        routed_experts=_routing(last.path()),
        images=last.images,
        image_layout=last.image_layout,
    )


def _routing(turns: list[Turn]) -> Array | None:
    """Each position has the experts of the turn that read it first."""
    parts = [turn.routed_experts for turn in turns if turn.routed_experts is not None]
    return np.concatenate(parts) if len(parts) == len(turns) else None


def _packed(values: Sequence[float | None] | None) -> "array[float] | None":
    return array("d", (math.nan if one is None else one for one in values)) if values else None


def _text_digest(text: str) -> bytes:
    return _digest(text.encode(errors="surrogatepass"))


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]
