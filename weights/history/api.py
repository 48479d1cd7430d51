"""What the router gives the weights actor to keep, and gets back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rollgraph.protocol.history import RolloutsPage, RolloutsRequest


class Row(NamedTuple):
    """One entry of the history. Only the router reads its JSON."""

    shelf: str
    key: str
    changed_at: float
    data: bytes


@dataclass
class StoredHistory:
    """`fault` says what went wrong with the file, in words that may go into an event."""

    rows: list[Row] = field(default_factory=list)  # the one that changed longest ago first
    fault: str | None = None


@dataclass
class Written:
    fault: str | None = None
    is_new: bool = False  # The file had gone, so it has only the rows of this write.


@dataclass
class RecordedGroup:
    """Values by their columns in `weights.history.columns`."""

    shared: dict[str, Any]
    rollouts: list[dict[str, Any]]


@dataclass
class Batch:
    """The groups of one file. The same batch may come twice."""

    made_at: float
    groups: list[RecordedGroup]


class HistoryApi(Protocol):
    async def read_history(self) -> StoredHistory: ...

    async def write_history(self, rows: list[Row], limits: dict[str, int], /) -> Written:
        """Afterwards each shelf in `limits` has at most that many rows."""

    async def write_rollouts(self, batch: Batch, max_bytes: int, /) -> str | None:
        """Returns why they were not stored, if they were not."""

    async def read_rollouts(self, request: RolloutsRequest, /) -> RolloutsPage | None:
        """None if there are no recorded rollouts at all."""
