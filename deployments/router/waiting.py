"""A call whose prompts may have to wait out a pause before they have a version."""

from deployments.router.calls import OpenCall
from deployments.router.request import Request
from rollgraph.errors import RollgraphError
from rollgraph.protocol.wire import Accepted


class WaitingCall(OpenCall):
    """Its caller hears of a version only once it is final, and keeps to it if the router dies."""

    run: str | None = None  # that its client connected to
    restricted = False  # its caller lacks the admin key

    def accept(self, jobs: list[Request], refusals: dict[int, RollgraphError]) -> None:
        super().accept(jobs, refusals)
        for accepted in self._update.accepted:
            if self.jobs[accepted.index].awaits_version:
                accepted.version = None

    def note_version(self, job: Request) -> None:
        if job.sampling:
            mode = job.sampling.logprobs_mode
            prompt = job.prompt if self.stream else None
            accepted = Accepted(job.index, job.version.number, job.repeat, mode, prompt)
            self._update.accepted.append(accepted)
            self._news.set()
