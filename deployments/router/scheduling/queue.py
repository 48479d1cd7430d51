"""The queue: by priority, then fairly among policies, then among calls in turn, then by rank."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from deployments.router.request import Caller, Request
from weights.adapter import VersionKey

SUSPECT_CRASHES = 2

Rank = Callable[[Request], tuple[float, ...]]
"""Lower goes first, and no two jobs tie. A job's rank may rise while it waits."""


class Lane(NamedTuple):
    """Jobs that are alike in all that decides where and when they may run."""

    priority: int
    version: VersionKey
    targets: frozenset[str]
    suspect: bool
    base: int


class _Line:
    """One call's jobs in one lane. The heap also has entries that are out of date."""

    def __init__(self) -> None:
        self.ranks: dict[Request, tuple[float, ...]] = {}
        self._heap: list[tuple[tuple[float, ...], Request]] = []

    def put(self, job: Request, rank: tuple[float, ...]) -> None:
        self.ranks[job] = rank
        heapq.heappush(self._heap, (rank, job))

    def first(self, rank: Rank) -> Request:
        while True:
            then, job = self._heap[0]
            if self.ranks.get(job) == then == (now := rank(job)):
                return job
            heapq.heappop(self._heap)
            if self.ranks.get(job) == then:
                self.put(job, now)


class FairQueue:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lanes: OrderedDict[Lane, OrderedDict[Caller, _Line]] = OrderedDict()
        self._places: dict[Request, tuple[Lane, int]] = {}
        self.units: Counter[Lane] = Counter()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._places))

    def put(self, job: Request) -> None:
        """Add `job`, or take note that its waiting units, its lane or its rank have changed."""
        self.remove(job)
        suspect = job.crash_count >= SUSPECT_CRASHES
        lane = Lane(job.options.priority, job.version, job.wanted, suspect, job.base)
        calls = self._lanes.setdefault(lane, OrderedDict())
        calls.setdefault(job.caller, _Line()).put(job, self._rank(job))
        self._places[job] = lane, len(job.waiting)
        self.units[lane] += len(job.waiting)

    def remove(self, job: Request) -> None:
        if job not in self._places:
            return
        lane, count = self._places.pop(job)
        calls = self._lanes[lane]
        del calls[job.caller].ranks[job]
        self.units[lane] -= count
        if not calls[job.caller].ranks:
            del calls[job.caller]
        if not calls:
            del self._lanes[lane], self.units[lane]

    def pop(self, accepts: Callable[[Lane], bool], running: Counter[str]) -> Request | None:
        """The next job in an accepted lane. `running` counts each policy's placed units."""
        lanes = [lane for lane in self._lanes if accepts(lane)]
        if not lanes:
            return None
        lane = min(lanes, key=lambda lane: (lane.priority, running[lane.version.policy]))
        caller, line = next(iter(self._lanes[lane].items()))
        self._lanes.move_to_end(lane)
        self._lanes[lane].move_to_end(caller)
        self.remove(job := line.first(self._rank))
        return job

    def jobs_in(self, lane: Lane) -> list[Request]:
        return [job for line in self._lanes[lane].values() for job in line.ranks]
