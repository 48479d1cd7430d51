"""The versions that exist: on disk, in the registry and in the object store, kept in step."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rollgraph.errors import (
    Unavailable,
    UnknownVersion,
)
from rollgraph.process.log import get_logger
from rollgraph.protocol.tensors import Buffer
from weights.adapter import VersionKey
from weights.api import RouterState
from weights.config import Settings
from weights.disk import with_retries
from weights.model.info import ModelInfo, SetupError
from weights.store.folder import Damaged, Record, Store
from weights.store.registry import Registry
from weights.store.runs import Run
from weights.store.uploads import Uploads

HOT_POLICIES = 16  # whose latest versions stay in the object store

logger = get_logger()
T = TypeVar("T")


class Shelf:
    def __init__(self, settings: Settings, model: ModelInfo) -> None:
        self.store = Store(settings.state_dir, settings.source, model.fingerprint)
        self.uploads = Uploads(self.store)
        policies, self._runs = self.store.restore(), self.store.read_runs()
        # False if only this actor has restarted.
        self.begins_run = not self._runs or self._runs[-1].id != settings.run
        if self.begins_run:
            numbers = [record.run for line in policies.values() for record in line.records.values()]
            number = 1 + max([0, *numbers, *(run.number for run in self._runs)])
            self._runs.append(Run(settings.run, number, settings.resume))
        self.registry = Registry(policies, settings.keep_versions, self._runs)
        self.objects: dict[VersionKey, Awaitable[Buffer]] = {}  # a cache of the disk
        self.router: RouterState | None = None
        self.writing, self.changed = asyncio.Lock(), asyncio.Event()
        for name in self.registry.policies:
            records = self.registry.listed(name)
            for record in records:
                if record.error:
                    logger.error("version %s will not be served: %s", record.key, record.error)
            if numbers := [record.key.number for record in records if not record.error]:
                logger.info("restored %r, versions %s, from %s", name, numbers, self.store.root)
        if undecided := self.registry.undecided():
            logger.warning(
                "requests for %s must name a version until the next publish or rollback; "
                "or start with `resume: true` (--resume) or `resume: false` (--fresh)",
                ", ".join(map(repr, undecided)),
            )

    def record_run(self) -> None:
        """Called once all that a new run does first is done, so that a crash repeats that."""
        try:
            self.store.write_runs(self._runs)
        except OSError as error:
            raise SetupError(f"state_dir cannot be used: {error}") from error

    def read(self, key: VersionKey) -> tuple[dict[str, Any], Buffer]:
        return self.read_with(self.store.read, key)

    def read_with(self, read: Callable[[Record], T], key: VersionKey) -> T:
        record = self.registry.record(key)
        try:
            return with_retries(read, record)
        except Damaged as error:
            self.note_damage(key, str(error))
            raise UnknownVersion(f"version {key} cannot be served: {error}", "version") from None
        except OSError as error:
            logger.error("version %s cannot be read at present: %s", key, error)
            raise Unavailable(f"version {key} cannot be read at present: {error}") from None

    def note_damage(self, key: VersionKey, cause: str) -> None:
        logger.error("version %s will not be served: %s", key, cause)
        self.registry.record(key).error = cause

    async def alter(self, change: Callable[[], Awaitable[T]]) -> T:
        """Make one change at a time, to its end even if the caller leaves, and tidy up."""

        async def run() -> T:
            async with self.writing:
                try:
                    result = await change()
                except OSError as error:
                    raise Unavailable(f"nothing was stored: {error}") from None
                self._announce()
                await self._tidy()
                return result

        return await asyncio.shield(run())

    async def _tidy(self) -> None:
        if self.router is None:  # after a restart, only the router knows what is leased
            return
        await asyncio.to_thread(self.uploads.tidy)
        retired = self.registry.retire()
        hot = self.registry.leased() | {r.key for r in self.registry.newest()[-HOT_POLICIES:]}
        self.objects = {key: ref for key, ref in self.objects.items() if key in hot}
        for key in retired:
            self._announce()
            try:
                await asyncio.to_thread(self.store.remove, key)
            except OSError as error:
                logger.warning("version %s could not be removed from disk: %s", key, error)

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


async def on_disk(work: Callable[..., T], *args: Any, failure: str = "nothing was stored") -> T:
    try:
        return await asyncio.to_thread(work, *args)
    except OSError as error:
        raise Unavailable(f"{failure}: {error}") from None
