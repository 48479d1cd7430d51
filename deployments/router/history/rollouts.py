"""Gathers whole rollouts, under `record_rollouts`, and sends them to the weights actor."""

import asyncio
import json
import random
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deployments.config import RecordingConfig
from deployments.router.history.events import Events
from deployments.router.history.saver import Saver
from deployments.router.request import GenerateSpec
from rollgraph.errors import RollgraphError
from rollgraph.process.log import get_logger
from rollgraph.protocol.wire import Disconnected
from rollgraph.types import Group, Rollout
from weights.history.api import Batch, HistoryApi, RecordedGroup

FILE_S = 30.0  # Each save makes a file, and readers are slow on many small ones.
FILE_BYTES = 2**23  # before compression
FILES_IN_BUDGET = 10  # at least, since the budget is kept by removing whole files
WAITING_BYTES = 2**28  # Beyond this, groups are dropped: nothing waits for the disk.

_LISTS = ("ranks", "forced", "temperatures", "logprob_offsets")
_TABLES = ("top_token_ids", "top_logprobs", "sampling_mask")
_AS_THEY_ARE = ("text", "finish_reason", "error", "confidence", *_LISTS, *_TABLES)

Decode = Callable[[list[list[int]]], list[str]]

logger = get_logger()


@dataclass
class _Waiting:
    group: RecordedGroup
    prompt: list[int]
    size: int


class Recording:
    """Owns the groups that are not on disk yet."""

    def __init__(self, config: RecordingConfig, weights: HistoryApi, events: Events) -> None:
        self.saver = Saver(self._save, FILE_S)
        self.is_stopped = False
        self.decode: Decode | None = None  # set before the first call
        self._config = config
        self._weights = weights
        self._events = events
        self._random = random.Random()
        self._file_bytes = min(FILE_BYTES, config.max_bytes // FILES_IN_BUDGET)
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        self._unanswered: Batch | None = None  # The weights actor was lost while it had this.

    def add(self, call_id: str, spec: GenerateSpec, group: Group, versions: dict[int, int]) -> None:
        """`versions` has the samples to record, by their numbers. A group is taken whole or not."""
        if self._random.random() >= self._config.share:
            return
        size = sum(_size(group.rollouts[sample], spec) for sample in versions)
        if self._waiting_bytes + size > WAITING_BYTES:
            return self._events.group_dropped()
        options = spec.options.model_dump(exclude_defaults=True, exclude={"images"})
        shared = {
            "time": int(time.time() * 1e6),
            "policy": group.policy,
            "call": call_id,
            "index": group.index,
            "prompt_token_ids": array("i", spec.prompt),
            "logprobs_mode": group.logprobs_mode,
            "options": json.dumps(options, default=repr),
        }
        rows = [_row(group.rollouts[sample], sample, versions[sample]) for sample in versions]
        self._waiting.append(_Waiting(RecordedGroup(shared, rows), spec.prompt, size))
        self._waiting_bytes += size
        self.saver.within(0 if self._waiting_bytes >= self._file_bytes else FILE_S)

    def call_ended(self) -> None:
        if self._waiting:
            self.saver.soon()

    async def _save(self) -> bool:
        """What arrives meanwhile waits for the next save, unless it shares this one's last file."""
        left = len(self._waiting)
        while left > 0 or self._unanswered:
            if not (batch := self._unanswered):
                self._unanswered = batch = await self._take_batch()
                left -= len(batch.groups)
            try:
                fault = await self._weights.write_rollouts(batch, self._config.max_bytes)
            except Disconnected:
                return False
            except RollgraphError as error:
                logger.error("rollouts could not be recorded: %s", error)
                fault = "the weights actor failed to write them"
            self._unanswered = None
            self._note(fault)
        return True

    async def _take_batch(self) -> Batch:
        assert self.decode
        taken, size = [], 0
        while self._waiting and size < self._file_bytes:
            taken.append(self._waiting.popleft())
            size += taken[-1].size
        self._waiting_bytes -= size
        texts = await asyncio.to_thread(self.decode, [one.prompt for one in taken])
        for one, text in zip(taken, texts, strict=True):
            one.group.shared["prompt"] = text
        return Batch(time.time(), [one.group for one in taken])

    def _note(self, fault: str | None) -> None:
        if fault and not self.is_stopped:
            self._events.recording_stopped(fault)
        elif self.is_stopped and not fault:
            self._events.recording_resumed()
        self.is_stopped = bool(fault)


def _row(rollout: Rollout, sample: int, version: int) -> dict[str, Any]:
    """Arrays take a tenth of the memory of lists, and are pickled in one copy."""
    row = {name: value for name in _AS_THEY_ARE if (value := getattr(rollout, name)) is not None}
    if rollout.stop_reason is not None:  # a string or a token id
        row["stop_reason"] = json.dumps(rollout.stop_reason)
    return row | {
        "version": version,
        "sample": sample,
        "length": len(rollout.token_ids),
        "token_ids": array("i", rollout.token_ids),
        "logprobs": array("f", rollout.logprobs),
        "weight_versions": [vars(span) for span in rollout.weight_versions],
    }


def _size(rollout: Rollout, spec: GenerateSpec) -> int:
    """About the bytes of its row, in memory."""
    objects = sum(len(getattr(rollout, name) or ()) for name in _LISTS)
    objects += sum(sum(map(len, getattr(rollout, name) or ())) for name in _TABLES)
    tokens = len(spec.prompt) + len(rollout.token_ids)
    return 500 + 8 * tokens + len(rollout.text) + 32 * objects
