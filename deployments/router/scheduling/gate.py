"""The one gate that holds work back: for a pause, a sleep, or an update of the weights in place.

A request that arrives while the gate is closed has its version chosen only when it opens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from deployments.router.request import Request
from rollgraph.types import PauseMode

Reason = Literal["pause", "sleep", "update"]


@dataclass(frozen=True)
class Hold:
    """One reason for the gate to be closed."""

    reason: Reason
    policy: str | None  # None stands for every policy
    mode: PauseMode  # only `wait` lets the requests that came before it run on
    order: int  # requests with a lower order came before it

    def covers(self, policy: str) -> bool:
        return self.policy in (None, policy)

    def stops(self, request: Request) -> bool:
        if not self.covers(request.version.policy):
            return False
        wants_the_update = self.reason == "update" and request.follows_updates
        return self.mode != "wait" or request.order > self.order or wants_the_update


class Gate:
    """Owns the holds that are in force."""

    def __init__(self) -> None:
        self._holds: list[Hold] = []
        self.times_opened = 0

    def close(self, hold: Hold) -> None:
        self._holds.append(hold)

    def open(self, which: Callable[[Hold], bool]) -> None:
        self._holds = [hold for hold in self._holds if not which(hold)]
        self.times_opened += 1

    def is_closed(self, policy: str) -> bool:
        return any(hold.covers(policy) for hold in self._holds)

    def defers_version(self, request: Request) -> bool:
        """Whether a new request is to take the version that is the latest when the gate opens."""
        policy, number, *_ = request.spec.wanted_version
        return number is None and request.unfinished > 0 and self.is_closed(policy)

    def stops(self, request: Request) -> bool:
        return not request.has_version or any(hold.stops(request) for hold in self._holds)

    @property
    def pauses(self) -> dict[str | None, Hold]:
        """The holds that last until a client lifts them, by policy."""
        return {hold.policy: hold for hold in self._holds if hold.reason != "update"}

    @property
    def asleep(self) -> bool:
        return any(hold.reason == "sleep" for hold in self._holds)
