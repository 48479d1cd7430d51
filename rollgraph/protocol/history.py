"""The record of a run, as the graph gives it out. All times are Unix seconds."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rollgraph.protocol.summary import CallRecord
from rollgraph.types import LogprobsMode, Rollout

MAX_ROLLOUTS = 256  # in one reply

VersionKind = Literal["base", "adapter", "full"]
EventKind = Literal[
    "started", "router_restarted", "weights_lost", "weights_back",
    "published", "paused", "resumed", "slept", "woke",
    "replica_ready", "replica_left", "replica_lost", "replica_failed", "scaling",
    "refused", "recording_stopped", "recording_resumed", "rollouts_dropped", "history_fault",
]  # fmt: skip


@dataclass(kw_only=True)
class LoadSample:
    """The load from `at`, for `seconds`. `queued` and `running` are the most rollouts seen."""

    at: float
    seconds: float
    tokens: int
    queued: int
    running: int


@dataclass(kw_only=True)
class Event:
    """Something that happened to the graph, `count` times from `at` on."""

    id: str
    at: float
    kind: EventKind
    message: str
    count: int = 1
    policy: str | None = None
    version: int | None = None
    replica: str | None = None


@dataclass(kw_only=True)
class VersionStats:
    """The rollouts that ended under one version.

    `at` is when it was published, or for version 0 first used. `mean_logprob` is over all tokens.
    `mean_length` leaves out the rollouts that were aborted or failed.
    """

    policy: str
    version: int
    at: float
    kind: VersionKind
    rollback_of: int | None = None
    rollouts: int = 0
    tokens: int = 0
    max_length: int = 0
    mean_length: float | None = None
    mean_logprob: float | None = None
    cut_off: int = 0  # at `max_tokens`, or at the end of the context
    aborted: int = 0  # by the caller, a pause, a deadline or `first`
    failed: int = 0

    @property
    def cut_off_share(self) -> float:
        return self.cut_off / max(1, self.rollouts)

    @property
    def failed_share(self) -> float:
        return self.failed / max(1, self.rollouts)


@dataclass(kw_only=True)
class History:
    """What the graph remembers of one model. Each list is in the order of time."""

    now: float
    recording: Literal["off", "on", "stopped"]
    samples: list[LoadSample] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    versions: list[VersionStats] = field(default_factory=list)
    calls: list[CallRecord] = field(default_factory=list)  # without their spans


@dataclass(kw_only=True, eq=False)
class RecordedRollout(Rollout):
    """A rollout with its prompt, and its place in its call. `version` is that of its last token."""

    at: float  # when its group ended
    call: str
    index: int  # of its prompt in the call
    sample: int  # its place in the group
    policy: str
    version: int
    prompt: str
    prompt_token_ids: list[int]
    logprobs_mode: LogprobsMode
    options: dict[str, Any]  # those that do not have their defaults


@dataclass
class RolloutsPage:
    """Some of the `total` recorded rollouts of a version, oldest first."""

    version: int | None  # None if none was named, and the policy has no recorded rollouts
    total: int
    rollouts: list[RecordedRollout]


@dataclass
class HistoryRequest:
    since: float = 0.0  # leave out what has not changed since then


@dataclass
class CallRequest:
    id: str


@dataclass
class RolloutsRequest:
    policy: str
    version: int | None = None  # by default the one that was recorded last
    offset: int = 0
    limit: int = MAX_ROLLOUTS
