"""What the graph says of itself. docs/reference/http.md describes each key."""

from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12

from rollgraph.types import PauseMode


class Health(TypedDict):
    """Until the model has been read, it has only a state and a message."""

    state: str
    message: str
    model: NotRequired[str]
    models: NotRequired[list[str]]
    max_model_len: NotRequired[int]
    run: NotRequired[str]


class PoolStatus(TypedDict):
    name: str
    backend: str
    approximate: bool | None
    state: str
    message: str
    ready: int  # replicas
    wanted: int


class ReplicaStatus(TypedDict):
    id: str
    pool: str
    backend: str
    node: str
    pid: int
    state: str
    error: str | None
    device: str | None
    dtype: str | None
    max_model_len: int | None
    approximate: bool
    versions: list[str]
    digests: dict[str, str]
    stats: dict[str, int]
    base: int
    asleep: bool
    shards: list[dict[str, Any]]
    bridge_file: str | None
    running: int


class PauseStatus(TypedDict):
    policy: str | None
    mode: PauseMode


class ActorStatus(TypedDict):
    pid: int
    folder: str
    publishes: int
    publish_s: float
    stored: dict[str, list[int]]
    leases: int
    objects: list[str]


class VersionsStatus(TypedDict, total=False):
    """The weights actor's part. While it restarts, the router can tell only the policies."""

    policies: dict[str, int]
    undecided: list[str]
    weights: ActorStatus | None


class Status(Health, VersionsStatus, total=False):
    """A graph whose config is wrong has only the keys of `Health`."""

    pools: list[PoolStatus]
    replicas: list[ReplicaStatus]
    queued: int
    paused: list[PauseStatus]
    asleep: bool
    sessions: int
    totals: dict[str, Any]
    router: dict[str, int]


def ready_line(status: Status, url: str | None) -> str:
    """Says what really runs, since `auto` and the memory decide much of that."""
    ready = [replica for replica in status["replicas"] if replica["state"] == "ready"]
    engines = sorted({f"{one['backend']} on {one['device']} in {one['dtype']}" for one in ready})
    facts = [*(engines or ["no replica yet"]), f"context of {status['max_model_len']:,} tokens"]
    return f"{status['model']} is ready{f' at {url}' if url else ''} ({', '.join(facts)})"
