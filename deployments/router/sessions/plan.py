"""Where a request's replies will go in its session. This is settled before they are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deployments.router.sessions.history import History
from deployments.router.sessions.nodes import Entry, Line, Node, Question
from deployments.router.sessions.transcript import digest
from deployments.vocabulary import Vocabulary
from rollgraph.arrays import Array
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import PromptRequest
from rollgraph.types import ForkReason, ImageLayout, Rollout, Turn, TurnStatus

# A retry has less time left. The others are compared by their digests, or by the prompt.
_NOT_COMPARED = {"deadline_s", "images", "tools"}


@dataclass(frozen=True, kw_only=True)
class Place:
    """A prompt, as it stands to the session's earlier replies."""

    history: History
    base: Node | None  # whose tokens it begins with
    parent: Node | None  # the last reply that it sends back; the base, unless there is a `reason`
    reason: ForkReason | None
    new_ids: Array  # after the base's
    new_text: str
    question: Question | None
    line: Line
    image_urls: Sequence[tuple[str, str]]  # each with its digest in front

    @property
    def length(self) -> int:
        return (self.base.end if self.base else 0) + len(self.new_ids)

    def prompt(self) -> list[int]:
        ids: list[int] = np.concatenate([self.history.ids(self.base), self.new_ids]).tolist()
        return ids


class TurnPlan:
    """Owns what a request's rollouts need to become turns."""

    def __init__(
        self, place: Place, given: PromptRequest, options: Options, repeat: int, entropy: str
    ) -> None:
        """`entropy` is the same if the client sends the call again, and so are the turns' ids."""
        self.place = place
        self._entropy = entropy
        self._shows_one_call = given.shows_one_call
        rollouts = enumerate(given.rollouts or ())
        self._resumed = {n: node for n, one in rollouts if (node := self._node_of(one))}
        self._request = digest(
            place.base.id if place.base else "",
            place.new_ids.tobytes(),
            repr([options.model_dump(exclude=_NOT_COMPARED), repeat]),
            *(name for name, _ in place.image_urls),
            *(node.id for node in self._resumed.values()),
        )
        history = place.history
        earlier = [node for node in history.nodes.values() if node.request == self._request]
        self._followed = [node for node in earlier if history.is_followed(node)]
        self._retried = [] if self._followed else [node.id for node in earlier]
        self._status, self._reason = self._standing()

    def turn(self, number: int, rollout: Rollout) -> Turn | None:
        """That of a finished rollout. One with no tokens is no turn."""
        if not rollout.token_ids:
            return None
        start = self.place.length
        end = start + len(rollout.token_ids)
        parent, status, reason = self.place.parent, self._status, self._reason
        if resumed := self._resumed.get(number):
            if resumed.end == end:
                return resumed.turns[-1]
            start, parent, status, reason = resumed.end, resumed, "continued", None
        elif same := next((node for node in self._followed if _is_same(node, rollout)), None):
            return same.turns[-1]
        return Turn(
            id=f"turn_{digest(self._entropy, str(number))}",
            parent=parent.id if parent else None,
            status=status,
            reason=reason,
            start=start,
            end=end,
            finish_reason=rollout.finish_reason,
        )

    def entry(
        self, rollouts: list[Rollout], layout: ImageLayout | None, vocabulary: Vocabulary
    ) -> Entry | None:
        """What the finished rollouts add to the session, if anything."""
        old = {node.id for node in (*self._resumed.values(), *self._followed)}
        nodes = [
            self._node(turn, rollout, self._resumed.get(number), layout, vocabulary)
            for number, rollout in enumerate(rollouts)
            if (turn := self.turn(number, rollout)) and turn.id not in old
        ]
        if not nodes:
            return None
        known, own = self.place.history.image_urls, {node.id for node in nodes}
        return Entry(
            nodes=nodes,
            retried=[id for id in self._retried if id not in own],
            images={name: url for name, url in self.place.image_urls if name not in known},
        )

    def _standing(self) -> tuple[TurnStatus, ForkReason | None]:
        place, history = self.place, self.place.history
        if self._retried:
            return "retried", None
        if place.reason:
            return "forked", place.reason
        if place.parent and not history.is_followed(place.parent):
            return "continued", None
        return ("forked", "branch") if history.nodes else ("began", None)

    def _node_of(self, given: Rollout) -> Node | None:
        """The reply that a caller has brought back to be continued, unless it was changed."""
        place, history = self.place, self.place.history
        node = history.nodes.get(given.turn.id) if given.turn else None
        if not node or (node.line, node.reply_ids) != (place.line, given.token_ids):
            return None
        prompt = history.ids(node)[: -len(given.token_ids)].tolist()
        return node if prompt == place.prompt() else None

    def _node(
        self,
        turn: Turn,
        rollout: Rollout,
        resumed: Node | None,
        layout: ImageLayout | None,
        vocabulary: Vocabulary,
    ) -> Node:
        place = self.place
        base, given, text = place.base, place.new_ids, place.new_text
        if resumed and resumed.base != (base and base.id):  # A twin of its base has come since.
            base = place.history.nodes[resumed.base] if resumed.base else None
            given = resumed.ids[: -len(resumed.logprobs)]
            text = vocabulary.spell(given.tolist())
        texts, stop = [text + vocabulary.spell(rollout.token_ids)], rollout.stop_reason
        if isinstance(stop, int):  # as the caller saw it, without special tokens
            stop = vocabulary.token_text(stop)
            texts.append(text + rollout.text + stop)
        routing = rollout.routed_experts
        question = resumed.question if resumed else place.question
        return Node(
            turns=[*resumed.turns, turn] if resumed else [turn],
            base=base.id if base else None,
            ids=np.concatenate([given, np.array(rollout.token_ids, np.int32)]),
            logprobs=np.array(rollout.logprobs, np.float64),
            temperatures=_packed(rollout.temperatures),
            offsets=_packed(rollout.logprob_offsets),
            forced=rollout.forced,
            spans=rollout.weight_versions,
            routed_experts=None
            if routing is None
            else routing[base.end - 1 if base else 0 :].copy(),
            line=place.line,
            images=[name for name, _ in place.image_urls],
            image_layout=layout,
            request=self._request,
            spellings={len(one): digest(one) for one in texts},
            question=question,
            text=rollout.text if question else "",
            stop=stop or "",
            shows_one_call=self._shows_one_call,
        )


def _is_same(node: Node, rollout: Rollout) -> bool:
    """Whether a request that was sent again has drawn the same reply, as under a seed."""
    before, now = ({span.version for span in one} for one in (node.spans, rollout.weight_versions))
    return before == now and node.reply_ids == rollout.token_ids


def _packed(values: Sequence[float | None] | None) -> Array | None:
    return np.array(values, np.float64) if values else None
