"""Hands work to replicas late, and takes it back. No Ray and no clock, so it can be simulated.

An unfinished sample is its request plus the tokens reported so far. Failover, draining, pausing and
switching versions are all the same move: the sample goes back to the queue and continues.
"""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from deployments.protocol import Progress
from deployments.router.request import Request, SampleState
from deployments.router.scheduling.lengths import LengthPredictor
from deployments.router.scheduling.prefixes import PrefixIndex
from deployments.router.scheduling.queue import FairQueue
from deployments.router.scheduling.replica_state import ReplicaState
from rollgraph.protocol.options import Options
from rollgraph.protocol.rollouts import extend
from rollgraph.types import FinishReason, PauseMode, Rollout, Span
from weights.adapter import VersionKey

MAX_CRASHES = 4
PROBED_WAVES = 8  # enough known groups to end a step with short ones
PROBED_TOKENS = 256  # under this budget, order saves less than a scout's second prefill costs
LEAD = 1.25  # times its fair share: how full a replica may get for the sake of its cache
PRIVATE_LEAD = 8  # sequences more, for a prefix that nobody else wants


@dataclass(frozen=True)
class Pause:
    mode: PauseMode
    order: int  # requests accepted before this are older than the pause
    asleep: bool = False


class Scheduler:
    def __init__(self, names_versions: bool = True) -> None:
        self.names_versions = names_versions
        self.replicas: dict[str, ReplicaState] = {}
        self.lengths, self._prefixes = LengthPredictor(), PrefixIndex()
        self.queue = FairQueue(self._rank)
        self._capacity = 0  # of the ready replicas, as last counted
        self.requests: dict[Request, None] = {}
        self.parked: dict[Request, None] = {}  # waiting for `resume`
        self.pauses: dict[str | None, Pause] = {}  # None is the whole graph
        self.holds: Callable[[Request], bool] = lambda request: (
            False
        )  # like a pause, for a trainer's step
        self.unfinished = self.moves = 0
        self._running: Counter[str] = Counter()
        self._counter = itertools.count(time.time_ns())  # distinct from an earlier router's

    def submit(self, request: Request, known: list[Rollout] | None = None) -> None:
        """With `known` rollouts, the request ends with them at once."""
        request.order = next(self._counter)
        self.requests[request] = None
        self.unfinished += request.unfinished
        request.needs_length_probe = self._worth_a_length_probe(request)
        if not request.unfinished:
            self._close(request)
        if known:
            waiting, request.waiting = request.waiting, []
            for sample, rollout in zip(waiting, known, strict=True):
                self._gain(sample, rollout)
            return
        for sample in list(request.waiting):
            self._prepare_to_continue(sample)
        if request.has_enough:
            self.end(request, "abort")
        self._enqueue(request)

    def assign(self) -> None:
        """Fill the replicas, the emptiest first. None gets over one group beyond its capacity."""
        if not self.queue:
            return
        ready = self._count_ready()
        heap = [(replica.fill, place) for place, replica in enumerate(ready) if replica.fill < 1]
        heapq.heapify(heap)
        split = set()
        while heap and self.queue:
            fill, place = heapq.heappop(heap)
            replica, groups = ready[place], len(self.queue)
            if fill == replica.fill:  # else it has been given work for the sake of its cache
                if (request := self.queue.pop(replica.accepts, self._running)) is None:
                    continue
                size = whole = 1 if request.needs_length_probe else len(request.waiting)
                if not replica.samples and groups < len(ready):  # split rather than let others idle
                    idle = sum(not s.samples and s.can_run(request) for s in ready)
                    size = math.ceil(size / math.ceil(idle / groups))
                if size < whole:  # the rest must not follow the first part for its cache
                    split.add(request)
                if home := self._home(request, replica, ready, by_prefix=request not in split):
                    size = whole
                request.begun, request.needs_length_probe = (
                    request.begun or not request.needs_length_probe,
                    False,
                )
                samples = request.waiting[: min(size, (home or replica).capacity)]
                self._place(request, samples, home or replica)
            if replica.fill < 1:
                heapq.heappush(heap, (replica.fill, place))

    def move(self, sample: SampleState, replica: ReplicaState) -> None:
        """Take a running sample back, to go on at `replica`."""
        assert sample.attempt_id is not None
        sample.bound_for, sample.moved_at = replica.connection_id, len(sample.rollout.token_ids)
        self.replicas[sample.connection_id].commands.preempt.append(sample.attempt_id)
        self.moves += 1

    def report(self, replica: ReplicaState, reports: Iterable[Progress]) -> None:
        touched: dict[Request, None] = {}
        for progress in reports:
            if (sample := replica.samples.get(progress.id)) is None:
                continue
            gained, request = progress.gained, sample.request
            if gained.token_ids and self.names_versions:
                start = len(sample.rollout.token_ids)
                end = start + len(gained.token_ids)
                gained.weight_versions = [Span(sample.version, start, end, replica.id)]
            sample.held_text = progress.held_text
            if gained.finish_reason in ("stop", "length"):
                self._learn(sample, gained)
            host = self.replicas.get(sample.bound_for or "")
            if gained.finish_reason or progress.returned:
                self._unplace(sample)
                touched[request] = None
            self._gain(sample, gained)
            if progress.returned:
                self._take_back(sample)
                if host and sample in request.waiting and self._welcomes(host, request):
                    self._place(request, [sample], host)
        for request in touched:
            if request.has_enough:
                self.end(request, "abort")
            self._enqueue(request)

    def vacate(self, replica: ReplicaState, cause: str | None = None) -> None:
        """Take all of a replica's work back. With a `cause`, that work may have killed it."""
        replica.tags, replica.commands.work = frozenset(), []
        for request in self.requests:
            if replica.id in request.detour:  # or it could be left with nowhere to go
                request.detour = frozenset()
                self._enqueue(request)
        samples = list(replica.samples.values())
        for sample in samples:
            self._unplace(sample)
            self._take_back(sample)
        for request in dict.fromkeys(sample.request for sample in samples):
            request.crash_count += cause is not None
            if request.crash_count >= MAX_CRASHES:
                self.cut(
                    request,
                    "error",
                    f"{request.crash_count} replicas were lost running it; last: {cause}",
                )
            self._enqueue(request)

    def end(self, request: Request, reason: FinishReason) -> None:
        """End a request early, once its replicas have handed back their last tokens."""
        self._preempt(request, reason)
        self._end_waiting(request, reason, None)

    def cut(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        """End a request now, with the tokens that have been reported."""
        self._preempt(request, reason)
        for sample in request.samples:
            if sample.attempt_id is not None:
                self._unplace(sample)
                self._finish(sample, sample.ending or reason, error)
        self._end_waiting(request, reason, error)

    def switch(self, request: Request, version: VersionKey, base: int = 0) -> None:
        request.version, request.base = version, base
        request.awaits_version = False
        self._preempt(request, None)
        self._enqueue(request)

    def pause(self, policy: str | None, mode: PauseMode, sleep: bool = False) -> list[Request]:
        """Returns the requests that it affects."""
        self.pauses[policy] = Pause(
            mode, next(self._counter), sleep or (self.asleep and not policy)
        )
        requests = [
            request for request in self.requests if policy in (None, request.version.policy)
        ]
        for request in requests:
            if mode == "abort" and request.sampling:  # a scoring has no partial result: it is kept
                self.end(request, "abort")
            elif mode != "wait":
                self._preempt(request, None)
            self._enqueue(request)
        return requests

    @property
    def asleep(self) -> bool:
        return None in self.pauses and self.pauses[None].asleep

    def resume(self, policy: str | None, *, alone: bool = False) -> None:
        """Resuming the graph resumes each policy too, unless it is to be resumed `alone`."""
        lifted = set(self.pauses) if policy is None and not alone else {policy}
        self.pauses = {name: pause for name, pause in self.pauses.items() if name not in lifted}
        for request in list(self.parked):
            self._enqueue(request)

    def is_paused(self, request: Request) -> bool:
        pauses = (self.pauses.get(None), self.pauses.get(request.version.policy))
        paused = any(p and (p.mode != "wait" or request.order > p.order) for p in pauses)
        return paused or request.awaits_version or self.holds(request)

    def has_pause(self, policy: str) -> bool:
        return None in self.pauses or policy in self.pauses

    def reconsider(self, request: Request) -> None:
        """After a change to `holds`."""
        if self.is_paused(request):
            self._preempt(request, None)
        self._enqueue(request)

    def _count_ready(self) -> list[ReplicaState]:
        ready = [replica for replica in self.replicas.values() if replica.tags]
        self._capacity = sum(replica.capacity for replica in ready)
        return ready

    def _rank(self, request: Request) -> tuple[float, ...]:
        """What has begun goes on, then come scouts, then the groups that are likely to run long."""
        if request.begun:
            return 0, 0, request.order
        return (
            1 if request.needs_length_probe else 2,
            -self.lengths.at_worst(request),
            request.order,
        )

    def _worth_a_length_probe(self, request: Request) -> bool:
        options, size = request.options, len(request.waiting)
        if not (request.sampling and isinstance(options, Options)) or size < 4 or request.continued:
            return False
        if request.sampling.max_tokens < max(PROBED_TOKENS, len(request.prompt)):
            return False
        if self.lengths.knows(request) or options.first or options.deadline_s:
            return False
        if not self.queue:
            self._count_ready()
        return self._capacity < self.unfinished <= min(size, PROBED_WAVES) * self._capacity

    def _home(
        self, request: Request, emptiest: ReplicaState, ready: list[ReplicaState], by_prefix: bool
    ) -> ReplicaState | None:
        """A replica that has the request's cache, if it has room too."""
        if request.crash_count or len(ready) == 1:
            return None
        homes = (
            [replica for replica in ready if replica.id == request.prefers]
            if request.prefers
            else []
        )
        if not homes and by_prefix and (prefix := self._prefixes.longest(request)):
            if emptiest.connection_id in prefix.connection_ids:
                return None
            share = LEAD * self.unfinished / self._capacity
            lead = PRIVATE_LEAD if prefix.uses == len(request.waiting) == 1 else 0
            known = (
                self.replicas[connection_id]
                for connection_id in prefix.connection_ids & self.replicas.keys()
            )
            homes = [
                replica
                for replica in known
                if len(replica.samples) < share * replica.capacity + lead
            ]
        homes = [replica for replica in homes if replica.fill < 1 and replica.can_run(request)]
        return min(homes, key=lambda replica: (replica.fill, replica.connection_id), default=None)

    def _welcomes(self, host: ReplicaState, request: Request) -> bool:
        """Whether a move can still be made, now that its sample is back."""
        suited = host.can_run(request) and len(host.samples) + 1 <= 1.5 * host.capacity
        return suited and not (request.crash_count or self.is_paused(request))

    def _learn(self, sample: SampleState, last: Rollout) -> None:
        request, before = sample.request, sample.rollout.token_ids
        self.lengths.note(request, len(before) + len(last.token_ids))
        if (
            request.sampling and len(request.samples) == 1 and len(self.replicas) > 1
        ):  # it may be a turn
            self._prefixes.note(
                request, request.prompt + before + last.token_ids, sample.connection_id
            )

    def _enqueue(self, request: Request) -> None:
        self.parked.pop(request, None)
        if request.waiting and not self.is_paused(request):
            self.queue.put(request)
            return
        self.queue.remove(request)
        if request.waiting:
            self.parked[request] = None

    def _place(self, request: Request, chosen: list[SampleState], replica: ReplicaState) -> None:
        samples = {next(self._counter): sample for sample in chosen}
        for attempt_id, sample in samples.items():
            sample.attempt_id, sample.connection_id, sample.version = (
                attempt_id,
                replica.connection_id,
                request.version.number,
            )
        request.waiting = [sample for sample in request.waiting if sample.attempt_id is None]
        replica.samples.update(samples)
        replica.commands.work.append(request.work(samples))
        self._running[request.version.policy] += len(samples)
        if len(self.replicas) > 1:
            self._prefixes.note(request, request.prompt, replica.connection_id)
        self._enqueue(request)

    def _unplace(self, sample: SampleState) -> None:
        assert sample.attempt_id is not None
        del self.replicas[sample.connection_id].samples[sample.attempt_id]
        sample.attempt_id = sample.bound_for = sample.heard_at = None
        policy = sample.request.version.policy
        self._running[policy] -= 1
        if not self._running[policy]:
            del self._running[policy]

    def _preempt(self, request: Request, ending: FinishReason | None) -> None:
        for sample in request.samples:
            if sample.attempt_id is not None and not sample.ending:
                sample.ending = ending
                self.replicas[sample.connection_id].commands.preempt.append(sample.attempt_id)

    def _take_back(self, sample: SampleState) -> None:
        if sample.ending:
            self._finish(sample, sample.ending, None)
        else:
            sample.request.waiting.append(sample)
            sample.request.begun = True
            self._prepare_to_continue(sample)

    def _prepare_to_continue(self, sample: SampleState) -> None:
        request = sample.request
        if not sample.rollout.token_ids:
            return
        if request.resume_targets:
            request.targets = request.resume_targets
        elif sample.given or request.caller.stream:
            request.waiting.remove(sample)
            self._finish(sample, "error", "no pool can carry its penalties or its constraint on")
        else:  # nobody has seen its tokens, so it can start again
            sample.rollout, sample.held_text = Rollout(), ""

    def _end_waiting(self, request: Request, reason: FinishReason, error: str | None) -> None:
        waiting, request.waiting = request.waiting, []
        self._enqueue(request)
        for sample in waiting:
            self._finish(sample, reason, error)

    def _finish(self, sample: SampleState, reason: FinishReason, error: str | None) -> None:
        error = error if reason == "error" else None
        self._gain(sample, Rollout(text=sample.held_text, finish_reason=reason, error=error))

    def _gain(self, sample: SampleState, gained: Rollout) -> None:
        request = sample.request
        extend(sample.rollout, gained)
        request.caller.gained(sample, gained)
        if gained.finish_reason:
            self.unfinished -= 1
            request.unfinished -= 1
            request.completed += gained.finish_reason in ("stop", "length")
            if not request.unfinished:
                self._close(request)

    def _close(self, request: Request) -> None:
        del self.requests[request]
        request.caller.finished(request)
