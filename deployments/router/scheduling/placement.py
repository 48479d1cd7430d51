"""The placement policy: which request starts first, how much of it, and on which replica."""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from deployments.router.request import GenerateSpec, Request, SampleState, Stage
from deployments.router.scheduling.lengths import LengthPredictor
from deployments.router.scheduling.prefixes import PrefixIndex
from deployments.router.scheduling.queue import FairQueue
from deployments.router.scheduling.replica_state import ReplicaState

PROBED_WAVES = 8  # enough known groups to end a step with short ones
PROBED_TOKENS = 256  # under this budget, order saves less than a probe's second prefill costs
LEAD = 1.25  # times its fair share: how full a replica may get for the sake of its cache
PRIVATE_LEAD = 8  # sequences more, for a prefix that nobody else wants


class Choice(NamedTuple):
    request: Request
    samples: list[SampleState]
    replica: ReplicaState


class Placement:
    """Owns what is known of rollouts' lengths and of replicas' caches. It only advises."""

    def __init__(self, replicas: Mapping[str, ReplicaState]) -> None:
        self.lengths = LengthPredictor()
        self._prefixes = PrefixIndex()
        self._replicas = replicas
        self._capacity = 0  # of the ready replicas, as last counted

    def rank(self, request: Request) -> tuple[float, ...]:
        """What has begun goes on, then come length probes, then the groups that may run longest."""
        length = 0 if request.stage is Stage.BEGUN else self.lengths.at_worst(request)
        return request.stage, -length, request.order

    def wants_length_probe(self, request: Request, queue: FairQueue, unfinished: int) -> bool:
        """Whether it pays to send one sample ahead: only if the replicas are overfilled."""
        spec, size = request.spec, len(request.waiting)
        if not isinstance(spec, GenerateSpec) or size < 4 or spec.continued:
            return False
        if spec.sampling.max_tokens < max(PROBED_TOKENS, len(spec.prompt)):
            return False
        if self.lengths.knows(request) or spec.options.first or spec.options.deadline_s:
            return False
        if not queue:  # otherwise `choose` keeps the count fresh
            self._count_ready()
        return self._capacity < unfinished <= min(size, PROBED_WAVES) * self._capacity

    def choose(
        self, queue: FairQueue, running: Mapping[str, int], unfinished: int
    ) -> Iterator[Choice]:
        """Fill the replicas, the emptiest first. None gets over one group beyond its capacity.

        Each choice must be carried out before the next is asked for.
        """
        ready = self._count_ready()
        heap = [(replica.fill, place) for place, replica in enumerate(ready) if replica.fill < 1]
        heapq.heapify(heap)
        split: set[Request] = set()  # their other parts must not follow the first for its cache
        while heap and queue:
            fill, place = heapq.heappop(heap)
            emptiest = ready[place]
            if fill == emptiest.fill:  # otherwise it has been given work for the sake of its cache
                groups = len(queue)
                if (request := queue.pop(emptiest.accepts, running)) is None:
                    continue
                size = 1 if request.stage is Stage.NEEDS_LENGTH_PROBE else len(request.waiting)
                part = size
                if not emptiest.samples and groups < len(ready):  # split, or others would idle
                    idle = sum(not other.samples and other.can_run(request) for other in ready)
                    part = math.ceil(size / math.ceil(idle / groups))
                if part < size:
                    split.add(request)
                if home := self._home(request, emptiest, ready, unfinished, request not in split):
                    yield Choice(request, request.waiting[: min(size, home.capacity)], home)
                else:
                    yield Choice(request, request.waiting[: min(part, emptiest.capacity)], emptiest)
            if emptiest.fill < 1:
                heapq.heappush(heap, (emptiest.fill, place))

    def note_placed(self, request: Request, replica: ReplicaState) -> None:
        if len(self._replicas) > 1:
            self._prefixes.note(request, request.spec.prompt, replica.connection_id)

    def note_completed(self, sample: SampleState, last_tokens: list[int]) -> None:
        request, earlier = sample.request, sample.rollout.token_ids
        self.lengths.note(request, len(earlier) + len(last_tokens))
        may_be_a_turn = isinstance(request.spec, GenerateSpec) and len(request.samples) == 1
        if may_be_a_turn and len(self._replicas) > 1:  # the next prompt would begin with all of it
            tokens = [*request.spec.prompt, *earlier, *last_tokens]
            self._prefixes.note(request, tokens, sample.connection_id)

    def _count_ready(self) -> list[ReplicaState]:
        ready = [replica for replica in self._replicas.values() if replica.ready]
        self._capacity = sum(replica.capacity for replica in ready)
        return ready

    def _home(
        self,
        request: Request,
        emptiest: ReplicaState,
        ready: list[ReplicaState],
        unfinished: int,
        by_prefix: bool,
    ) -> ReplicaState | None:
        """A replica that has the request's prompt in its cache, and has room too."""
        if request.crash_count or len(ready) == 1:
            return None
        homes = []
        if isinstance(request.spec, GenerateSpec) and request.spec.preferred_replica:
            homes = [replica for replica in ready if replica.id == request.spec.preferred_replica]
        if not homes and by_prefix and (prefix := self._prefixes.longest(request)):
            if emptiest.connection_id in prefix.connection_ids:
                return None
            share = LEAD * unfinished / self._capacity
            lead = PRIVATE_LEAD if prefix.uses == len(request.waiting) == 1 else 0
            known = [self._replicas[id] for id in prefix.connection_ids & self._replicas.keys()]
            homes = [home for home in known if len(home.samples) < share * home.capacity + lead]
        homes = [home for home in homes if home.fill < 1 and home.can_run(request)]
        return min(homes, key=lambda home: (home.fill, home.connection_id), default=None)
