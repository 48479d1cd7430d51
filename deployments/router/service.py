"""The life of a call: it is admitted, given its versions and scheduled, and its results go back."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, replace

from deployments.router.account import Account
from deployments.router.admission.admission import Admission
from deployments.router.calls import Call
from deployments.router.fleet.fleet import Fleet
from deployments.router.latest import LatestVersions
from deployments.router.leases import Leases
from deployments.router.observer import Observer
from deployments.router.request import GenerateSpec, Request
from deployments.router.response_cache import ResponseCache
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.turns import TurnRecorder
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, Overloaded, RollgraphError
from rollgraph.protocol import wire
from rollgraph.types import FinishReason, Score
from weights.adapter import VersionKey

PREEMPT_S = 2.0  # how long an ended request waits for its last tokens


@dataclass(eq=False)
class RolloutService:
    """Owns the open calls. However a call ends, its work and its leases go with it."""

    admission: Admission
    limits: GraphSettings
    scheduler: Scheduler
    fleet: Fleet
    leases: Leases
    latest: LatestVersions
    turns: TurnRecorder
    observer: Observer | None = None

    def __post_init__(self) -> None:
        self.cache = ResponseCache(self.limits.reply_cache)
        self._calls: dict[str, Call] = {}  # those that generate, by id
        self._admitting = 0  # rollouts of the calls that are being tokenized

    async def generate(self, message: wire.GenerateRequest) -> AsyncGenerator[wire.Update, None]:
        is_verify = any(prompt.replica for prompt in message.prompts)  # no part of the run
        call = Call(
            self.leases,
            Account(self.scheduler, None if is_verify else self.observer, message.resent_s),
            self._finished,
            stream=message.stream,
            independent=message.independent,
            relayed=message.relayed,
            names=message.names,
        )
        first_send = self._calls.get(message.call_id)
        self._calls[message.call_id] = call
        most = self.limits.max_n  # admission refuses a larger n by name
        sizes = [prompt.options.n if prompt.options.n <= most else 0 for prompt in message.prompts]
        try:
            with self._room_for(call, sizes, replacing=first_send):
                names = (prompt.options.session for prompt in message.prompts)
                histories = await self.turns.histories(names, message.restricted)
                requests, refusals = await asyncio.to_thread(
                    self.admission.generation, message, call, histories
                )
                requests = await self._choose_versions(call, requests)
            for index, error in refusals.items():
                call.refuse(index, error)
            self.turns.begin(requests, message.restricted)
            self._submit(call, requests)
            while not call.gone and (update := await call.next_update()):
                await self.turns.wait_until_stored(update)
                yield update
        except RollgraphError as error:
            call.account.failed(error)
            raise
        finally:
            if self._calls.get(message.call_id) is call:
                del self._calls[message.call_id]
            call.close()
            self._drop(call)
            call.account.close()

    async def score(self, message: wire.ScoreRequest) -> list[Score]:
        call = Call(self.leases, Account(self.scheduler, self.observer), self._finished)
        try:
            with self._room_for(call, [1] * len(message.sequences)):
                requests = await asyncio.to_thread(self.admission.scoring, message, call)
                requests = await self._choose_versions(call, requests)
            self._submit(call, requests)
            while await call.next_update():
                pass
        except RollgraphError as error:
            call.account.failed(error)
            raise
        finally:
            call.close()
            self._drop(call)
        scores = [score for _, score in sorted(call.scores.items())]
        if self.scheduler.names_versions:
            return scores
        return [replace(score, version=None) for score in scores]

    async def tokenize(self, message: wire.TokenizeRequest) -> list[int]:
        histories = await self.turns.histories([message.options.session], message.restricted)
        return await asyncio.to_thread(self.admission.tokenize, message, histories)

    def abort(self, message: wire.AbortRequest) -> None:
        if call := self._calls.get(message.call_id):
            self.end([call.requests[i] for i in message.indices if i in call.requests], "abort")

    def abort_named(self, names: list[str] | None) -> int:
        """End the calls with any of `names`, or all. Returns how many there were."""
        wanted = set(names or ())
        calls = [call for call in self._calls.values() if call.requests]
        calls = [call for call in calls if names is None or wanted.intersection(call.names)]
        self.end([request for call in calls for request in call.requests.values()], "abort")
        return len(calls)

    def end(self, requests: list[Request], reason: FinishReason) -> None:
        """End `requests` with their last tokens. A slow or hung replica is not waited for."""
        for request in requests:
            self.scheduler.end(request, reason)
        self.fleet.dispatch()
        asyncio.get_running_loop().call_later(PREEMPT_S, self._cut, requests, reason)

    @contextlib.contextmanager
    def _room_for(
        self, call: Call, sizes: list[int], replacing: Call | None = None
    ) -> Iterator[None]:
        """Check the call against the limits, and count its rollouts while it is being admitted."""
        limits, total = self.limits, sum(sizes)
        if len(sizes) > limits.max_prompts and not call.independent:
            message = f"the call has {len(sizes)} prompts, over max_prompts, {limits.max_prompts}"
            raise InvalidRequest(message, "prompts")
        if total > limits.max_queued and not call.independent:
            message = f"prompts times n is {total} rollouts, over max_queued, {limits.max_queued}"
            raise InvalidRequest(message, "n")
        if (ahead := self.scheduler.unfinished + self._admitting) + total > limits.max_queued:
            raise Overloaded(f"{ahead} rollouts are unfinished; max_queued is {limits.max_queued}")
        self._admitting += total
        try:
            yield
        finally:
            self._admitting -= total
            if replacing:  # only now, since the first send has held the versions for the second
                self._drop(replacing)

    async def _choose_versions(self, call: Call, requests: list[Request]) -> list[Request]:
        """Lease each request's version, unless it has to wait. Returns those that are valid."""
        async with self.latest.lease(requests) as lease:
            answers = {request: lease.answers[request.spec.wanted_version] for request in requests}
            valid = {one: key for one, key in answers.items() if isinstance(key, VersionKey)}
            for request, error in answers.items():
                if isinstance(error, RollgraphError):
                    call.refuse(request.spec.index, error, is_one_of_many=bool(valid))
            for request, version in valid.items():
                if not self.scheduler.gate.defers_version(request):
                    self.leases.hold(request, lease)
                    request.version = version
                    request.base = lease.bases[version]
        return list(valid)

    def _submit(self, call: Call, requests: list[Request]) -> None:
        deadlines: dict[float, list[Request]] = defaultdict(list)
        for request in requests:
            call.accepted(request)
            if isinstance(request.spec, GenerateSpec) and request.spec.options.deadline_s:
                deadlines[call.began + request.spec.options.deadline_s].append(request)
            request.accepted_at = call.began
            is_held = self.scheduler.gate.is_closed(request.version.policy)
            self.scheduler.submit(request, None if is_held else self.cache.find(request))
        call.deadlines = [asyncio.create_task(self._expire(*due)) for due in deadlines.items()]
        self.latest.check(requests)
        self.fleet.dispatch()

    def _finished(self, request: Request, delivered: bool) -> None:
        self.turns.end(request, delivered, self.admission.prompts.vocabulary)
        self.cache.keep(request)

    async def _expire(self, at: float, requests: list[Request]) -> None:
        await asyncio.sleep(at - time.monotonic())
        self.end(requests, "deadline")

    def _drop(self, call: Call) -> None:
        call.gone = True
        self._cut(list(call.requests.values()), "abort")

    def _cut(self, requests: list[Request], reason: FinishReason) -> None:
        for request in requests:
            self.scheduler.cut(request, reason)
        self.fleet.dispatch()
