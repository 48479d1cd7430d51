"""One sample or scoring on a replica: gathers its tokens, and makes them into progress."""

from dataclasses import dataclass

from deployments.backends.base import Generation, Prefill, Token
from deployments.detokenizer import Detokenizer
from deployments.protocol import Assignment, Progress, Start
from rollgraph.arrays import appended
from rollgraph.protocol.limits import MAX_MASK_IDS, SPARE_MASK_IDS
from rollgraph.protocol.rollouts import extend_optional
from rollgraph.types import Rollout

MASKS_TOO_LARGE = (
    f"sampling_mask: the masks hold over {MAX_MASK_IDS} ids a token; lower top_p, or set top_k"
)


@dataclass
class Job:
    """What the samples of one assignment share."""

    assignment: Assignment
    opened_at: float
    loaded_at: float | None  # None while it waits for its adapter
    live: int  # samples
    finished: int = 0  # samples that ended well


class SampleOutput:
    """Owns what a sample has gained since it was last reported.

    This is the one place where each token costs Python time, so a plain token is only appended to
    some lists. Its text is made when it is reported, unless a stop string could end it sooner.
    """

    def __init__(self, id: int, job: Job, text: Detokenizer | None, token_count: int) -> None:
        """`token_count` is of the tokens that it has already. A scoring has no `text`."""
        self.job = job
        self.progress = Progress(id)
        self.unsent_since: float | None = None
        self.reported = False
        self._text = text
        self._skip_chars = job.assignment.sent_chars.get(id, 0)  # which the router has already
        self._earlier_tokens = token_count  # those before `progress`
        self._temperatures: list[float] = []
        self._offsets: list[float | None] = []
        self._mask_room = SPARE_MASK_IDS
        self._routed = 0  # positions whose experts the engine has given
        self._is_plain = _is_plain(job.assignment)

    def note_start(self, prefill: Prefill | None, now: float, has_token: bool) -> None:
        """At its first token, or when it is handed back with none."""
        job = self.job
        loaded_at = now if job.loaded_at is None else job.loaded_at
        began_at = max(loaded_at, prefill.began_at or 0.0) if prefill else loaded_at
        self.progress.start = Start(
            weights_s=loaded_at - job.opened_at,
            prefill_s=now - began_at if has_token else 0.0,
            cached_tokens=prefill.cached_tokens if prefill else None,
        )

    def add(self, token: Token) -> bool:
        """Returns whether the sample has ended."""
        delta = self.progress.delta
        if not (self._is_plain or self._add_extras(delta, token)):
            return True
        delta.token_ids.append(token.token_id)
        delta.logprobs.append(token.logprob)
        self._temperatures.append(token.temperature)
        self._offsets.append(token.offset)
        if token.finish:
            delta.finish_reason = token.finish
            if token.finish == "stop":
                delta.stop_reason = token.token_id
                return True
        if not self._is_plain:
            self._look_for_stop(delta)
        return delta.finish_reason is not None

    def take(self, now: float) -> Progress:
        assert self.unsent_since is not None
        progress, delta = self.progress, self.progress.delta
        progress.age_s = now - self.unsent_since
        count = len(delta.token_ids)
        if self._temperatures.count(1.0) < count:
            delta.temperatures = self._temperatures
        if self._offsets.count(0.0) < count:
            delta.logprob_offsets = self._offsets
        if self._text:
            self._add_text(self._text, progress)
        self.progress = Progress(progress.id)
        self.unsent_since = None
        self.reported = True
        self._earlier_tokens += count
        self._temperatures = []
        self._offsets = []
        return progress

    def _add_extras(self, delta: Rollout, token: Token) -> bool:
        """What only some requests ask for. False if the sample has failed instead."""
        if token.mask:
            self._mask_room += MAX_MASK_IDS - len(token.mask)
            if self._mask_room < 0:
                delta.error = MASKS_TOO_LARGE
        if self.job.assignment.empty_routing is not None and not delta.error:
            self._add_routing(delta, token)
        if delta.error:
            delta.finish_reason = "error"
            return False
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
        return True

    def _add_routing(self, delta: Rollout, token: Token) -> None:
        """A continuation computes its earlier positions again. They keep what was reported."""
        assignment = self.job.assignment
        empty = assignment.empty_routing
        assert empty is not None and isinstance(assignment.task, Generation)
        before_token = len(assignment.task.prompt) + self._earlier_tokens + len(delta.token_ids)
        expected = before_token - self._routed, *empty.shape[1:]
        routing = empty if token.routed_experts is None else token.routed_experts
        if (shape := routing.shape) != expected:
            delta.error = f"routed_experts: the engine gave the shape {shape}, not {expected}"
            return
        known = 0 if self._routed else assignment.sent_routing.get(token.id, 0)
        new = routing[known:].astype(empty.dtype, copy=False)
        delta.routed_experts = appended(delta.routed_experts, new)
        self._routed = before_token

    def _look_for_stop(self, delta: Rollout) -> None:
        task = self.job.assignment.task
        if self._text and self._text.has_stops and isinstance(task, Generation):
            may_stop = self._earlier_tokens + len(delta.token_ids) > task.sampling.min_tokens
            if (stop := self._text.add(delta.token_ids[-1], may_stop)) is not None:
                delta.finish_reason = "stop"
                delta.stop_reason = stop

    def _add_text(self, detokenizer: Detokenizer, progress: Progress) -> None:
        delta = progress.delta
        if not detokenizer.has_stops:  # A stop token has no text, as in vLLM.
            stopped = delta.finish_reason == "stop"
            detokenizer.extend(delta.token_ids[:-1] if stopped else delta.token_ids)
        text, held = detokenizer.take()
        if delta.finish_reason:
            text += held
        else:
            progress.held_text = held
        delta.text = text[self._skip_chars :]
        self._skip_chars = max(0, self._skip_chars - len(text))


def _is_plain(assignment: Assignment) -> bool:
    """Whether its tokens have none of the optional fields, and no stop string can end it."""
    task = assignment.task
    if not isinstance(task, Generation):
        return not task.top_logprobs
    sampling = task.sampling
    wants_more = sampling.top_logprobs or sampling.mask or sampling.routed_experts
    is_decoded = assignment.decoder or sampling.clarifier is not None
    return not (wants_more or is_decoded or (assignment.rules and assignment.rules.stop))
