"""Turns an engine's tokens into the progress that a replica reports: tokens, text and endings."""

import threading
import time
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from deployments.backends.base import Generation, Output, SampleError, Token, one_by_one
from deployments.detokenizer import Detokenizer
from deployments.protocol import Assignment, Progress
from rollgraph.arrays import appended
from rollgraph.protocol.limits import MAX_MASK_IDS, SPARE_MASK_IDS
from rollgraph.protocol.rollouts import extend_optional, joined
from rollgraph.types import Rollout
from weights.adapter import VersionKey

QUIET_S = 0.5  # how long tokens that nobody waits for are kept out of reports
MASKS_TOO_LARGE = (
    f"sampling_mask: the masks hold over {MAX_MASK_IDS} ids a token; lower top_p, or set top_k"
)


@dataclass
class _Output:
    """The state of one sample or scoring."""

    assignment: Assignment
    text: Detokenizer | None = None
    token_count: int = 0
    skip_chars: int = 0  # of a continuation's text, which the router has already
    finished: list[int] = field(default_factory=list)  # shared by the samples of one assignment
    mask_room: int = SPARE_MASK_IDS
    routed: int = 0  # positions whose experts the engine has given
    reported: bool = False
    unsent_since: float = 0.0


class OutputProcessor:
    """Owns the unfinished samples, and their progress since the last report.

    Another thread may call `take`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._live: dict[int, _Output] = {}
        self._unsent: dict[int, tuple[Progress, _Output]] = {}
        self._lock = threading.RLock()
        self.live_ids: Set[int] = self._live.keys()  # a view, so it is always current
        self.urgent = False  # someone is waiting for what is unsent

    def __len__(self) -> int:
        return len(self._live)

    def versions(self) -> set[VersionKey]:
        return {output.assignment.task.version for output in self._live.values()}

    def open(self, assignment: Assignment) -> None:
        task = assignment.task
        if not isinstance(task, Generation) or assignment.rules is None:
            self._live[task.ids[0]] = _Output(assignment)
            return
        finished: list[int] = []
        for sample in task.samples:
            text = Detokenizer(self._tokenizer, task.prompt, assignment.rules)
            for token_id in sample.token_ids:  # a stop string may begin in the earlier tokens
                text.add(token_id, may_stop=False)
            sent = assignment.sent_chars.get(sample.id, 0)
            self._live[sample.id] = _Output(assignment, text, len(sample.token_ids), sent, finished)

    def record(self, results: Iterable[Output]) -> set[int]:
        """Note a step's results. Returns the ids that the engine must drop."""
        ended: set[int] = set()
        surplus: set[int] = set()
        with self._lock:
            for result in one_by_one(results):
                if (output := self._live.get(result.id)) is None:
                    continue
                if isinstance(result, SampleError):  # the router may find a replica that can do it
                    ended |= self.hand_back({result.id}, result.message)
                    continue
                delta = self._progress(result.id).delta
                _add_token(output, delta, result)
                self.urgent |= output.assignment.stream
                if delta.finish_reason:
                    del self._live[result.id]
                    ended.add(result.id)
                    self.urgent = True
                    if delta.finish_reason != "error":
                        output.finished.append(result.id)
                    if len(output.finished) == output.assignment.enough:
                        surplus.update(output.assignment.task.ids)
            return ended | self.hand_back(surplus)

    def hand_back(
        self, ids: Set[int], fault: str | None = None, unloadable: VersionKey | None = None
    ) -> set[int]:
        """Return samples to the router unfinished. Returns those of `ids` that were live."""
        with self._lock:
            returned = self._live.keys() & ids
            for id in returned:
                progress = self._progress(id)
                progress.returned = True
                progress.fault = fault
                progress.unloadable = unloadable
                del self._live[id]
                self.urgent = True
            return returned

    def take(self) -> list[Progress]:
        """What is worth sending. One rollout's end does not report all the others' few tokens."""
        with self._lock:
            now = time.monotonic()
            self.urgent = False
            taken = []
            for id, (progress, output) in list(self._unsent.items()):
                progress.age_s = now - output.unsent_since
                can_wait = id in self._live and output.reported and not output.assignment.stream
                if can_wait and progress.age_s < QUIET_S:
                    continue
                del self._unsent[id]
                output.reported = True
                _add_text(output, progress)
                taken.append(progress)
            return taken

    def _progress(self, id: int) -> Progress:
        if id not in self._unsent:
            output = self._live[id]
            output.unsent_since = time.monotonic()
            self._unsent[id] = Progress(id), output
        return self._unsent[id][0]


def _add_token(output: _Output, delta: Rollout, token: Token) -> None:
    if token.mask:
        output.mask_room += MAX_MASK_IDS - len(token.mask)
        if output.mask_room < 0:
            delta.finish_reason = "error"
            delta.error = MASKS_TOO_LARGE
            return
    if output.assignment.empty_routing is not None:
        _add_routing(output, delta, token)
        if delta.error:
            return
    length = len(delta.token_ids)
    if token.temperature != 1 or delta.temperatures:
        delta.temperatures = joined(delta.temperatures, length, [token.temperature], 1, 1.0)
    if token.offset != 0 or delta.logprob_offsets:
        delta.logprob_offsets = joined(delta.logprob_offsets, length, [token.offset], 1, 0.0)
    delta.token_ids.append(token.token_id)
    delta.logprobs.append(token.logprob)
    if token.top_token_ids is not None:
        extend_optional(delta, "top_token_ids", [token.top_token_ids])
        extend_optional(delta, "top_logprobs", [token.top_logprobs])
        extend_optional(delta, "ranks", [token.rank])
    if token.mask is not None:
        extend_optional(delta, "sampling_mask", [token.mask])
    if token.forced is not None:
        extend_optional(delta, "forced", [token.forced])
    if token.confidence is not None:
        delta.confidence = token.confidence
    delta.finish_reason = token.finish
    output.token_count += 1
    task = output.assignment.task
    if token.finish == "stop":  # a stop token has no text, as in vLLM
        delta.stop_reason = token.token_id
    elif output.text and isinstance(task, Generation):
        stop = output.text.add(token.token_id, output.token_count > task.sampling.min_tokens)
        if stop is not None:
            delta.finish_reason = "stop"
            delta.stop_reason = stop


def _add_routing(output: _Output, delta: Rollout, token: Token) -> None:
    """A continuation computes its earlier positions again. They keep what was reported first."""
    assignment = output.assignment
    empty = assignment.empty_routing
    assert empty is not None and isinstance(assignment.task, Generation)
    before_token = len(assignment.task.prompt) + output.token_count
    expected = before_token - output.routed, *empty.shape[1:]
    routing = empty if token.routed_experts is None else token.routed_experts
    if routing.shape != expected:
        delta.finish_reason = "error"
        delta.error = f"routed_experts: the engine gave the shape {routing.shape}, not {expected}"
        return
    known = 0 if output.routed else assignment.sent_routing.get(token.id, 0)
    new = routing[known:].astype(empty.dtype, copy=False)
    delta.routed_experts = appended(delta.routed_experts, new)
    output.routed = before_token


def _add_text(output: _Output, progress: Progress) -> None:
    if output.text:
        text, held = output.text.take()
        if progress.delta.finish_reason:
            text += held
        else:
            progress.held_text = held
        progress.delta.text = text[output.skip_chars :]
        output.skip_chars = max(0, output.skip_chars - len(text))
