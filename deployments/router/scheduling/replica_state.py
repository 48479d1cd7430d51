"""What the router knows of one replica."""

from dataclasses import dataclass, field

from deployments.protocol import Commands
from deployments.router.request import Request, SampleState
from deployments.router.scheduling.queue import SUSPECT_CRASHES, Lane
from weights.adapter import VersionKey


@dataclass(eq=False)
class ReplicaState:
    """A replica, for as long as one attachment lasts."""

    connection_id: str
    id: str
    capacity: int
    tags: frozenset[str] = frozenset()  # none until it is ready
    samples: dict[int, SampleState] = field(default_factory=dict)  # by ticket
    commands: Commands = field(default_factory=Commands)  # not yet sent
    base: int = 0  # see changeover.py, for these five
    changing: tuple[int, int] | None = None
    closed: bool = False
    failed_base: int | None = None
    shares: bool = False
    unloadable: dict[VersionKey, tuple[float, str]] = field(default_factory=dict)  # when, and why

    @property
    def fill(self) -> float:
        return len(self.samples) / self.capacity

    def suits(self, targets: frozenset[str], base: int, version: VersionKey) -> bool:
        if self.changing or self.closed or version in self.unloadable:
            return False
        return self.base == base and not self.tags.isdisjoint(targets)

    def can_run(self, request: Request) -> bool:
        return self.suits(request.wanted, request.base, request.version)

    def accepts(self, lane: Lane) -> bool:
        # Suspects never share a replica, so the next crash shows which one is guilty.
        return self.suits(lane.targets, lane.base, lane.version) and not (
            lane.suspect
            and any(u.request.crash_count >= SUSPECT_CRASHES for u in self.samples.values())
        )
