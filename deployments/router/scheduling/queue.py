"""The queue: by priority, then fairly among policies, then among calls in turn, then by rank."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from deployments.router.request import Caller, Request, Tags
from weights.adapter import Base, VersionKey

SUSPECT_CRASHES = 2

Rank = Callable[[Request], tuple[float, ...]]
"""Lower goes first, and no two requests tie. A request's rank may rise while it waits."""


class Lane(NamedTuple):
    """Requests that are alike in all that decides where and when they may run."""

    priority: int
    version: VersionKey
    eligible_tags: Tags
    suspect: bool  # they may be what makes replicas crash
    base: Base


class _Line:
    """One call's requests in one lane. The heap also has entries that are out of date."""

    def __init__(self) -> None:
        self.ranks: dict[Request, tuple[float, ...]] = {}
        self._heap: list[tuple[tuple[float, ...], Request]] = []

    def put(self, request: Request, rank: tuple[float, ...]) -> None:
        self.ranks[request] = rank
        heapq.heappush(self._heap, (rank, request))

    def first(self, rank: Rank) -> Request:
        while True:
            then, request = self._heap[0]
            if self.ranks.get(request) == then == (now := rank(request)):
                return request
            heapq.heappop(self._heap)
            if self.ranks.get(request) == then:
                self.put(request, now)


class FairQueue:
    """Owns the order of the requests that have samples ready to be placed."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lanes: OrderedDict[Lane, OrderedDict[Caller, _Line]] = OrderedDict()
        self._places: dict[Request, tuple[Lane, int]] = {}  # with the count of its samples
        self.samples: Counter[Lane] = Counter()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._places))

    def put(self, request: Request) -> None:
        """If a request's waiting samples or its lane change, it must be removed and put again."""
        suspect = request.crash_count >= SUSPECT_CRASHES
        priority = request.spec.options.priority
        lane = Lane(priority, request.version, request.eligible_tags, suspect, request.base)
        calls = self._lanes.setdefault(lane, OrderedDict())
        calls.setdefault(request.caller, _Line()).put(request, self._rank(request))
        self._places[request] = lane, len(request.waiting)
        self.samples[lane] += len(request.waiting)

    def remove(self, request: Request) -> None:
        if request not in self._places:
            return
        lane, count = self._places.pop(request)
        calls = self._lanes[lane]
        del calls[request.caller].ranks[request]
        self.samples[lane] -= count
        if not calls[request.caller].ranks:
            del calls[request.caller]
        if not calls:
            del self._lanes[lane], self.samples[lane]

    def pop(self, accepts: Callable[[Lane], bool], running: Mapping[str, int]) -> Request | None:
        """The next request in an accepted lane. `running` counts each policy's placed samples."""
        lanes = [lane for lane in self._lanes if accepts(lane)]
        if not lanes:
            return None
        lane = min(lanes, key=lambda lane: (lane.priority, running.get(lane.version.policy, 0)))
        caller, line = next(iter(self._lanes[lane].items()))
        self._lanes.move_to_end(lane)
        self._lanes[lane].move_to_end(caller)
        self.remove(request := line.first(self._rank))
        return request

    def requests_in(self, lane: Lane) -> list[Request]:
        return [request for line in self._lanes[lane].values() for request in line.ranks]
