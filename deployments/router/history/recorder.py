"""Makes the record of a run from what the router tells it, and answers questions about it."""

import asyncio
import time
from collections import defaultdict
from functools import partial

from tokenizers import Tokenizer

from deployments.router.fleet.meter import Meter
from deployments.router.history.calls import CallLog
from deployments.router.history.events import Events
from deployments.router.history.load import LoadSeries
from deployments.router.history.rollouts import Recording
from deployments.router.history.saver import Saver
from deployments.router.history.shelves import Shelves
from deployments.router.history.versions import VersionTable
from deployments.router.request import NO_VERSION, GenerateSpec
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.process.log import get_logger
from rollgraph.protocol.history import MAX_ROLLOUTS, History, RolloutsPage, RolloutsRequest
from rollgraph.protocol.summary import CallRecord
from rollgraph.protocol.wire import Disconnected
from rollgraph.transport.base import retrying
from rollgraph.types import Group, Rollout
from weights.adapter import VersionKey
from weights.api import Catalog
from weights.history.api import HistoryApi, StoredHistory, Written

BUSY_SAVE_S = 5.0  # the most history that a crash loses
IDLE_SAVE_S = 60.0  # An idle graph writes only that it is still there.

logger = get_logger()


class Recorder:
    """Owns the history and the recording. It is the service's `Observer`, and never waits there."""

    def __init__(self, settings: GraphSettings, weights: HistoryApi, meter: Meter) -> None:
        self._began_at = time.time()
        self._run = settings.run
        self._weights = weights
        self._meter = meter
        self._saver = Saver(self._save, BUSY_SAVE_S)
        self._shelves = Shelves()
        self.events = Events(self._shelves, self._saver.soon)
        self.calls = CallLog(self._shelves)
        self._versions = VersionTable(self._shelves)
        self._load = LoadSeries(self._shelves)
        config = settings.record_rollouts
        self._recording = Recording(config, weights, self.events) if config else None
        self._savers = [self._saver, *([self._recording.saver] if self._recording else [])]
        self._fault: str | None = None  # of the last write

    async def restore(self) -> None:
        """Take over what earlier routers stored. The graph starts whatever is wrong with that."""
        try:
            stored = await retrying(self._weights.read_history)
        except RollgraphError as error:
            logger.error("the history could not be read: %s", error)
            stored = StoredHistory(fault="the weights actor failed to read the history")
        self._shelves.restore(stored.rows)
        self.events.router_started(self._run, self._began_at)
        self._note_fault(stored.fault)

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        if self._recording:
            self._recording.decode = partial(tokenizer.decode_batch, skip_special_tokens=False)

    async def keep_saving(self) -> None:
        await asyncio.gather(*(saver.run() for saver in self._savers))

    async def save(self) -> None:
        for saver in reversed(self._savers):  # The recording may add an event.
            await saver.now()

    # What happens.

    def group_ended(
        self, call_id: str, spec: GenerateSpec, group: Group, version: VersionKey
    ) -> None:
        fresh = {
            sample: rollout
            for sample, rollout in enumerate(group.rollouts)
            if sample not in spec.finished_before
        }
        if not fresh or version.number == NO_VERSION:
            return
        assert group.timings
        self._meter.note_group(group.timings, fresh.values())
        numbers = {sample: _last_version(rollout, version) for sample, rollout in fresh.items()}
        by_version: dict[int, list[Rollout]] = defaultdict(list)
        for sample, number in numbers.items():
            by_version[number].append(fresh[sample])
        for number, rollouts in by_version.items():
            self._versions.count(VersionKey(version.policy, number), rollouts)
        if self._recording:
            self._recording.add(call_id, spec, group, numbers)

    def call_ended(self, record: CallRecord) -> None:
        self.calls.add(record)
        self._saver.soon()
        if self._recording:
            self._recording.call_ended()

    def failed(self, error: RollgraphError) -> None:
        self.events.refused(error)

    def catalog_changed(self, catalog: Catalog) -> None:
        self.events.weights_heard()
        for version in self._versions.announce(catalog.origins):
            self.events.published(version)

    def note_load(self, queued: int, running: int) -> None:
        """Called regularly."""
        is_busy = self._load.note(time.time(), self._meter.tokens, queued, running)
        self._saver.within(BUSY_SAVE_S if is_busy else IDLE_SAVE_S)

    # What is asked.

    def history(self, since: float) -> History:
        recording = self._recording
        return History(
            now=time.time(),
            recording="off" if not recording else "stopped" if recording.is_stopped else "on",
            samples=self._load.since(since),
            events=self.events.since(since),
            versions=self._versions.since(since),
            calls=self.calls.since(since),
        )

    async def rollouts(self, request: RolloutsRequest) -> RolloutsPage:
        """It has every recorded group that its caller has been given."""
        for name in ("version", "offset", "limit"):
            if (getattr(request, name) or 0) < 0:
                raise InvalidRequest(f"{name}: must not be negative", name)
        if request.limit > MAX_ROLLOUTS:
            raise InvalidRequest(f"limit: must be at most {MAX_ROLLOUTS}", "limit")
        if self._recording and not request.offset:
            await self._recording.saver.now()
        page = await retrying(lambda: self._weights.read_rollouts(request))
        if page is None and not self._recording:
            raise InvalidRequest("no rollouts were recorded: set record_rollouts in the config")
        return page or RolloutsPage(request.version, 0, [])

    async def _save(self) -> bool:
        rows, limits = self._shelves.take_unsaved()
        if not rows:
            return True
        try:
            written = await self._weights.write_history(rows, limits)
        except Disconnected:
            self._shelves.give_back(rows)
            return False
        except RollgraphError as error:
            logger.error("the history could not be written: %s", error)
            written = Written("the weights actor failed to write the history")
        self._note_fault(written.fault)
        if written.is_new:
            self._shelves.mark_all_unsaved()
            self._saver.soon()
        if written.fault:
            self._shelves.give_back(rows)
        return not written.fault

    def _note_fault(self, fault: str | None) -> None:
        if fault and fault != self._fault:
            self.events.history_fault(fault)
        self._fault = fault


def _last_version(rollout: Rollout, of_group: VersionKey) -> int:
    """Under `on_update="switch"`, a group's rollouts may end under different versions."""
    return rollout.weight_versions[-1].version if rollout.weight_versions else of_group.number
