"""One caller's open call: collects what its requests produce, until the caller reads it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from deployments.router.account import Account
from deployments.router.leases import Leases
from deployments.router.request import GenerateSpec, Request, SampleState, ScoreSpec
from rollgraph.errors import RollgraphError
from rollgraph.protocol.wire import Accepted, Delta, Failure, Update
from rollgraph.transport.streams import link_broke
from rollgraph.types import Group, Rollout, Score


@dataclass(eq=False)
class Call:
    """Owns a call's unfinished requests, their leases, and the news that is yet to be read."""

    leases: Leases
    account: Account
    on_finish: Callable[[Request, bool], None]  # also told whether the caller gets the result
    stream: bool = False
    independent: bool = False  # each prompt fails alone
    relayed: bool = False  # its caller outlives the ingress, which may die with a group in hand
    names: list[str] = field(default_factory=list)  # by which others may abort it

    def __post_init__(self) -> None:
        self.began = time.monotonic()
        self.requests: dict[int, Request] = {}  # by index
        self.scores: dict[int, Score] = {}
        self.deadlines: list[asyncio.Task[None]] = []
        self.gone = False  # the caller has left, or has sent the call again
        self._update = Update()
        self._failure: RollgraphError | None = None
        self._has_tokens = False
        self._news = asyncio.Event()
        self._news.set()  # the first update goes out even if it is empty

    def refuse(self, index: int, error: RollgraphError, is_one_of_many: bool = False) -> None:
        """Raises for the whole call, unless its prompts are independent."""
        if not self.independent:
            raise (
                type(error)(f"prompts[{index}]: {error}", error.param) if is_one_of_many else error
            )
        self.account.failed(error)
        self._update.failures[index] = Failure.of(error)
        self._news.set()

    def accepted(self, request: Request) -> None:
        """A request that waits at the gate is accepted a second time, when it has its version."""
        spec = request.spec
        self.requests[spec.index] = request
        self._has_tokens |= _has_tokens(request)
        if self.relayed and _keeps_version(request):
            self.leases.share(request, self)
        if isinstance(spec, GenerateSpec):
            version = request.version.number if request.has_version else None
            prompt = spec.prompt if self.stream else None
            mode = spec.sampling.logprobs_mode
            self._update.accepted.append(Accepted(spec.index, version, spec.repeat, mode, prompt))
        self._news.set()

    def progressed(self, sample: SampleState, delta: Rollout) -> None:
        self._has_tokens |= bool(delta.token_ids)
        if self.stream and not sample.request.failure:
            if delta.finish_reason:
                delta = _with_turn(delta, sample)
            self._update.deltas.append(Delta(sample.request.spec.index, sample.number, delta))
            self._news.set()

    def finished(self, request: Request) -> None:
        spec = request.spec
        del self.requests[spec.index]
        self.on_finish(request, not self.gone)
        self.leases.release(request)
        self._news.set()
        if isinstance(spec, GenerateSpec):
            group = self._group(request, spec)
            self.account.group_ended(request, spec, group)
            if not self.gone:
                self._deliver(request, group)
        elif not self.gone:
            self._add_score(request)
        # The samples point back at their request. This frees both without the collector.
        request.samples = []
        request.last_to_end = None

    async def next_update(self) -> Update | None:
        """All the news since the last update, or None once there will be no more."""
        if not self.requests and not self._news.is_set():
            return None
        await self._news.wait()
        self._news.clear()
        if self._failure:
            raise self._failure
        update, self._update = self._update, Update()
        return update

    def close(self) -> None:
        """If only the link broke, the caller will be back for the versions that it was given."""
        if link_broke():
            for request in filter(_keeps_version, self.requests.values()):
                self.leases.share(request, self)
        self.leases.release_call(self)
        for deadline in self.deadlines:
            deadline.cancel()

    def _deliver(self, request: Request, group: Group) -> None:
        """An error is raised only where that costs the caller no tokens."""
        if request.failure and self.independent and not _has_tokens(request):
            self.refuse(group.index, request.failure)
        elif request.failure and not self.independent and (self.stream or not self._has_tokens):
            self._failure = request.failure
        else:
            self._update.groups.append(group)

    def _group(self, request: Request, spec: GenerateSpec) -> Group:
        mode = spec.sampling.logprobs_mode
        return Group(
            index=spec.index,
            prompt_token_ids=spec.prompt,
            rollouts=[
                _with_turn(_with_empty_lists(sample.rollout, spec), sample)
                for sample in request.samples
            ],
            policy=request.version.policy,
            options={**spec.options.model_dump(), "logprobs_mode": mode},
            logprobs_mode=mode,
            repeat=spec.repeat,
            image_layout=spec.image_layout,
            timings=self.account.timings(request),
        )

    def _add_score(self, request: Request) -> None:
        index = request.spec.index
        rollout = _with_empty_lists(request.samples[0].rollout, request.spec)
        if rollout.error:
            self._failure = request.failure or RollgraphError(
                f"sequences[{index}]: {rollout.error}"
            )
        self.scores[index] = Score(
            logprobs=rollout.logprobs,
            version=request.version.number,
            top_token_ids=rollout.top_token_ids,
            top_logprobs=rollout.top_logprobs,
            ranks=rollout.ranks,
        )


def _has_tokens(request: Request) -> bool:
    return any(sample.rollout.token_ids for sample in request.samples)


def _keeps_version(request: Request) -> bool:
    return request.has_version and not request.follows_updates


def _with_turn(rollout: Rollout, sample: SampleState) -> Rollout:
    """`rollout` is the sample's, or the last part of it."""
    spec = sample.request.spec
    plan = spec.turn if isinstance(spec, GenerateSpec) else None
    return replace(rollout, turn=plan.turn(sample.number, sample.rollout)) if plan else rollout


def _with_empty_lists(rollout: Rollout, spec: GenerateSpec | ScoreSpec) -> Rollout:
    """A rollout with no tokens still has the lists that were asked for."""
    if rollout.token_ids:
        return rollout
    if spec.options.top_logprobs:
        rollout = replace(rollout, top_token_ids=[], top_logprobs=[], ranks=[])
    if isinstance(spec, GenerateSpec) and spec.sampling.mask:
        rollout = replace(rollout, sampling_mask=[])
    if isinstance(spec, GenerateSpec) and spec.sampling.routed_experts:
        rollout = replace(rollout, routed_experts=spec.empty_routing)
    if isinstance(spec, GenerateSpec) and spec.options.decoding:
        rollout = replace(rollout, forced=[])
    return rollout
