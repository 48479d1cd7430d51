"""Hands work to replicas late, and takes it back. It has no Ray, so it can be simulated.

An unfinished sample is its request plus the tokens reported so far. Failover, draining, pausing and
switching versions are all the same move: the sample goes back to the queue and continues.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from deployments.protocol import Progress
from deployments.router.request import GenerateSpec, Request, SampleState, Stage
from deployments.router.scheduling.gate import Gate, Hold, Reason
from deployments.router.scheduling.placement import Placement
from deployments.router.scheduling.queue import FairQueue
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.results import Results
from deployments.router.scheduling.timekeeper import Timekeeper
from deployments.router.stopwatch import Lap
from rollgraph.errors import RollgraphError
from rollgraph.types import FinishReason, PauseMode, Rollout, Span
from weights.adapter import CONFIGURED, Base, VersionKey

MAX_CRASHES = 4
MAX_HOST_FILL = 1.5  # of its capacity: a replica that is fuller takes in no moved sample


class Scheduler:
    """Owns where each unfinished sample is: in the queue, held at the gate, or on a replica."""

    def __init__(
        self, names_versions: bool = True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """The `clock` is read for timings only. No decision depends on it."""
        self.clock = clock
        self.names_versions = names_versions
        self.replicas: dict[str, ReplicaState] = {}  # by connection id
        self.gate = Gate()
        self.timekeeper = Timekeeper(self.replicas, clock())
        self.placement = Placement(self.replicas)
        self.queue = FairQueue(self.placement.rank)
        self.moves = 0
        self.held: dict[Request, None] = {}  # those that have samples waiting at the gate
        self._results = Results()
        self.requests: Collection[Request] = self._results.requests.keys()  # a live view
        self._running: Counter[str] = Counter()  # samples on replicas, by policy
        self._counter = itertools.count(time.time_ns())  # above an earlier router's numbers

    @property
    def unfinished(self) -> int:
        return self._results.unfinished

    @property
    def waiting(self) -> int:
        """How many samples are queued or held."""
        return self.unfinished - self._running.total()

    def is_idle(self, policy: str | None = None) -> bool:
        """Whether all the work of `policy`, or of every policy, has ended or is held."""
        busy = {*self._running, *(lane.version.policy for lane in self.queue.samples)}
        return not busy if policy is None else policy not in busy

    def add_replica(self, replica: ReplicaState) -> None:
        self.replicas[replica.connection_id] = replica

    def remove_replica(self, replica: ReplicaState) -> None:
        """Only once it has been vacated."""
        del self.replicas[replica.connection_id]

    # A request's usual way: it is submitted, assigned, and reported on until it ends.

    def submit(self, request: Request, cached: list[Rollout] | None = None) -> None:
        """With `cached` rollouts, the request ends with them at once."""
        request.order = next(self._counter)
        request.stopwatch.submitted_at = self.clock()
        self._results.open(request)
        if cached:
            waiting, request.waiting = request.waiting, []
            for sample, rollout in zip(waiting, cached, strict=True):
                self._results.add(sample, rollout)
            return
        if self.placement.wants_length_probe(request, self.queue, self.unfinished):
            request.stage = Stage.NEEDS_LENGTH_PROBE
        for sample in list(request.waiting):
            self._prepare_to_continue(sample)
        self._end_or_enqueue(request)

    def assign(self) -> None:
        if self.queue:
            for choice in self.placement.choose(self.queue, self._running, self.unfinished):
                self._place(choice.request, choice.samples, choice.replica)
        self.timekeeper.review(self.queue.samples, self.clock())

    def report(self, replica: ReplicaState, reports: Iterable[Progress]) -> None:
        now = self.clock()
        touched: dict[Request, None] = {}
        for progress in reports:
            if (sample := replica.samples.get(progress.id)) is None:
                continue
            sample.request.stopwatch.progressed(sample.laps[-1], progress, now)
            delta = progress.delta
            if delta.token_ids and self.names_versions:
                start = len(sample.rollout.token_ids)
                end = start + len(delta.token_ids)
                delta.weight_versions = [Span(sample.version, start, end, replica.id)]
            sample.held_text = progress.held_text
            if not (delta.finish_reason or progress.returned):
                self._results.add(sample, delta)
                continue
            if delta.finish_reason in ("stop", "length"):
                self.placement.note_completed(sample, delta.token_ids)
            host = self.replicas.get(sample.bound_for or "")
            self._unplace(sample)
            touched[sample.request] = None
            self._results.add(sample, delta)
            if progress.returned:
                self._take_back(sample)
                if host and self._can_move(sample, host):
                    self._place(sample.request, [sample], host)
        for request in touched:
            self._end_or_enqueue(request)

    # The ways to interrupt it.

    def end(self, request: Request, reason: FinishReason) -> None:
        """End a request early, once its replicas have handed back their last tokens."""
        self._preempt(request, reason)
        self._end_waiting(request, reason)

    def cut(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        """End a request now, with the tokens that have been reported."""
        self._preempt(request, reason)
        for sample in request.samples:
            if sample.attempt_id is not None:
                self._unplace(sample)
                self._results.finish(sample, sample.ending or reason, error)
        self._end_waiting(request, reason, error)

    def fail(self, request: Request, error: RollgraphError) -> None:
        """End a request that cannot be run. Its caller gets `error`, if that loses no tokens."""
        request.failure = error
        self.cut(request, "error", str(error))

    def switch(self, request: Request, version: VersionKey, base: Base = CONFIGURED) -> None:
        """Go on under `version`."""
        request.version = version
        request.base = base
        self._preempt(request)
        self._enqueue(request)

    def move(self, sample: SampleState, host: ReplicaState) -> None:
        """Take a running sample back, to go on at `host`."""
        assert sample.attempt_id is not None
        sample.bound_for = host.connection_id
        sample.moved_at = len(sample.rollout.token_ids)
        self.replicas[sample.connection_id].commands.preempt.append(sample.attempt_id)
        self.moves += 1

    def vacate(self, replica: ReplicaState, cause: str | None = None) -> None:
        """Take all of a replica's work back. With a `cause`, that work may have killed it."""
        if is_lost := bool(cause and replica.ready):
            self.timekeeper.note_loss(replica, self.clock())
        replica.tags = frozenset()
        replica.commands.assignments = []
        for request in self.requests:
            if replica.id in request.detour:  # or it could be left with nowhere to go
                request.detour = frozenset()
                self._enqueue(request)
        samples = list(replica.samples.values())
        for sample in samples:
            sample.laps[-1].lost = is_lost
            self._unplace(sample)
            self._take_back(sample)
        for request in dict.fromkeys(sample.request for sample in samples):
            request.crash_count += cause is not None
            if request.crash_count >= MAX_CRASHES:
                error = f"{request.crash_count} replicas were lost running it; last: {cause}"
                self.cut(request, "error", error)
            self._enqueue(request)

    def hold(self, reason: Reason, policy: str | None, mode: PauseMode) -> Hold:
        """Close the gate to `policy`, and do with its accepted work as `mode` says."""
        hold = Hold(reason, policy, mode, order=next(self._counter))
        self.gate.close(hold)
        for request in list(filter(hold.stops, self.requests)):
            if mode == "abort" and isinstance(request.spec, GenerateSpec):
                self.end(request, "abort")
            else:  # a scoring has no partial result, so it is kept even by `abort`
                self._preempt(request)
                self._enqueue(request)
        return hold

    def lift(self, which: Callable[[Hold], bool]) -> None:
        self.gate.open(which)
        for request in list(self.held):
            self._enqueue(request)

    # The moves that all of these are made of.

    def _end_or_enqueue(self, request: Request) -> None:
        if request.has_enough:
            self.end(request, "abort")
        self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        """Put the request where its waiting samples now belong: queue, gate or nowhere."""
        self.held.pop(request, None)
        self.queue.remove(request)
        meter = None
        if request.waiting and self.gate.stops(request):
            self.held[request] = None
            meter = self.timekeeper.paused
        elif request.waiting:
            self.queue.put(request)
            meter = self.timekeeper.meter(request)
        request.stopwatch.wait_on(meter, self.clock())

    def _place(self, request: Request, samples: list[SampleState], replica: ReplicaState) -> None:
        attempts = {next(self._counter): sample for sample in samples}
        stint = request.stopwatch.placed(replica.id, len(samples), self.clock())
        for attempt_id, sample in attempts.items():
            sample.laps.append(Lap(stint, stint.placed_at))
            sample.attempt_id = attempt_id
            sample.connection_id = replica.connection_id
            sample.version = request.version.number
        request.waiting = [sample for sample in request.waiting if sample.attempt_id is None]
        request.stage = Stage.NEW if request.stage is Stage.NEEDS_LENGTH_PROBE else Stage.BEGUN
        replica.samples.update(attempts)
        replica.commands.assignments.append(request.assignment(attempts))
        self._running[request.version.policy] += len(attempts)
        self.placement.note_placed(request, replica)
        self._enqueue(request)

    def _unplace(self, sample: SampleState) -> None:
        assert sample.attempt_id is not None
        del self.replicas[sample.connection_id].samples[sample.attempt_id]
        sample.attempt_id = sample.bound_for = sample.heard_at = None
        policy = sample.request.version.policy
        self._running[policy] -= 1
        if not self._running[policy]:
            del self._running[policy]

    def _preempt(self, request: Request, ending: FinishReason | None = None) -> None:
        """Ask replicas to hand the request's samples back. With an `ending`, they then end."""
        for sample in request.samples:
            if sample.attempt_id is not None and not sample.ending:
                sample.ending = ending
                self.replicas[sample.connection_id].commands.preempt.append(sample.attempt_id)

    def _take_back(self, sample: SampleState) -> None:
        if sample.ending:
            self._results.finish(sample, sample.ending)
        else:
            sample.request.stopwatch.returned(sample.laps[-1], self.clock())
            sample.request.waiting.append(sample)
            sample.request.stage = Stage.BEGUN
            self._prepare_to_continue(sample)

    def _prepare_to_continue(self, sample: SampleState) -> None:
        request = sample.request
        if not sample.rollout.token_ids:
            return
        if request.spec.resumable_tags:
            request.resumes = True
        elif sample.given or request.caller.stream:
            request.waiting.remove(sample)
            error = "no pool can carry its penalties or its constraint on"
            self._results.finish(sample, "error", error)
        else:  # nobody has seen its tokens, so it can start again
            sample.rollout = Rollout()
            sample.held_text = ""

    def _can_move(self, sample: SampleState, host: ReplicaState) -> bool:
        """Whether a move can still be made, now that its sample is back."""
        request = sample.request
        if sample not in request.waiting or request.crash_count or self.gate.stops(request):
            return False
        return host.can_run(request) and len(host.samples) + 1 <= MAX_HOST_FILL * host.capacity

    def _end_waiting(
        self, request: Request, reason: FinishReason, error: str | None = None
    ) -> None:
        waiting, request.waiting = request.waiting, []
        self._enqueue(request)
        for sample in waiting:
            self._results.finish(sample, reason, error)
