"""One caller's open call: collects what its requests produce, until the caller reads it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from deployments.router.request import Request, SampleState
from rollgraph.errors import RollgraphError
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import Accepted, Delta, Failure, Update
from rollgraph.types import Group, Rollout, Score


class OpenCall:
    def __init__(
        self, on_finish: Callable[[Request, bool], None], stream: bool, independent: bool
    ) -> None:
        self.stream = stream
        self.requests: dict[int, Request] = {}  # the unfinished ones, by index
        self.scores: dict[int, Score] = {}
        self.gone = self.relayed = False
        self.names: list[str] = []
        self.independent = independent
        self._on_finish = on_finish
        self._update = Update()
        self._failure: RollgraphError | None = None
        self._has_tokens = False
        self._news = asyncio.Event()

    def accept(self, requests: list[Request], refusals: dict[int, RollgraphError]) -> None:
        self.requests = {request.index: request for request in requests}
        self._update.failures = {index: Failure.of(error) for index, error in refusals.items()}
        for request in requests:
            if request.sampling:
                mode, prompt = (
                    request.sampling.logprobs_mode,
                    request.prompt if self.stream else None,
                )
                accepted = Accepted(
                    request.index, request.version.number, request.repeat, mode, prompt
                )
                self._update.accepted.append(accepted)
        self._has_tokens = any(
            sample.rollout.token_ids for request in requests for sample in request.samples
        )
        self._news.set()

    async def next_update(self) -> Update | None:
        """All the news since the last one; None once there will be no more."""
        if not self.requests and not self._news.is_set():
            return None
        await self._news.wait()
        self._news.clear()
        if self._failure:
            raise self._failure
        update, self._update = self._update, Update()
        return update

    def gained(self, sample: SampleState, gained: Rollout) -> None:
        self._has_tokens |= bool(gained.token_ids)
        if self.stream and not sample.request.failure:
            self._update.deltas.append(Delta(sample.request.index, sample.number, gained))
            self._news.set()

    def finished(self, request: Request) -> None:
        del self.requests[request.index]
        self._on_finish(request, not self.gone)
        self._news.set()
        if self.gone:
            return
        if request.sampling is None or not isinstance(request.options, Options):
            self._scored(request)
        # An error is raised only where that costs the caller no tokens.
        elif (
            request.failure
            and self.independent
            and not any(u.rollout.token_ids for u in request.samples)
        ):
            self._update.failures[request.index] = Failure.of(request.failure)
        elif request.failure and not self.independent and (self.stream or not self._has_tokens):
            self._failure = request.failure
        else:
            options = {**request.options.as_dict(), "logprobs_mode": request.sampling.logprobs_mode}
            group = Group(
                index=request.index,
                prompt_token_ids=request.prompt,
                rollouts=[_with_tops(request, sample.rollout) for sample in request.samples],
                policy=request.version.policy,
                options=options,
                logprobs_mode=request.sampling.logprobs_mode,
                repeat=request.repeat,
            )
            self._update.groups.append(group)
        # The samples point back at their request. This frees both without the collector.
        request.samples = []

    def _scored(self, request: Request) -> None:
        rollout = _with_tops(request, request.samples[0].rollout)
        if rollout.error:
            self._failure = request.failure or RollgraphError(
                f"sequences[{request.index}]: {rollout.error}"
            )
        self.scores[request.index] = Score(
            logprobs=rollout.logprobs,
            version=request.version.number,
            top_token_ids=rollout.top_token_ids,
            top_logprobs=rollout.top_logprobs,
            ranks=rollout.ranks,
        )


def _with_tops(request: Request, rollout: Rollout) -> Rollout:
    if request.options.top_logprobs and not rollout.token_ids:
        rollout = replace(rollout, top_token_ids=[], top_logprobs=[], ranks=[])
    if request.sampling and request.sampling.mask and not rollout.token_ids:
        rollout = replace(rollout, sampling_mask=[])
    if not rollout.token_ids and isinstance(request.options, Options) and request.options.decoding:
        rollout = replace(rollout, forced=[])
    return rollout
