"""The life of calls: admission, leases, deadlines, pauses and switches of version."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import cast

from deployments.router.admission.admission import Admission
from deployments.router.fleet.fleet import Fleet
from deployments.router.leases import Leases, Want
from deployments.router.request import Request
from deployments.router.response_cache import ResponseCache
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.sessions.history import History
from deployments.router.sessions.sessions import Session, Sessions
from deployments.router.waiting import WaitingCall
from deployments.settings import Limits
from rollgraph.errors import InvalidRequest, Overloaded, RollgraphError, Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options
from rollgraph.transport.base import retrying
from rollgraph.transport.streams import link_broke
from rollgraph.types import FinishReason, PauseMode, Score
from weights.adapter import VersionKey
from weights.api import Wanted

RECALL_S = 2.0  # how long an ended job waits for its last tokens

Refusals = dict[int, RollgraphError]


class RolloutService:
    def __init__(
        self,
        admission: Admission,
        limits: Limits,
        scheduler: Scheduler,
        fleet: Fleet,
        leases: Leases,
        sessions: Sessions,
    ) -> None:
        self._sessions, self.replies = sessions, ResponseCache(limits.reply_cache)
        self._in_session: dict[Request, Session] = {}
        self.admission = admission
        self._limits, self._scheduler, self._fleet, self._leases = limits, scheduler, fleet, leases
        self._calls: dict[str, WaitingCall] = {}
        self._waiting: dict[Request, WaitingCall] = {}  # those that await a version
        self._admitting = 0  # rollouts of calls that are being tokenized
        self._following: set[Request] = set()  # with on_update="switch"
        self._switching = asyncio.Lock()
        self._maybe_behind = asyncio.Event()
        self._open = asyncio.Event()  # to calls that need a version
        self._open.set()

    async def generate(self, request: wire.GenerateRequest) -> AsyncGenerator[wire.Update, None]:
        call = WaitingCall(self._job_finished, request.stream, request.independent)
        call.relayed, call.names = request.relayed, request.names
        call.run, call.restricted = request.run, request.restricted
        for prompt in request.prompts:
            self._sessions.check_access(prompt.options.session, request.restricted)
        most = self._limits.max_n  # a larger n is refused by name, later
        sizes = [p.options.n if p.options.n <= most else 0 for p in request.prompts]
        earlier = self._calls.get(request.call_id)

        async def admit() -> tuple[list[Request], Refusals]:
            try:
                return await self._admit(request, call)
            finally:
                # Only now, since the first send has been holding the versions for this one.
                if earlier:
                    self._drop(earlier)

        updates = self._run(call, sizes, admit)
        self._calls[request.call_id] = call
        try:
            async with contextlib.aclosing(updates):
                async for update in updates:
                    # Or a crash could leave no trace of a turn that the caller goes on from.
                    if any(group.options["session"] for group in update.groups):
                        await self._leases.store_sessions()
                    yield update
        finally:
            if self._calls.get(request.call_id) is call:
                del self._calls[request.call_id]

    async def score(self, request: wire.ScoreRequest) -> list[Score]:
        call = WaitingCall(self._job_finished, stream=False, independent=False)
        call.run = request.run

        async def admit() -> tuple[list[Request], Refusals]:
            jobs = await asyncio.to_thread(self.admission.scoring, request, call)
            wants: dict[Request, Want] = {
                j: Wanted(j.options.policy, j.options.version, request.run) for j in jobs
            }
            return await self._lease(wants, independent=False)

        async for _ in self._run(call, [1] * len(request.sequences), admit):
            pass
        scores = [score for _, score in sorted(call.scores.items())]
        named = self._scheduler.names_versions
        return scores if named else [replace(score, version=None) for score in scores]

    def abort(self, request: wire.AbortRequest) -> None:
        if call := self._calls.get(request.call_id):
            self._end([call.jobs[i] for i in request.indices if i in call.jobs], "abort")

    def abort_named(self, names: list[str] | None) -> int:
        """End the calls with any of `names`, or all. Returns how many there were."""
        wanted = set(names or ())
        calls = [call for call in self._calls.values() if call.jobs]
        calls = [call for call in calls if names is None or wanted.intersection(call.names)]
        self._end([job for call in calls for job in call.jobs.values()], "abort")
        return len(calls)

    async def pause(self, policy: str | None, mode: PauseMode, sleep: bool = False) -> None:
        scheduler = self._scheduler
        jobs = scheduler.pause(policy, mode, sleep)
        self._fleet.dispatch()
        await retrying(self._leases.sync)  # a restarted router learns of it from there

        def is_active(job: Request) -> bool:
            placed = any(unit.attempt_id is not None for unit in job.units)
            return placed or bool(job.waiting and not scheduler.is_paused(job))

        for job in jobs:
            while is_active(job) and policy in scheduler.pauses:
                await asyncio.sleep(0.01)

    async def resume(self, policy: str | None, *, alone: bool = False) -> None:
        await self._follow_latest()  # kept work goes on under what was published meanwhile
        self._scheduler.resume(policy, alone=alone)
        await asyncio.shield(self._let_in())  # the pause is over even if this caller leaves
        await retrying(self._leases.sync)

    async def sleep(self, mode: PauseMode | None) -> None:
        """With no `mode`, wake."""
        if mode:
            await self.pause(None, mode, sleep=True)
        elif self._scheduler.asleep:
            await self.resume(None, alone=True)
        while not self._fleet.weight_sync.settled():
            await asyncio.sleep(0.01)

    @contextlib.asynccontextmanager
    async def held(self, abort: bool) -> AsyncIterator[None]:
        """New calls wait for their version, and work that follows updates waits for the next."""
        scheduler = self._scheduler
        self._open.clear()
        scheduler.holds = self._following.__contains__
        for job in list(scheduler.jobs):
            scheduler.reconsider(job)
        if abort:
            self._end(
                [j for j in scheduler.jobs if j.sampling and j not in self._following], "abort"
            )
        self._fleet.dispatch()
        try:
            yield
        finally:
            await self._follow_latest()
            scheduler.holds = lambda job: False
            for job in list(scheduler.parked):
                scheduler.reconsider(job)
            self._open.set()
            await self._let_in()

    def notice_updates(self) -> None:
        latest = self._fleet.latest
        if any(latest.get(job.version.policy, 0) > job.version.number for job in self._following):
            self._maybe_behind.set()

    async def keep_following(self) -> None:
        while await self._maybe_behind.wait():
            self._maybe_behind.clear()
            await self._follow_latest()

    async def _run(
        self,
        call: WaitingCall,
        sizes: list[int],
        admit: Callable[[], Awaitable[tuple[list[Request], Refusals]]],
    ) -> AsyncGenerator[wire.Update, None]:
        """A call's whole life. However it ends, its work and its leases go with it."""
        began = time.monotonic()
        self._check_room(sizes, call.independent)
        self._admitting += sum(sizes)
        try:
            jobs, refusals = await admit()
        finally:
            self._admitting -= sum(sizes)
        call.accept(jobs, refusals)
        timers = []
        if call.relayed:  # its caller survives the ingress, which may die with a group in hand
            self._leases.keep_for_return(call, filter(_keeps_version, jobs))
        try:
            deadlines: dict[float, list[Request]] = defaultdict(list)
            for job in jobs:
                if isinstance(job.options, Options) and job.options.deadline_s:
                    deadlines[began + job.options.deadline_s].append(job)
                if job.awaits_version:
                    self._waiting[job] = call
                    self._leases.release(job)  # it only showed that the request is valid
                elif _follows(job):
                    self._following.add(job)
                if isinstance(job.options, Options) and job.options.session:
                    self._join_session(job, job.options.session, call.restricted)
                job.accepted_at = began if job.sampling else None
                paused = self._scheduler.pauses  # a pause holds every call, cached or not
                self._scheduler.submit(job, None if paused else self.replies.find(job))
            timers = [asyncio.create_task(self._expire(*due)) for due in deadlines.items()]
            self.notice_updates()
            if call.gone:  # a second send replaced it while it was being admitted
                return
            self._fleet.dispatch()
            while update := await call.next_update():
                yield update
        finally:
            if link_broke():
                self._leases.keep_for_return(call, filter(_keeps_version, call.jobs.values()))
            self._leases.call_ended(call)
            for timer in timers:
                timer.cancel()
            self._drop(call)

    def _drop(self, call: WaitingCall) -> None:
        call.gone = True
        for job in list(call.jobs.values()):
            self._scheduler.cut(job, "abort")
        self._fleet.dispatch()

    def _check_room(self, sizes: list[int], independent: bool) -> None:
        limits, total = self._limits, sum(sizes)
        if len(sizes) > limits.max_prompts and not independent:
            raise InvalidRequest(
                f"the call has {len(sizes)} prompts, over max_prompts, {limits.max_prompts}",
                "prompts",
            )
        if total > limits.max_queued and not independent:
            raise InvalidRequest(
                f"prompts times n is {total} rollouts, over max_queued, {limits.max_queued}", "n"
            )
        if (ahead := self._scheduler.unfinished + self._admitting) + total > limits.max_queued:
            raise Overloaded(f"{ahead} rollouts are unfinished; max_queued is {limits.max_queued}")

    async def _admit(
        self, request: wire.GenerateRequest, call: WaitingCall
    ) -> tuple[list[Request], Refusals]:
        jobs, refusals = await asyncio.to_thread(self.admission.generation, request, call)
        prompts = {prompt.index: prompt for prompt in request.prompts}
        wants: dict[Request, Want] = {}
        for job in jobs:
            job.entropy = f"{request.entropy} {job.index}"
            before, options = prompts[job.index].accepted_version, job.options
            if before is None or _follows(job):
                wants[job] = Wanted(options.policy, options.version, request.run)
            else:
                wants[job] = VersionKey(options.policy, before)
        jobs, unknown = await self._lease(wants, request.independent)
        return jobs, refusals | unknown

    async def _lease(
        self, wants: dict[Request, Want], independent: bool
    ) -> tuple[list[Request], Refusals]:
        named = {job.options.policy for job in wants} & self.admission.adapter_policies
        failed = await self._leases.adopt(named) if named else {}
        jobs, refusals = [], {}
        while True:
            await self._open.wait()
            answers = await self._leases.resolve(wants)
            if self._open.is_set():
                break
            for job in wants:  # a trainer's step began meanwhile
                self._leases.release(job)
        for job, answer in answers.items():
            if job.options.policy in failed:
                self._leases.release(job)
                refusals[job.index] = failed[job.options.policy]
            elif isinstance(answer, VersionKey):
                job.version, job.base = answer, self._leases.base_of(job, answer)
                wants_latest = wants[job][1] is None
                job.awaits_version = wants_latest and self._scheduler.has_pause(answer.policy)
                jobs.append(job)
            else:
                refusals[job.index] = answer
        if refusals and not independent:
            for job in jobs:
                self._leases.release(job)
            index, error = next(iter(refusals.items()))
            raise type(error)(f"prompts[{index}]: {error}", error.param) if jobs else error
        return jobs, refusals

    async def _let_in(self) -> None:
        """Give the latest version to each job whose pause has ended. The others go on waiting."""

        def may_enter(job: Request, *_: object) -> bool:
            paused = self._scheduler.has_pause(job.version.policy)
            return job in self._waiting and self._open.is_set() and not paused

        async with self._switching:
            jobs = [job for job in self._waiting if may_enter(job)]
            wants: dict[Request, Want] = {
                job: Wanted(job.version.policy, None, self._waiting[job].run) for job in jobs
            }
            try:
                answers = await self._leases.resolve(wants, may_enter)
            except RollgraphError as error:
                answers = dict.fromkeys(jobs, error)
            for job in filter(may_enter, jobs):
                call, answer = self._waiting.pop(job), answers[job]
                if isinstance(answer, RollgraphError):
                    job.failure = answer
                    self._scheduler.cut(job, "error", str(answer))
                    continue
                self._scheduler.switch(job, answer, self._leases.base_of(job, answer))
                call.note_version(job)
                if _follows(job):
                    self._following.add(job)
                elif call.relayed:
                    self._leases.keep_for_return(call, [job])
        self.notice_updates()
        self._fleet.dispatch()

    async def _expire(self, at: float, jobs: list[Request]) -> None:
        await asyncio.sleep(at - time.monotonic())
        self._end(jobs, "deadline")

    def _end(self, jobs: list[Request], reason: FinishReason) -> None:
        def cut() -> None:  # a slow or hung replica must not hold the caller up
            for job in jobs:
                self._scheduler.cut(job, reason)
            self._fleet.dispatch()

        for job in jobs:
            self._scheduler.end(job, reason)
        self._fleet.dispatch()
        asyncio.get_running_loop().call_later(RECALL_S, cut)

    def _join_session(self, job: Request, name: str, restricted: bool) -> None:
        session = self._sessions.use(name, time.monotonic(), admin_only=not restricted)
        self._in_session[job] = session
        if job.options.version and job.version not in session.holds:
            session.holds.add(job.version)
            self._leases.share(job, (session, job.version))

    def _job_finished(self, job: Request, delivered: bool) -> None:
        if (session := self._in_session.pop(job, None)) and job.sampling and delivered:
            write = partial(
                History.record,
                prompt=job.prompt,
                text=job.text,
                rollouts=[unit.rollout for unit in job.units],
                line=(job.version.policy, job.sampling.logprobs_mode),
                images=[hash(image_input.data) for image_input in job.image_inputs],
                vocabulary=self.admission.prompts.vocabulary,
                continued=job.continued,
            )
            self._sessions.record(session, time.monotonic(), write)
        self.replies.keep(job)
        self._leases.release(job)
        self._following.discard(job)
        self._waiting.pop(job, None)

    async def _follow_latest(self) -> None:
        async with self._switching:
            wants: dict[Request, Want] = {
                job: Wanted(job.version.policy, None, cast(WaitingCall, job.caller).run)
                for job in self._following
            }

            def is_newer(job: Request, key: VersionKey) -> bool:
                return job in self._following and key.number > job.version.number

            with contextlib.suppress(Unavailable):  # its next catalog brings us back here
                for job, key in (await self._leases.resolve(wants, is_newer)).items():
                    if isinstance(key, VersionKey) and is_newer(job, key):
                        self._scheduler.switch(job, key, self._leases.base_of(job, key))
            self._fleet.dispatch()


def _keeps_version(job: Request) -> bool:
    return not (job.awaits_version or _follows(job))


def _follows(job: Request) -> bool:
    return isinstance(job.options, Options) and job.options.on_update == "switch"
