"""Turns an engine's tokens into the progress that a replica reports, and says when that is due."""

import math
import threading
import time
from collections.abc import Set

from tokenizers import Tokenizer

from deployments.backends.base import Generation, Result, SampleError
from deployments.detokenizer import Detokenizer
from deployments.protocol import Assignment, Progress
from deployments.replica.sample_output import Job, SampleOutput
from weights.adapter import VersionKey

QUIET_S = 1.4  # how long tokens that nobody waits for are kept out of reports


class OutputProcessor:
    """Owns the unfinished samples, and their progress since the last report.

    Another thread may call `take`, `unsent_s` and `loading_share`.
    """

    def __init__(self, tokenizer: Tokenizer, max_sequences: float = math.inf) -> None:
        self._tokenizer = tokenizer
        self._max_sequences = max_sequences
        self._live: dict[int, SampleOutput] = {}
        self._unsent: dict[int, SampleOutput] = {}
        self._unsent_ends = 0
        self._lock = threading.RLock()
        self.live_ids: Set[int] = self._live.keys()  # a view, so it is always current
        self.urgent = False  # someone is waiting for what is unsent

    def __len__(self) -> int:
        return len(self._live)

    def versions(self) -> set[VersionKey]:
        return {output.job.assignment.task.version for output in self._live.values()}

    def open(self, assignment: Assignment, loading: bool = False) -> None:
        """If it is `loading`, it waits for its adapter until `note_loaded`."""
        task, now = assignment.task, time.monotonic()
        job = Job(assignment, now, loaded_at=None if loading else now, live=len(task.ids))
        opened = {}
        if isinstance(task, Generation) and assignment.rules:
            for sample in task.samples:
                text = Detokenizer(self._tokenizer, task.prompt, assignment.rules)
                text.extend(sample.token_ids)
                opened[sample.id] = SampleOutput(sample.id, job, text, len(sample.token_ids))
        else:
            opened[task.ids[0]] = SampleOutput(task.ids[0], job, None, 0)
        with self._lock:
            self._live.update(opened)
            self.urgent |= loading or self._has_unreported_room()

    def note_loaded(self, version: VersionKey) -> None:
        now = time.monotonic()
        for job in (output.job for output in self._live.values()):
            if job.loaded_at is None and job.assignment.task.version == version:
                job.loaded_at = now

    def loading_share(self) -> float:
        """The share of the samples that wait for an adapter."""
        with self._lock:
            loading = sum(output.job.loaded_at is None for output in self._live.values())
            return loading and loading / len(self._live)

    def record(self, results: list[Result]) -> set[int]:
        """Note a step's results. Returns the ids that the engine must drop."""
        ended: set[int] = set()
        surplus: set[int] = set()
        now = time.monotonic()
        with self._lock:
            for result in results:
                if (output := self._live.get(result.id)) is None:
                    continue
                if isinstance(result, SampleError):  # the router may find a replica that can do it
                    ended |= self.hand_back({result.id}, result.message)
                    continue
                if output.unsent_since is None:
                    if not output.reported:
                        output.note_start(result.prefill, now, has_token=True)
                    self._note_unsent(result.id, output, now)
                if output.add(result):
                    ended.add(result.id)
                    surplus.update(self._finish(result.id, output))
            return ended | self.hand_back(surplus) if surplus else ended

    def hand_back(
        self, ids: Set[int], fault: str | None = None, unloadable: VersionKey | None = None
    ) -> set[int]:
        """Return samples to the router unfinished. Returns those of `ids` that were live."""
        now = time.monotonic()
        with self._lock:
            returned = self._live.keys() & ids
            for id in returned:
                output = self._live.pop(id)
                output.job.live -= 1
                if output.unsent_since is None:
                    if not output.reported:
                        output.note_start(None, now, has_token=False)
                    self._note_unsent(id, output, now)
                output.progress.returned = True
                output.progress.fault = fault
                output.progress.unloadable = unloadable
                self.urgent = True
            return returned

    def take(self) -> list[Progress]:
        """What is worth sending. One rollout's end does not report all the others' few tokens."""
        with self._lock:
            now = time.monotonic()
            self.urgent = False
            self._unsent_ends = 0
            due = [id for id, output in self._unsent.items() if self._is_due(id, output, now)]
            return [self._unsent.pop(id).take(now) for id in due]

    def unsent_s(self) -> float:
        """The age of the oldest progress that has not been taken."""
        with self._lock:
            oldest = next(iter(self._unsent.values()), None)
            return time.monotonic() - oldest.unsent_since if oldest and oldest.unsent_since else 0.0

    def _is_due(self, id: int, output: SampleOutput, now: float) -> bool:
        can_wait = id in self._live and output.reported and not output.job.assignment.stream
        return not can_wait or now - (output.unsent_since or 0.0) >= QUIET_S

    def _note_unsent(self, id: int, output: SampleOutput, now: float) -> None:
        output.unsent_since = now
        self._unsent[id] = output
        self.urgent |= output.job.assignment.stream

    def _finish(self, id: int, output: SampleOutput) -> list[int]:
        """Returns the ids of its job, if that now has enough.

        A report costs the router as much as thousands of tokens do. A caller gets whole groups, so
        one sample's end can wait for the next report, unless the router would act on it.
        """
        del self._live[id]
        self._unsent_ends += 1
        job = output.job
        job.live -= 1
        job.finished += output.progress.delta.finish_reason != "error"
        enough = job.assignment.enough
        self.urgent |= not job.live or bool(enough) or self._has_unreported_room()
        return job.assignment.task.ids if job.finished == enough else []

    def _has_unreported_room(self) -> bool:
        """Whether the router takes the replica to be full, and it is not."""
        return len(self._live) < self._max_sequences <= len(self._live) + self._unsent_ends
