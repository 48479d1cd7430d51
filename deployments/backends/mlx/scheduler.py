"""Decides which work runs, so that its caches stay within a budget of bytes.

Work starts in the order of its arrival, while there is room for it as it is now. Few rollouts reach
their `max_tokens`, so no room is kept for that. When the rows outgrow the budget, the youngest
waits, and goes on later from its tokens. One sequence always runs, whatever its size.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_lm.models.cache import LRUPromptCache

from deployments.backends.base import Generation, Result, Sample, Scoring, Task
from deployments.backends.mlx.adapters import Lora
from deployments.backends.mlx.budget import CacheSize
from deployments.backends.mlx.sampler import Row

# Work starts only if every row can then grow by this many tokens, or it would soon stop again.
HEADROOM = 256

Chunks = Iterator[list[Result]]
"""A prefill or a scoring, which computes one chunk each time that it is advanced."""


@dataclass(eq=False)
class Lane:
    """All that belongs to one version."""

    lora: Lora
    prompts: Any = field(default_factory=lambda: LRUPromptCache(max_size=256))
    generator: Any = None
    rows: dict[int, Row] = field(default_factory=dict)  # by the generator's uid
    jobs: deque["Job"] = field(default_factory=deque)  # They have room, and the first is under way.
    span: int = 0  # the positions that the batch has passed since it was last empty


@dataclass(eq=False)
class Job:
    """A scoring, or samples that start from the same tokens and so share a prefill."""

    lane: Lane
    task: Task
    ids: list[int]  # those that are still wanted
    length: int  # in tokens
    arrival: int
    covered: int = 0  # as in `Row`
    chunks: Chunks | None = None


class Scheduler:
    """Owns the work that waits for room."""

    def __init__(self, size: CacheSize, budget: int, max_sequences: int) -> None:
        self._size = size
        self._budget = budget
        self._max_sequences = max_sequences
        self._waiting: deque[Job] = deque()
        self._arrivals = itertools.count()

    def add(self, lane: Lane, task: Task) -> None:
        arrival = next(self._arrivals)
        if isinstance(task, Scoring):
            self._waiting.append(Job(lane, task, task.ids, len(task.token_ids), arrival))
            return
        fresh = [sample for sample in task.samples if not sample.token_ids]
        continued = [[sample] for sample in task.samples if sample.token_ids]
        for samples in filter(None, [fresh, *continued]):
            self._waiting.append(_prefill_job(lane, task, samples, arrival))

    def abort(self, lanes: list[Lane], ids: set[int]) -> None:
        self._waiting = _without(self._waiting, ids)
        for lane in lanes:
            lane.jobs = _without(lane.jobs, ids)

    def admit(self, lanes: list[Lane]) -> None:
        """Hand waiting work to its lanes. A group that is too large goes in parts."""
        while self._waiting:
            job = self._waiting[0]
            seats = sum(len(lane.rows) + sum(len(j.ids) for j in lane.jobs) for lane in lanes)
            if seats and seats + len(job.ids) > self._max_sequences:
                return
            others = sum(self._planned(lane, []) for lane in lanes if lane is not job.lane)
            for count in range(len(job.ids), 0, -1):
                part = replace(job, ids=job.ids[:count])
                if others + self._planned(job.lane, [part]) <= self._budget:
                    break
            else:
                if seats:
                    return
            job.lane.jobs.append(part)
            del job.ids[:count]
            if not job.ids:
                self._waiting.popleft()

    def overflow(self, lanes: list[Lane]) -> tuple[Lane, int] | None:
        """The row that must wait for the others to fit, as its lane and its uid."""
        used = sum(self._batch(lane, [row.length for row in lane.rows.values()]) for lane in lanes)
        if used <= self._budget:
            return None
        rows = [(lane, uid) for lane in lanes for uid in lane.rows]
        if len(rows) == 1:
            return None
        return max(rows, key=lambda found: (found[0].rows[found[1]].arrival, found[1]))

    def put_back(self, lane: Lane, row: Row) -> None:
        """Queue the rest of a row that has left its batch, ahead of all new work."""
        sample = Sample(row.id, row.seed, row.token_ids)
        job = _prefill_job(lane, row.task, [sample], row.arrival)
        job.covered = row.covered
        self._waiting.appendleft(job)

    def _planned(self, lane: Lane, more: list[Job]) -> int:
        """The bytes of a lane once all its jobs have begun. Scorings run one at a time."""
        lengths = [row.length + HEADROOM for row in lane.rows.values()]
        scoring = 0
        for job in (*lane.jobs, *more):
            if isinstance(job.task, Scoring):
                scoring = max(scoring, self._size.of_row(job.length))
            else:
                lengths += [job.length + HEADROOM] * len(job.ids)
        return scoring + self._batch(lane, lengths)

    def _batch(self, lane: Lane, lengths: list[int]) -> int:
        return len(lengths) * self._size.of_row(max(lengths, default=0), lane.span)


def _prefill_job(lane: Lane, task: Generation, samples: list[Sample], arrival: int) -> Job:
    own = replace(task, samples=samples)
    return Job(lane, own, own.ids, len(task.prompt) + len(samples[0].token_ids), arrival)


def _without(jobs: deque[Job], ids: set[int]) -> deque[Job]:
    for job in jobs:
        job.ids = [id for id in job.ids if id not in ids]
    return deque(job for job in jobs if job.ids)
