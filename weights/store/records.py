"""What the store knows of each version, and of each policy."""

import time
from dataclasses import dataclass, field
from typing import Any

from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.types import Version
from weights.adapter import CONFIGURED, Base, VersionKey
from weights.api import Origin


@dataclass
class Record:
    """One stored version."""

    key: VersionKey
    digest: str = ""
    request_id: str = ""  # empty for the config's `adapter`, which no trainer sent
    metadata: dict[str, Any] = field(default_factory=dict)
    created: float = field(default_factory=time.time)
    pinned: bool = False
    error: str | None = None  # how it is damaged
    base: int = 0  # with `base_policy`, the version whose full weights it runs on
    base_policy: str = DEFAULT_POLICY
    base_digest: str = ""
    run: int = 0  # the number of the run that made it
    files: frozenset[tuple[int, int]] = frozenset()  # inodes and sizes: versions share files

    @property
    def is_full(self) -> bool:
        return self.key == self.runs_on.key

    @property
    def runs_on(self) -> Base:
        key = VersionKey(self.base_policy, self.base)
        return Base(self.base_digest, key) if self.base else CONFIGURED

    @property
    def origin(self) -> Origin:
        earlier = self.metadata.get("rollback_of")  # A trainer may put anything there.
        is_version = type(earlier) is int and 0 <= earlier < self.key.number
        return Origin(self.created, self.is_full, earlier if is_version else None)

    def as_version(self) -> Version:
        """What a client is told."""
        return Version(
            number=self.key.number,
            digest=self.digest,
            metadata=self.metadata,
            pinned=self.pinned,
            base=self.base,
            base_policy=self.base_policy,
            base_digest=self.base_digest,
            error=self.error,
        )


@dataclass
class Policy:
    """One policy's records by number. A deleted version's record stays while it is leased."""

    name: str
    last_number: int = 0  # the highest ever given out
    deleted_through: int = 0  # the versions up to this one went with `delete_policy`
    records: dict[int, Record] = field(default_factory=dict)

    @property
    def versions(self) -> list[Record]:
        """Those that are not deleted, oldest first."""
        return [record for number, record in self.records.items() if number > self.deleted_through]
