"""The queue: by priority, then fairly among policies, then among calls in turn."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from deployments.router.jobs import Caller, Job

SUSPECT_STRIKES = 2


class Lane(NamedTuple):
    """Jobs that are alike in all that decides where and when they may run."""

    priority: int
    policy: str
    targets: frozenset[str]
    suspect: bool


class FairQueue:
    def __init__(self) -> None:
        self._lanes: OrderedDict[Lane, OrderedDict[Caller, OrderedDict[Job, None]]] = OrderedDict()
        self._places: dict[Job, tuple[Lane, int]] = {}
        self.units: Counter[Lane] = Counter()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._places))

    def put(self, job: Job, *, front: bool = False) -> None:
        """Add `job`, or take note that its waiting units or its lane have changed."""
        self.remove(job)
        suspect = job.strikes >= SUSPECT_STRIKES
        lane = Lane(job.options.priority, job.version.policy, job.targets, suspect)
        jobs = self._lanes.setdefault(lane, OrderedDict()).setdefault(job.caller, OrderedDict())
        jobs[job] = None
        if front:
            jobs.move_to_end(job, last=False)
        self._places[job] = lane, len(job.waiting)
        self.units[lane] += len(job.waiting)

    def remove(self, job: Job) -> None:
        if job not in self._places:
            return
        lane, count = self._places.pop(job)
        calls = self._lanes[lane]
        del calls[job.caller][job]
        self.units[lane] -= count
        if not calls[job.caller]:
            del calls[job.caller]
        if not calls:
            del self._lanes[lane], self.units[lane]

    def pop(self, accepts: Callable[[Lane], bool], running: Counter[str]) -> Job | None:
        """The next job in an accepted lane. `running` counts each policy's placed units."""
        lanes = [lane for lane in self._lanes if accepts(lane)]
        if not lanes:
            return None
        lane = min(lanes, key=lambda lane: (lane.priority, running[lane.policy]))
        caller, jobs = next(iter(self._lanes[lane].items()))
        self._lanes.move_to_end(lane)
        self._lanes[lane].move_to_end(caller)
        job = next(iter(jobs))
        self.remove(job)
        return job

    def jobs_in(self, lane: Lane) -> list[Job]:
        return [job for jobs in self._lanes[lane].values() for job in jobs]
