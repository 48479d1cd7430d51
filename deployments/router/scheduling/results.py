"""Adds what replicas report to each sample's rollout, and passes it on to the caller."""

from deployments.router.request import Request, SampleState
from rollgraph.protocol.rollouts import extend
from rollgraph.types import FinishReason, Rollout


class Results:
    """Owns the list of open requests. A request leaves it when its last sample ends."""

    def __init__(self) -> None:
        self.requests: dict[Request, None] = {}  # in the order of acceptance
        self.unfinished = 0  # samples

    def open(self, request: Request) -> None:
        self.requests[request] = None
        self.unfinished += request.unfinished
        self._close_if_done(request)

    def add(self, sample: SampleState, delta: Rollout) -> None:
        request = sample.request
        extend(sample.rollout, delta)
        request.caller.progressed(sample, delta)
        if delta.finish_reason:
            self.unfinished -= 1
            request.unfinished -= 1
            request.last_to_end = sample
            request.completed += delta.finish_reason in ("stop", "length")
            self._close_if_done(request)

    def finish(self, sample: SampleState, reason: FinishReason, error: str | None = None) -> None:
        """End a sample that is on no replica, with the tokens that it has."""
        error = error if reason == "error" else None
        self.add(sample, Rollout(text=sample.held_text, finish_reason=reason, error=error))

    def _close_if_done(self, request: Request) -> None:
        if not request.unfinished:
            del self.requests[request]
            request.caller.finished(request)
