"""What the router and a replica say to each other."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from tokenizers import Tokenizer

from deployments.backends.base import SamplingParams, Stepper, Task
from deployments.backends.capabilities import Capabilities
from rollgraph.types import Rollout
from weights.adapter import VersionKey
from weights.api import Catalog
from weights.model.info import ModelInfo

# In place of a base, which is the number of a version with full weights:
ASLEEP = -1  # the engine has given up its memory
LENT = -2  # a trainer is changing the weights in place
SPOILED = -3  # and did not finish

ReplicaPhase = Literal["starting", "ready", "draining", "dead", "failed"]
"""A `failed` replica could not load its engine; a `dead` one lost it, and Serve replaces it."""


@dataclass(frozen=True, kw_only=True)
class ReplicaInfo:
    id: str
    pool: str
    backend: str
    node: str
    pid: int
    state: ReplicaPhase = "starting"
    error: str | None = None
    dtype: str | None = None
    approximate: bool = False
    fingerprint: str | None = None  # of the graph's model, as it was told
    capabilities: Capabilities | None = None
    versions: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # of what it loaded, by version
    stats: dict[str, int] = field(default_factory=dict)
    base: int = 0  # the version whose full weights it has
    asleep: bool = False
    last_rebase: tuple[int, str | None] = 0, None  # its number, and why it failed
    shards: list[dict[str, Any]] = field(default_factory=list)  # `node` and `pid` of the others
    bridge_file: str | None = None  # on its node, if it shares its weights
    last_reset: tuple[int, bool] = 0, True  # of its prefix cache: the number, and its success


@dataclass(frozen=True)
class TextRules:
    stop: list[str] = field(default_factory=list)
    skip_special_tokens: bool = True


class Decoder(Protocol):
    """Chooses a request's tokens in place of plain sampling. See `deployments.decoders`."""

    def check(self, capabilities: Capabilities, sampling: SamplingParams) -> None:
        """Refuse a backend that lacks what the decoder will ask of it."""

    def start(
        self, task: Task, engine: Stepper, tokenizer: Tokenizer, max_sequences: int
    ) -> Stepper:
        """Stands for `engine.add(task)`. The caller uses the result as its engine from then on."""


@dataclass(frozen=True)
class Assignment:
    task: Task
    rules: TextRules | None = None  # a scoring has no text
    sent_chars: dict[int, int] = field(default_factory=dict)  # text that the router has, by id
    stream: bool = False
    enough: int | None = None  # hand the rest back once this many have finished
    base: int = 0
    decoder: Decoder | None = None


@dataclass
class Commands:
    """Applied in the order of the fields."""

    catalog: Catalog | None = None
    work: list[Assignment] = field(default_factory=list)
    preempt: list[int] = field(default_factory=list)  # stop these, and hand them back
    reset: int = 0  # if not 0, empty the prefix cache and report this number
    rebase: tuple[int, int] | None = None  # a number to report, and the base to load, or ASLEEP

    def __bool__(self) -> bool:
        return bool(self.catalog or self.work or self.preempt or self.reset or self.rebase)


@dataclass
class Progress:
    """What one sample has gained since the last report."""

    id: int
    gained: Rollout = field(default_factory=Rollout)
    held_text: str = ""  # may yet prove to be a stop string or half a character
    returned: bool = False
    fault: str | None = None  # why it is returned, if the replica could not do it
    unloadable: VersionKey | None = None  # its version, if that is what the replica failed at
    age_s: float = 0.0  # of its first token: reports are coalesced, and clocks differ


@dataclass(frozen=True)
class Report:
    connection_id: str
    info: ReplicaInfo
    progress: list[Progress]


class RouterApi(Protocol):
    """What replicas and the ingress call on the router. Clients' calls are in `wire`."""

    def attach(
        self, connection_id: str, info: ReplicaInfo, /
    ) -> AsyncGenerator[Commands, None]: ...

    async def report(self, report: Report, /) -> bool: ...

    async def describe(self) -> tuple[ModelInfo, str]: ...

    async def max_rank(self) -> int | None: ...

    async def abort_named(self, names: list[str] | None, /) -> int: ...

    async def reset_prefix_caches(self) -> bool: ...


class ReplicaApi(Protocol):
    """The only call to a replica. All else reaches it as commands, on the stream that it opens."""

    async def hold(self) -> None: ...
