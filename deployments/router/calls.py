"""One caller's open call: collects what its jobs produce, until the caller reads it."""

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
        self.jobs: dict[int, Request] = {}  # the unfinished ones, by index
        self.scores: dict[int, Score] = {}
        self.gone = self.relayed = False
        self.names: list[str] = []
        self.independent = independent
        self._on_finish = on_finish
        self._update = Update()
        self._failure: RollgraphError | None = None
        self._has_tokens = False
        self._news = asyncio.Event()

    def accept(self, jobs: list[Request], refusals: dict[int, RollgraphError]) -> None:
        self.jobs = {job.index: job for job in jobs}
        self._update.failures = {index: Failure.of(error) for index, error in refusals.items()}
        for job in jobs:
            if job.sampling:
                mode, prompt = job.sampling.logprobs_mode, job.prompt if self.stream else None
                accepted = Accepted(job.index, job.version.number, job.repeat, mode, prompt)
                self._update.accepted.append(accepted)
        self._has_tokens = any(unit.rollout.token_ids for job in jobs for unit in job.units)
        self._news.set()

    async def next_update(self) -> Update | None:
        """All the news since the last one; None once there will be no more."""
        if not self.jobs and not self._news.is_set():
            return None
        await self._news.wait()
        self._news.clear()
        if self._failure:
            raise self._failure
        update, self._update = self._update, Update()
        return update

    def gained(self, unit: SampleState, gained: Rollout) -> None:
        self._has_tokens |= bool(gained.token_ids)
        if self.stream and not unit.job.failure:
            self._update.deltas.append(Delta(unit.job.index, unit.number, gained))
            self._news.set()

    def finished(self, job: Request) -> None:
        del self.jobs[job.index]
        self._on_finish(job, not self.gone)
        self._news.set()
        if self.gone:
            return
        if job.sampling is None or not isinstance(job.options, Options):
            self._scored(job)
        # An error is raised only where that costs the caller no tokens.
        elif job.failure and self.independent and not any(u.rollout.token_ids for u in job.units):
            self._update.failures[job.index] = Failure.of(job.failure)
        elif job.failure and not self.independent and (self.stream or not self._has_tokens):
            self._failure = job.failure
        else:
            options = {**job.options.as_dict(), "logprobs_mode": job.sampling.logprobs_mode}
            group = Group(
                index=job.index,
                prompt_token_ids=job.prompt,
                rollouts=[_with_tops(job, unit.rollout) for unit in job.units],
                policy=job.version.policy,
                options=options,
                logprobs_mode=job.sampling.logprobs_mode,
                repeat=job.repeat,
            )
            self._update.groups.append(group)
        job.units = []  # they point back at the job; this frees both without the collector

    def _scored(self, job: Request) -> None:
        rollout = _with_tops(job, job.units[0].rollout)
        if rollout.error:
            self._failure = job.failure or RollgraphError(
                f"sequences[{job.index}]: {rollout.error}"
            )
        self.scores[job.index] = Score(
            logprobs=rollout.logprobs,
            version=job.version.number,
            top_token_ids=rollout.top_token_ids,
            top_logprobs=rollout.top_logprobs,
            ranks=rollout.ranks,
        )


def _with_tops(job: Request, rollout: Rollout) -> Rollout:
    if job.options.top_logprobs and not rollout.token_ids:
        rollout = replace(rollout, top_token_ids=[], top_logprobs=[], ranks=[])
    if job.sampling and job.sampling.mask and not rollout.token_ids:
        rollout = replace(rollout, sampling_mask=[])
    if not rollout.token_ids and isinstance(job.options, Options) and job.options.decoding:
        rollout = replace(rollout, forced=[])
    return rollout
