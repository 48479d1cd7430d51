"""What the router and a replica say to each other."""

from array import array
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tokenizers import Tokenizer

from deployments.backends.base import SamplingParams, Stepper, Task
from deployments.backends.capabilities import Capabilities
from rollgraph.arrays import Array
from rollgraph.protocol.packed import IDS, LOGPROBS, Packed
from rollgraph.types import Rollout
from weights.adapter import CONFIGURED, Base, VersionKey
from weights.api import Catalog
from weights.model.info import ModelInfo


@dataclass(frozen=True)
class Serving:
    """The engine runs work on one set of base weights, with adapters on top."""

    base: Base


@dataclass(frozen=True)
class Asleep:
    """The engine has given up its memory."""

    base: Base  # what it served last


@dataclass(frozen=True)
class Lent:
    """A trainer is changing the weights in place. The replica leaves this state on its own."""

    asleep: bool


@dataclass(frozen=True)
class Dirty:
    """A trainer began to change the weights in place, and did not finish."""


WeightsState = Serving | Asleep | Lent | Dirty


@dataclass(frozen=True)
class Load:
    """Become `Serving(base)`. If the weights cannot be fetched, the state stays as it is."""

    base: Base


@dataclass(frozen=True)
class Sleep:
    """Become `Asleep`, until the next `Load`."""


@dataclass(frozen=True)
class Lend:
    """Become `Lent`. See `deployments.shared_weights`."""


@dataclass(frozen=True)
class ResetPrefixCache:
    """Forget every cached prefix."""


WeightsCommand = Load | Sleep | Lend
Command = WeightsCommand | ResetPrefixCache


@dataclass(frozen=True)
class Ack:
    """A replica's answer to a `Command`. The report that carries it shows the new state."""

    error: str | None = None


ReplicaPhase = Literal["starting", "ready", "draining", "dead", "failed"]
"""A `failed` replica could not load its engine; a `dead` one lost it, and Serve replaces it."""


@dataclass(frozen=True, kw_only=True)
class ReplicaInfo:
    """What a replica says of itself, in every report."""

    id: str
    pool: str
    backend: str
    node: str
    pid: int
    state: ReplicaPhase = "starting"
    error: str | None = None
    step: str | None = None  # what it is doing, while it starts
    device: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None
    approximate: bool = False
    fingerprint: str | None = None  # of the graph's model, as it was told
    capabilities: Capabilities | None = None
    versions: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # of what it loaded, by version
    stats: dict[str, int] = field(default_factory=dict)
    weights: WeightsState = Serving(CONFIGURED)
    shards: list[dict[str, Any]] = field(default_factory=list)  # `node` and `pid` of the others
    bridge_file: str | None = None  # on its node, if it shares its weights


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
    """Samples of one request, or one scoring, for a replica to run."""

    task: Task
    rules: TextRules | None = None  # a scoring has no text
    sent_chars: dict[int, int] = field(default_factory=dict)  # text that the router has, by id
    stream: bool = False
    enough: int | None = None  # hand the rest back once this many have finished
    base: Base = CONFIGURED
    decoder: Decoder | None = None
    empty_routing: Array | None = None  # the form of its `routed_experts`, if it asks for them
    sent_routing: dict[int, int] = field(default_factory=dict)  # positions the router has, by id


@dataclass
class Commands:
    """One message to a replica, which applies it in the order of the fields."""

    catalog: Catalog | None = None
    assignments: list[Assignment] = field(default_factory=list)
    preempt: list[int] = field(default_factory=list)  # stop these, and hand them back
    acknowledged: dict[int, Command] = field(default_factory=dict)  # by the id for their `Ack`

    def __bool__(self) -> bool:
        return bool(self.catalog or self.assignments or self.preempt or self.acknowledged)


class Start(NamedTuple):
    """What a replica did for a sample before its first token. Clocks differ, so no times."""

    weights_s: float  # it waited for its adapter
    prefill_s: float
    cached_tokens: int | None  # None if the engine did not say


@dataclass
class Progress:
    """What one sample has gained since the last report."""

    id: int
    delta: Rollout = field(default_factory=Rollout)
    held_text: str = ""  # may yet prove to be a stop string or half a character
    returned: bool = False
    fault: str | None = None  # why it is returned, if the replica could not do it
    unloadable: VersionKey | None = None  # its version, if that is what the replica failed at
    age_s: float = 0.0  # of its first token: reports are coalesced, and clocks differ
    start: Start | None = None  # in its first progress on this replica

    def __reduce__(self) -> tuple[Any, ...]:
        """The router reads thousands in a second, and most fields of a delta are None."""
        id, delta, *rest = vars(self).values()
        given = {name: value for name, value in vars(delta).items() if value is not None}
        given["token_ids"] = array(IDS, delta.token_ids).tobytes()
        given["logprobs"] = array(LOGPROBS, delta.logprobs).tobytes()
        return _progress, (id, given, *rest)


def _progress(id: int, delta: dict[str, Any], *rest: Any) -> Progress:
    delta["token_ids"] = Packed(IDS, delta["token_ids"])
    delta["logprobs"] = Packed(LOGPROBS, delta["logprobs"])
    return Progress(id, Rollout(**delta), *rest)


@dataclass(frozen=True)
class Report:
    """One message from a replica."""

    connection_id: str
    info: ReplicaInfo
    progress: list[Progress]
    acks: dict[int, Ack] = field(default_factory=dict)  # by command id
    loading_share: float = 0.0  # of its samples: those that wait for an adapter


@dataclass(frozen=True)
class ReplyStyle:
    """How the model writes its replies, going by its chat template."""

    tool_format: str | None  # None: a call that the template wrote could not be read back
    thought: str | None  # None: the template has no markers for one


class RouterApi(Protocol):
    """What replicas and the ingress call on the router. Clients' calls are in `wire`."""

    def attach(
        self, connection_id: str, info: ReplicaInfo, /
    ) -> AsyncGenerator[Commands, None]: ...

    async def report(self, report: Report, /) -> bool: ...

    async def describe(self) -> tuple[ModelInfo, str, ReplyStyle]: ...

    async def max_rank(self) -> int | None: ...

    async def abort_named(self, names: list[str] | None, /) -> int: ...

    async def reset_prefix_caches(self) -> bool: ...


class ReplicaApi(Protocol):
    """The only call to a replica. All else reaches it as commands, on the stream that it opens."""

    async def hold(self) -> None: ...
