"""The sources of weights that a graph follows, as the weights actor sees them."""

import functools
from typing import Protocol

from rollgraph.errors import Unavailable
from rollgraph.protocol.options import DEFAULT_POLICY
from weights.adapter import VersionKey
from weights.api import CurrentVersion, Wanted
from weights.publishing.publisher import Publisher
from weights.sources.atropos.receiver import Receiver, is_trainers_step
from weights.sources.mlxsmith.pointer import Pointer
from weights.store.records import Record

# The metadata that `CurrentVersion` keeps. Each request fetches one, and the rest may be large.
SHOWN_KEYS = ("name", "source", "rollback_of", "pointer_version")


class WeightSource(Protocol):
    """A trainer that gives the default policy its weights, and gets no reply."""

    failure: str | None  # why its latest weights are not the latest version

    async def catch_up(self) -> None:
        """Return once all that the trainer has delivered is published, or has failed."""

    def forget_failure(self) -> None:
        """The default policy has been given weights in another way."""


class FollowedSources:
    """Owns the sources that the config names. Most graphs have none."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._store = publisher.store
        self._pointer = None
        self._sources: list[WeightSource] = []
        if publisher.settings.collective.addresses:
            self._sources.append(self.receiver)
        if folder := publisher.settings.weights_dir:
            self._pointer = Pointer(folder, publisher)
            self._sources.append(self._pointer)

    @functools.cached_property
    def receiver(self) -> Receiver:
        """For Atropos's routes. Without `collective.addresses`, it refuses to start."""
        return Receiver(self._publisher)

    async def catch_up(self) -> None:
        """Call this before a version is chosen, so that each trainer reads its own writes."""
        for source in self._sources:
            await source.catch_up()

    def refusal(self, want: VersionKey | Wanted) -> Unavailable | None:
        """A source's trainer hears of a failure only through its requests, so they fail."""
        for source in self._sources:
            if source.failure and want[:2] == (DEFAULT_POLICY, None):
                return Unavailable(
                    f"the trainer's latest weights have not arrived: {source.failure}. Until a "
                    "good step, a publish or a rollback, requests for the default policy must "
                    "name a version"
                )
        return None

    def forget_failures(self, changed_policy: str) -> None:
        if changed_policy == DEFAULT_POLICY:
            for source in self._sources:
                source.forget_failure()

    async def current_version(self, or_named: bool) -> CurrentVersion:
        """The default policy's version; `or_named`, one that Atropos's trainer loaded after it."""
        await self.catch_up()
        records = [
            record
            for record in self._store.latest_of_each()
            if record.key.policy == DEFAULT_POLICY or (or_named and is_trainers_step(record))
            if self._store.goes_on(record.key.policy)
        ]
        record = records[-1] if records else Record(VersionKey(DEFAULT_POLICY, 0), created=0)
        return CurrentVersion(
            key=record.key,
            metadata={key: record.metadata[key] for key in SHOWN_KEYS if key in record.metadata},
            created=record.created,
            published=self._store.total_published(),
            has_pointer=self._pointer is not None,
            pointer_error=self._pointer.failure if self._pointer else None,
        )
