"""The account of one call's time: each group's timings, and at its end a summary and a timeline."""

import time
import uuid
from collections.abc import Callable
from typing import ParamSpec

from deployments.router.observer import Observer
from deployments.router.request import GenerateSpec, Request
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.stopwatch import Stopwatch
from deployments.router.timeline import timeline
from rollgraph.errors import RollgraphError
from rollgraph.process.log import get_logger
from rollgraph.protocol.summary import CallRecord, Tally
from rollgraph.timings import Timings
from rollgraph.types import Group
from weights.adapter import VersionKey

MAX_VERSIONS = 16  # that the record of a call names

P = ParamSpec("P")

logger = get_logger()


class Account:
    """Owns what is kept of a call's ended groups, and is the one that talks to the observer."""

    def __init__(
        self, scheduler: Scheduler, observer: Observer | None, resent_s: float = 0.0
    ) -> None:
        """`resent_s` is how old the call already is, if this is not its first send."""
        self._id = uuid.uuid4().hex[:16]  # The caller's own id could be any text.
        self._clock = scheduler.clock
        self._timekeeper = scheduler.timekeeper
        self._observer = observer
        self._resent_s = resent_s
        self._origin = self._clock() - resent_s
        self._began = self._timekeeper.moment(self._clock(), time.time() - resent_s)
        self._tally = Tally()
        self._stopwatches: list[Stopwatch] = []
        self._versions: set[VersionKey] = set()

    def timings(self, request: Request) -> Timings:
        """Of a request that has ended just now."""
        now = self._clock()
        stopwatch, last = request.stopwatch, request.last_to_end or request.samples[0]
        cached = stopwatch.cached_tokens
        return Timings(
            **stopwatch.seconds(last.laps, now),
            admission_s=stopwatch.submitted_at - self._origin - self._resent_s,
            resent_s=self._resent_s,
            tokens=len(last.rollout.token_ids),
            cached_tokens=cached and min(cached, len(request.spec.prompt)),
            began=self._began,
            ended=self._timekeeper.moment(now, self._began.at + (now - self._origin)),
        )

    def group_ended(self, request: Request, spec: GenerateSpec, group: Group) -> None:
        if self._observer:
            self._tally.add(group)
            self._stopwatches.append(request.stopwatch)
            if request.has_version:
                self._versions.add(request.version)
            _tell(self._observer.group_ended, self._id, spec, group, request.version)

    def failed(self, error: RollgraphError) -> None:
        if self._observer:
            _tell(self._observer.failed, error)

    def close(self) -> None:
        if self._observer and self._stopwatches:
            outages = self._timekeeper.outages(self._origin, self._clock())
            versions = sorted(self._versions)[:MAX_VERSIONS]
            record = CallRecord(
                id=self._id,
                summary=self._tally.summary(),
                versions=[(policy, number) for policy, number in versions],
                spans=timeline(self._stopwatches, outages, self._origin),
            )
            _tell(self._observer.call_ended, record)


def _tell(method: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
    """The record of a run is worth less than any rollout."""
    try:
        method(*args, **kwargs)
    except Exception:
        logger.exception("the record of the run has missed something")
