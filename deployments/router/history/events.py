"""The events, and all their words.

No message of an error goes into one, since it may quote a prompt. The log has those.
"""

import time
import uuid
from collections.abc import Callable
from typing import Any, get_args

from deployments.router.fleet.changes import ReplicaChange
from deployments.router.history.shelves import Shelves
from rollgraph.errors import RollgraphError
from rollgraph.process.log import get_logger
from rollgraph.protocol.history import Event, EventKind, VersionStats
from rollgraph.protocol.options import Options
from rollgraph.types import PauseMode

EVENTS = 1000  # of each kind
REPEAT_S = 60.0  # for which repeats of a refusal or a fault are counted in one event

# A refusal of an unknown key names that key, which is the caller's text.
_PARAMS = {*Options.model_fields, "prompt", "prompts", "messages", "sequences"}
_REPLICA_WORDS: dict[ReplicaChange, str] = {
    "replica_ready": "is ready",
    "replica_left": "has handed its work back, and left",
    "replica_failed": "could not start",
    "replica_lost": "was lost",
}

logger = get_logger()


class Events:
    """Owns the events. `changed` is called for each."""

    def __init__(self, shelves: Shelves, changed: Callable[[], None]) -> None:
        self._shelves = {kind: shelves.add(kind, Event, EVENTS) for kind in get_args(EventKind)}
        self._changed = changed
        self._repeating: dict[str, Event] = {}  # by message
        self._has_weights = True

    def since(self, since: float) -> list[Event]:
        found = [one for shelf in self._shelves.values() for one in shelf.changed_since(since)]
        return sorted(found, key=lambda event: event.at)

    def router_started(self, run: str, at: float) -> None:
        """Call this once the earlier events are restored."""
        if self._shelves["started"].get(run):
            self._add("router_restarted", "the router restarted", at=at)
        else:
            self._add("started", "the graph started", at=at, id=run)

    def weights_lost(self) -> None:
        if self._has_weights:
            self._has_weights = False
            self._add("weights_lost", "the weights actor was lost; new calls wait for it")

    def weights_heard(self) -> None:
        if not self._has_weights:
            self._has_weights = True
            self._add("weights_back", "the weights actor is back")

    def published(self, version: VersionStats) -> None:
        what = "full weights" if version.kind == "full" else "an adapter"
        if version.rollback_of is not None:
            what = f"a rollback to version {version.rollback_of}"
        message = f"version {version.version} of {version.policy} was published: {what}"
        self._add(
            "published", message, at=version.at, policy=version.policy, version=version.version
        )

    def paused(self, policy: str | None, mode: PauseMode) -> None:
        self._add("paused", f"{policy or 'the graph'} was paused, in mode {mode}", policy=policy)

    def resumed(self, policy: str | None) -> None:
        self._add("resumed", f"{policy or 'the graph'} was resumed", policy=policy)

    def slept(self) -> None:
        self._add("slept", "the graph went to sleep")

    def woke(self) -> None:
        self._add("woke", "the graph woke")

    def replica_changed(self, id: str, change: ReplicaChange, rollouts: int = 0) -> None:
        work = f", with {_counted(rollouts, 'rollout')}" if rollouts else ""
        self._add(change, f"{id} {_REPLICA_WORDS[change]}{work}", replica=id)

    def pool_scaled(self, name: str, wanted: int) -> None:
        self._add("scaling", f"pool {name!r} asks for {_counted(wanted, 'replica')}")

    def refused(self, error: RollgraphError) -> None:
        about = f", about {error.param}" if error.param in _PARAMS else ""
        self._repeat("refused", f"a request got {type(error).__name__}{about}")

    def recording_stopped(self, cause: str) -> None:
        logger.error("rollouts are not recorded at present: %s", cause)
        self._add("recording_stopped", f"rollouts are not recorded: {cause}")

    def recording_resumed(self) -> None:
        self._add("recording_resumed", "rollouts are recorded again")

    def group_dropped(self) -> None:
        self._repeat("rollouts_dropped", "a group was not recorded: too much waits for the disk")

    def history_fault(self, cause: str) -> None:
        logger.error("%s", cause)
        self._add("history_fault", cause)

    def _repeat(self, kind: EventKind, message: str) -> None:
        last = self._repeating.get(message)
        if last and time.time() - last.at < REPEAT_S:
            last.count += 1
            self._put(last)
        else:
            self._repeating[message] = self._add(kind, message)

    def _add(self, kind: EventKind, message: str, **facts: Any) -> Event:
        facts = {"id": uuid.uuid4().hex[:16], "at": time.time(), **facts}
        self._put(event := Event(kind=kind, message=message, **facts))
        return event

    def _put(self, event: Event) -> None:
        self._shelves[event.kind].put(event.id, event)
        self._changed()


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
