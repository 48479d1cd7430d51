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
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, Overloaded, RollgraphError, Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options
from rollgraph.transport.base import retrying
from rollgraph.transport.streams import link_broke
from rollgraph.types import FinishReason, PauseMode, Score
from weights.adapter import VersionKey
from weights.api import Wanted

PREEMPT_S = 2.0  # how long an ended request waits for its last tokens

Refusals = dict[int, RollgraphError]


class RolloutService:
    def __init__(
        self,
        admission: Admission,
        limits: GraphSettings,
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

    async def generate(self, message: wire.GenerateRequest) -> AsyncGenerator[wire.Update, None]:
        call = WaitingCall(self._request_finished, message.stream, message.independent)
        call.relayed, call.names = message.relayed, message.names
        call.run, call.restricted = message.run, message.restricted
        for prompt in message.prompts:
            self._sessions.check_access(prompt.options.session, message.restricted)
        most = self._limits.max_n  # a larger n is refused by name, later
        sizes = [p.options.n if p.options.n <= most else 0 for p in message.prompts]
        earlier = self._calls.get(message.call_id)

        async def admit() -> tuple[list[Request], Refusals]:
            try:
                return await self._admit(message, call)
            finally:
                # Only now, since the first send has been holding the versions for this one.
                if earlier:
                    self._drop(earlier)

        updates = self._run(call, sizes, admit)
        self._calls[message.call_id] = call
        try:
            async with contextlib.aclosing(updates):
                async for update in updates:
                    # Or a crash could leave no trace of a turn that the caller goes on from.
                    if any(group.options["session"] for group in update.groups):
                        await self._leases.store_sessions()
                    yield update
        finally:
            if self._calls.get(message.call_id) is call:
                del self._calls[message.call_id]

    async def score(self, message: wire.ScoreRequest) -> list[Score]:
        call = WaitingCall(self._request_finished, stream=False, independent=False)
        call.run = message.run

        async def admit() -> tuple[list[Request], Refusals]:
            requests = await asyncio.to_thread(self.admission.scoring, message, call)
            wants: dict[Request, Want] = {
                j: Wanted(j.options.policy, j.options.version, message.run) for j in requests
            }
            return await self._lease(wants, independent=False)

        async for _ in self._run(call, [1] * len(message.sequences), admit):
            pass
        scores = [score for _, score in sorted(call.scores.items())]
        named = self._scheduler.names_versions
        return scores if named else [replace(score, version=None) for score in scores]

    def abort(self, message: wire.AbortRequest) -> None:
        if call := self._calls.get(message.call_id):
            self._end([call.requests[i] for i in message.indices if i in call.requests], "abort")

    def abort_named(self, names: list[str] | None) -> int:
        """End the calls with any of `names`, or all. Returns how many there were."""
        wanted = set(names or ())
        calls = [call for call in self._calls.values() if call.requests]
        calls = [call for call in calls if names is None or wanted.intersection(call.names)]
        self._end([request for call in calls for request in call.requests.values()], "abort")
        return len(calls)

    async def pause(self, policy: str | None, mode: PauseMode, sleep: bool = False) -> None:
        scheduler = self._scheduler
        requests = scheduler.pause(policy, mode, sleep)
        self._fleet.dispatch()
        await retrying(self._leases.sync)  # a restarted router learns of it from there

        def is_settled(request: Request) -> bool:
            placed = any(sample.attempt_id is not None for sample in request.samples)
            active = placed or (request.waiting and not scheduler.is_paused(request))
            return not active or policy not in scheduler.pauses

        for request in requests:
            await self._fleet.until(partial(is_settled, request))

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
        await self._fleet.until(self._fleet.weight_sync.settled)

    @contextlib.asynccontextmanager
    async def held(self, abort: bool) -> AsyncIterator[Callable[[], bool]]:
        """New calls wait for their version, and work that follows updates waits for the next."""
        scheduler = self._scheduler
        self._open.clear()
        scheduler.holds = self._following.__contains__
        for request in list(scheduler.requests):
            scheduler.reconsider(request)
        if abort:
            self._end(
                [j for j in scheduler.requests if j.sampling and j not in self._following], "abort"
            )
        self._fleet.dispatch()
        try:
            yield lambda: all(map(scheduler.is_paused, scheduler.requests))
        finally:
            await self._follow_latest()
            scheduler.holds = lambda request: False
            for request in list(scheduler.parked):
                scheduler.reconsider(request)
            self._open.set()
            await self._let_in()

    def notice_updates(self) -> None:
        latest = self._fleet.latest
        if any(
            latest.get(request.version.policy, 0) > request.version.number
            for request in self._following
        ):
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
            requests, refusals = await admit()
        finally:
            self._admitting -= sum(sizes)
        call.accept(requests, refusals)
        timers = []
        if call.relayed:  # its caller survives the ingress, which may die with a group in hand
            self._leases.keep_for_return(call, filter(_keeps_version, requests))
        try:
            deadlines: dict[float, list[Request]] = defaultdict(list)
            for request in requests:
                if isinstance(request.options, Options) and request.options.deadline_s:
                    deadlines[began + request.options.deadline_s].append(request)
                if request.awaits_version:
                    self._waiting[request] = call
                    self._leases.release(request)  # it only showed that the request is valid
                elif _follows(request):
                    self._following.add(request)
                if isinstance(request.options, Options) and request.options.session:
                    self._join_session(request, request.options.session, call.restricted)
                request.accepted_at = began if request.sampling else None
                paused = self._scheduler.pauses  # a pause holds every call, cached or not
                self._scheduler.submit(request, None if paused else self.replies.find(request))
            timers = [asyncio.create_task(self._expire(*due)) for due in deadlines.items()]
            self.notice_updates()
            if call.gone:  # a second send replaced it while it was being admitted
                return
            self._fleet.dispatch()
            while update := await call.next_update():
                yield update
        finally:
            if link_broke():
                self._leases.keep_for_return(call, filter(_keeps_version, call.requests.values()))
            self._leases.call_ended(call)
            for timer in timers:
                timer.cancel()
            self._drop(call)

    def _drop(self, call: WaitingCall) -> None:
        call.gone = True
        for request in list(call.requests.values()):
            self._scheduler.cut(request, "abort")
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
        self, message: wire.GenerateRequest, call: WaitingCall
    ) -> tuple[list[Request], Refusals]:
        requests, refusals = await asyncio.to_thread(self.admission.generation, message, call)
        prompts = {prompt.index: prompt for prompt in message.prompts}
        wants: dict[Request, Want] = {}
        for request in requests:
            request.entropy = f"{message.entropy} {request.index}"
            before, options = prompts[request.index].accepted_version, request.options
            if before is None or _follows(request):
                wants[request] = Wanted(options.policy, options.version, message.run)
            else:
                wants[request] = VersionKey(options.policy, before)
        requests, unknown = await self._lease(wants, message.independent)
        return requests, refusals | unknown

    async def _lease(
        self, wants: dict[Request, Want], independent: bool
    ) -> tuple[list[Request], Refusals]:
        named = {request.options.policy for request in wants} & self.admission.adapter_policies
        failed = await self._leases.adopt(named) if named else {}
        requests, refusals = [], {}
        while True:
            await self._open.wait()
            answers = await self._leases.resolve(wants)
            if self._open.is_set():
                break
            for request in wants:  # a trainer's step began meanwhile
                self._leases.release(request)
        for request, answer in answers.items():
            if request.options.policy in failed:
                self._leases.release(request)
                refusals[request.index] = failed[request.options.policy]
            elif isinstance(answer, VersionKey):
                request.version, request.base = answer, self._leases.base_of(request, answer)
                wants_latest = wants[request][1] is None
                request.awaits_version = wants_latest and self._scheduler.has_pause(answer.policy)
                requests.append(request)
            else:
                refusals[request.index] = answer
        if refusals and not independent:
            for request in requests:
                self._leases.release(request)
            index, error = next(iter(refusals.items()))
            raise type(error)(f"prompts[{index}]: {error}", error.param) if requests else error
        return requests, refusals

    async def _let_in(self) -> None:
        """Give the latest version to each request whose pause has ended. The others wait on."""

        def may_enter(request: Request, *_: object) -> bool:
            paused = self._scheduler.has_pause(request.version.policy)
            return request in self._waiting and self._open.is_set() and not paused

        async with self._switching:
            requests = [request for request in self._waiting if may_enter(request)]
            wants: dict[Request, Want] = {
                request: Wanted(request.version.policy, None, self._waiting[request].run)
                for request in requests
            }
            try:
                answers = await self._leases.resolve(wants, may_enter)
            except RollgraphError as error:
                answers = dict.fromkeys(requests, error)
            for request in filter(may_enter, requests):
                call, answer = self._waiting.pop(request), answers[request]
                if isinstance(answer, RollgraphError):
                    request.failure = answer
                    self._scheduler.cut(request, "error", str(answer))
                    continue
                self._scheduler.switch(request, answer, self._leases.base_of(request, answer))
                call.note_version(request)
                if _follows(request):
                    self._following.add(request)
                elif call.relayed:
                    self._leases.keep_for_return(call, [request])
        self.notice_updates()
        self._fleet.dispatch()

    async def _expire(self, at: float, requests: list[Request]) -> None:
        await asyncio.sleep(at - time.monotonic())
        self._end(requests, "deadline")

    def _end(self, requests: list[Request], reason: FinishReason) -> None:
        def cut() -> None:  # a slow or hung replica must not hold the caller up
            for request in requests:
                self._scheduler.cut(request, reason)
            self._fleet.dispatch()

        for request in requests:
            self._scheduler.end(request, reason)
        self._fleet.dispatch()
        asyncio.get_running_loop().call_later(PREEMPT_S, cut)

    def _join_session(self, request: Request, name: str, restricted: bool) -> None:
        session = self._sessions.use(name, time.monotonic(), admin_only=not restricted)
        self._in_session[request] = session
        if request.options.version and request.version not in session.holds:
            session.holds.add(request.version)
            self._leases.share(request, (session, request.version))

    def _request_finished(self, request: Request, delivered: bool) -> None:
        if (session := self._in_session.pop(request, None)) and request.sampling and delivered:
            write = partial(
                History.record,
                prompt=request.prompt,
                text=request.text,
                rollouts=[sample.rollout for sample in request.samples],
                line=(request.version.policy, request.sampling.logprobs_mode),
                images=[hash(image_input.data) for image_input in request.image_inputs],
                vocabulary=self.admission.prompts.vocabulary,
                continued=request.continued,
            )
            self._sessions.record(session, time.monotonic(), write)
        self.replies.keep(request)
        self._leases.release(request)
        self._following.discard(request)
        self._waiting.pop(request, None)

    async def _follow_latest(self) -> None:
        async with self._switching:
            wants: dict[Request, Want] = {
                request: Wanted(request.version.policy, None, cast(WaitingCall, request.caller).run)
                for request in self._following
            }

            def is_newer(request: Request, key: VersionKey) -> bool:
                return request in self._following and key.number > request.version.number

            with contextlib.suppress(Unavailable):  # its next catalog brings us back here
                for request, key in (await self._leases.resolve(wants, is_newer)).items():
                    if isinstance(key, VersionKey) and is_newer(request, key):
                        self._scheduler.switch(request, key, self._leases.base_of(request, key))
            self._fleet.dispatch()


def _keeps_version(request: Request) -> bool:
    return not (request.awaits_version or _follows(request))


def _follows(request: Request) -> bool:
    return isinstance(request.options, Options) and request.options.on_update == "switch"
