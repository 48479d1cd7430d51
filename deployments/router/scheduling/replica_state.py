"""What the router knows of one replica."""

import asyncio
import itertools
import math
from dataclasses import dataclass, field

from deployments.protocol import (
    Ack,
    Command,
    Commands,
    ResetPrefixCache,
    Serving,
    WeightsCommand,
    WeightsState,
)
from deployments.router.request import Request, SampleState, Tags
from deployments.router.scheduling.queue import SUSPECT_CRASHES, Lane
from weights.adapter import CONFIGURED, Base, VersionKey

_command_ids = itertools.count()


@dataclass(eq=False)
class ReplicaState:
    """A replica, for as long as one connection lasts. Owns its samples and its commands."""

    connection_id: str
    id: str
    capacity: int
    tags: frozenset[str] = frozenset()  # none unless it is ready
    samples: dict[int, SampleState] = field(default_factory=dict)  # by attempt id
    commands: Commands = field(default_factory=Commands)  # not yet sent
    weights: WeightsState = Serving(CONFIGURED)  # noqa: RUF009 (it is frozen)
    changing: WeightsCommand | None = None  # not yet acknowledged
    closed: bool = False  # to new work, so that it runs dry and can load other weights
    failed_base: Base | None = None  # what its last command failed to load
    claimed: bool = False  # Work has asked for its base, since any policy's base last changed.
    loading_share: float = 0.0  # of its samples: those that wait for an adapter
    load_sent_at: float = 0.0
    worked_at: float = -math.inf
    bridge_file: str | None = None  # if it has one, its weights are a trainer's too
    unloadable: dict[VersionKey, tuple[float, str]] = field(default_factory=dict)  # when, and why
    _awaited: dict[int, tuple[Command, asyncio.Future[Ack | None]]] = field(default_factory=dict)

    @property
    def ready(self) -> bool:
        return bool(self.tags)

    @property
    def idle(self) -> bool:
        return not self.samples and not self.changing

    @property
    def fill(self) -> float:
        return len(self.samples) / self.capacity

    @property
    def base(self) -> Base | None:
        """The base weights that it serves, if any."""
        return self.weights.base if isinstance(self.weights, Serving) else None

    def send(self, command: Command) -> asyncio.Future[Ack | None]:
        """Queue a command for the next dispatch. The result is None if the replica is lost."""
        id = next(_command_ids)
        future: asyncio.Future[Ack | None] = asyncio.get_running_loop().create_future()
        if not self.ready:
            future.set_result(None)
            return future
        self.commands.acknowledged[id] = command
        self._awaited[id] = command, future
        if not isinstance(command, ResetPrefixCache):
            self.changing = command
        return future

    def acknowledge(self, id: int, ack: Ack | None) -> Command | None:
        """Returns the command, unless it had been given up."""
        if id not in self._awaited:
            return None
        command, future = self._awaited.pop(id)
        if not future.cancelled():
            future.set_result(ack)
        if command is self.changing:
            self.changing = None
        return command

    def give_up_commands(self) -> None:
        for id in list(self._awaited):
            self.acknowledge(id, None)

    def suits(self, eligible_tags: Tags, base: Base, version: VersionKey) -> bool:
        if self.changing or self.closed or version in self.unloadable:
            return False
        return self.base == base and not self.tags.isdisjoint(eligible_tags)

    def can_run(self, request: Request) -> bool:
        return self.suits(request.eligible_tags, request.base, request.version)

    def accepts(self, lane: Lane) -> bool:
        # Suspects never share a replica, so the next crash shows which one is guilty.
        return self.suits(lane.eligible_tags, lane.base, lane.version) and not (
            lane.suspect
            and any(one.request.crash_count >= SUSPECT_CRASHES for one in self.samples.values())
        )
