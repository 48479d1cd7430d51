"""The folder of recorded rollouts.

A file appears whole, by one rename, and never changes. So other programs can read at any time.
"""

import contextlib
import os
import re
import shutil
import threading
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from rollgraph.process.log import get_logger
from rollgraph.protocol.history import RecordedRollout, RolloutsPage, RolloutsRequest
from weights.disk import sync
from weights.history.api import Batch

FOLDER = ".rollouts"  # Any folder without the dot would be a policy's.
SCRATCH = ".writing"  # pandas skips a name with a dot, and `*.parquet` does not match it.
# A reader fails if a file goes between its listing and its reading. To make that rare, this share
# of the budget is freed at once.
SLACK = 0.1
# Recording leaves this much of the disk, or this share if that is less, to versions and sessions.
RESERVE_BYTES, RESERVE_SHARE = 2**30, 0.05

_NAME = re.compile(r"\d{8}T\d{12}Z-v(\d+)-v(\d+)\.parquet")  # its lowest and highest version

logger = get_logger()


class RolloutFiles:
    """Owns the folder, and keeps it within a budget. Its methods wait for the disk.

    They import `columns` when they need it, so that a graph which records nothing loads no Arrow.
    """

    def __init__(self, root: Path) -> None:
        self._folder = root / FOLDER
        self._writing = threading.Lock()
        self._reading = threading.Lock()
        self._sizes: dict[str, int] = {}  # by name, oldest first
        self._counts: dict[str, Counter[tuple[str, int]]] = {}  # of the files that were read

    def write(self, batch: Batch, max_bytes: int) -> str | None:
        """Returns why the batch was not stored, if it was not."""
        from weights.history import columns

        versions = [rollout["version"] for group in batch.groups for rollout in group.rollouts]
        made = datetime.fromtimestamp(batch.made_at, UTC)
        file = self._folder / f"{made:%Y%m%dT%H%M%S%fZ}-v{min(versions)}-v{max(versions)}.parquet"
        data = columns.encode(batch.groups)
        if len(data) > max_bytes:
            return "a group is larger than record_rollouts.max_bytes"
        with self._writing:
            try:
                return None if file.exists() else self._store(file, data, max_bytes)
            except OSError as error:
                with contextlib.suppress(OSError):
                    (self._folder / SCRATCH).unlink()
                return f"the disk failed: {error.strerror}"

    def read(self, request: RolloutsRequest) -> RolloutsPage | None:
        if not (names := self._names()):
            return None
        with self._reading:
            self._counts = {name: self._counts[name] for name in names if name in self._counts}
            policy, version = request.policy, request.version
            if version is None and (version := self._last_version(policy, names)) is None:
                return RolloutsPage(None, 0, [])
            page = RolloutsPage(version, 0, [])
            for name in (name for name in names if _may_have(name, version)):
                count = self._count(name)[policy, version]
                start = max(0, request.offset - page.total)
                end = min(count, request.offset + request.limit - page.total)
                if start < end:
                    found = self._decode(name, policy, version, slice(start, end))
                    page.rollouts += found
                    count = count if found else 0
                page.total += count
            return page

    def _store(self, file: Path, data: memoryview, max_bytes: int) -> str | None:
        self._folder.mkdir(exist_ok=True)
        self._make_room(max_bytes - len(data), int(max_bytes * SLACK))
        disk = shutil.disk_usage(self._folder)
        if disk.free - len(data) < min(RESERVE_BYTES, RESERVE_SHARE * disk.total):
            return "the disk is nearly full"
        scratch = self._folder / SCRATCH
        scratch.write_bytes(data)
        sync(scratch)
        scratch.rename(file)
        return None

    def _make_room(self, allowed: int, slack: int) -> None:
        """The folder is listed each time, since its owner may remove files too."""
        self._sizes = {
            name: self._sizes.get(name) or (self._folder / name).stat().st_size
            for name in self._names()
        }
        if (used := sum(self._sizes.values())) <= allowed:
            return
        for name, size in self._sizes.items():
            if used > allowed - slack:
                (self._folder / name).unlink(missing_ok=True)
                used -= size

    def _names(self) -> list[str]:
        """Oldest first."""
        try:
            return sorted(filter(_NAME.fullmatch, os.listdir(self._folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _last_version(self, policy: str, names: list[str]) -> int | None:
        for name in reversed(names):
            if numbers := [number for own, number in self._count(name) if own == policy]:
                return max(numbers)
        return None

    def _count(self, name: str) -> Counter[tuple[str, int]]:
        from weights.history import columns

        if name not in self._counts:
            try:
                self._counts[name] = columns.count(self._folder / name)
            except (OSError, ValueError) as error:
                self._skip(name, error)
        return self._counts.get(name, Counter())

    def _decode(self, name: str, policy: str, version: int, part: slice) -> list[RecordedRollout]:
        from weights.history import columns

        try:
            return columns.decode(self._folder / name, policy, version, part)
        except (OSError, ValueError) as error:
            self._skip(name, error)
            return []

    def _skip(self, name: str, error: Exception) -> None:
        """An error with an errno may pass, so that file is tried again. Damage has none."""
        if not isinstance(error, FileNotFoundError):  # The budget has just removed it.
            logger.warning("%s is left out: %s", self._folder / name, error)
        if not getattr(error, "errno", None):
            self._counts[name] = Counter()


def _may_have(name: str, version: int) -> bool:
    found = _NAME.fullmatch(name)
    return bool(found and int(found[1]) <= version <= int(found[2]))
