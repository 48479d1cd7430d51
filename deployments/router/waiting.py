"""A call whose prompts may have to wait out a pause before they have a version."""

from deployments.router.calls import OpenCall
from deployments.router.request import Request
from rollgraph.errors import RollgraphError
from rollgraph.protocol.wire import Accepted


class WaitingCall(OpenCall):
    """Its caller hears of a version only once it is final, and keeps to it if the router dies."""

    run: str | None = None  # that its client connected to
    restricted = False  # its caller lacks the admin key

    def accept(self, requests: list[Request], refusals: dict[int, RollgraphError]) -> None:
        super().accept(requests, refusals)
        for accepted in self._update.accepted:
            if self.requests[accepted.index].awaits_version:
                accepted.version = None

    def note_version(self, request: Request) -> None:
        if request.sampling:
            mode = request.sampling.logprobs_mode
            prompt = request.prompt if self.stream else None
            accepted = Accepted(request.index, request.version.number, request.repeat, mode, prompt)
            self._update.accepted.append(accepted)
            self._news.set()
