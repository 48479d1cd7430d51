"""The messages between a client and the graph: pickled over Serve handles, JSON over HTTP."""

import hashlib
import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import Field, TypeAdapter

from rollgraph.errors import PromptTooLong, RollgraphError, Unavailable, UnknownVersion
from rollgraph.protocol import history
from rollgraph.protocol.options import Options, ScoreOptions, Selection
from rollgraph.protocol.status import Health, Status
from rollgraph.protocol.summary import CallRecord
from rollgraph.types import (
    Group,
    LogprobsMode,
    PauseMode,
    Rollout,
    Score,
    Trajectory,
    Verification,
    Version,
)

ROUTER = "router"
WEIGHTS = "weights"

Input = str | list[int] | list[dict[str, Any]]


def suffix(listed: str | None) -> str:
    """Ends the names of the deployments of a model in `models`. The default model's have none."""
    return "-" + hashlib.sha256(ascii(listed).encode()).hexdigest()[:8] if listed else ""


def named_model(name: object, models: Iterable[str]) -> str | None:
    """The one of `models` that `name` is, or begins with, before adapters or a version."""
    if not isinstance(name, str):
        return None
    fitting = [m for m in models if name == m or name.startswith((f"{m}+", f"{m}@"))]
    return max(fitting, key=len, default=None)


def unknown_model(name: str, models: Iterable[str]) -> UnknownVersion:
    return UnknownVersion(
        f"this graph serves {', '.join(map(repr, models))}, not {name!r}", "model"
    )


class Disconnected(Unavailable):
    """A part of the graph went away during a call, which is safe to send again."""

    silent_s = 0.0  # how long it had been away when this was noticed


@dataclass
class Failure:
    """An error, as data."""

    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: RollgraphError) -> Self:
        return cls(error.code(), str(error), error.param)

    def error(self) -> RollgraphError:
        kinds = RollgraphError.__subclasses__()
        kinds += PromptTooLong, Disconnected
        kind = next((k for k in kinds if k.code() == self.code), RollgraphError)
        return kind(self.message, self.param)


@dataclass
class WithOrigin:
    """A request whose answer may depend on who sends it."""

    # The run of the graph that its client connected to. None stands for the present one.
    run: str | None = field(default=None, kw_only=True)
    # The ingress sets this for a caller who lacks the admin key.
    restricted: bool = field(default=False, kw_only=True)


@dataclass
class PromptRequest:
    index: int
    input: Input
    options: Options
    # The rest is set when a prompt is sent a second time, to go on where it was.
    repeat: int | None = None
    accepted_version: int | None = None
    rollouts: list[Rollout] | None = None
    replica: str | None = None  # for `verify`
    shows_one_call: bool = False  # The ingress drops a reply's other calls, as a session must know.


@dataclass
class GenerateRequest(WithOrigin):
    call_id: str  # a second send has the same, and replaces the first
    prompts: list[PromptRequest]
    stream: bool = False  # send tokens as they come, besides whole groups
    independent: bool = False  # each prompt counts as a call of its own
    relayed: bool = False  # through the ingress, by a client that comes back if that dies
    names: list[str] = field(default_factory=list)  # by which others may abort it
    # It stands in for a missing seed. If a second send drew afresh, only the groups that were
    # unfinished would get a new draw, and those are the long ones.
    entropy: str = field(default_factory=lambda: secrets.token_hex(16))
    resent_s: Annotated[float, Field(ge=0, le=1e9)] = 0.0  # since the first send of this call


@dataclass
class Accepted:
    index: int
    version: int | None  # None while it waits out a pause: it is accepted again when it is let in
    repeat: int
    logprobs_mode: LogprobsMode
    prompt_token_ids: list[int] | None = None  # on streaming calls


@dataclass
class Delta:
    """What one rollout of a streaming call has gained. Spans count from the rollout's start."""

    index: int
    sample: int
    rollout: Rollout  # only the new part


@dataclass
class Update:
    """One message of a generate call. The first has `accepted`."""

    accepted: list[Accepted] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)


@dataclass
class AbortRequest:
    call_id: str
    indices: list[int]


@dataclass
class ScoreRequest(WithOrigin):
    sequences: list[list[int]]
    starts: list[int]
    options: ScoreOptions


@dataclass
class TokenizeRequest(WithOrigin):
    input: Input
    options: Options


@dataclass
class DetokenizeRequest:
    token_ids: list[int]
    options: Options


@dataclass
class SessionRequest(WithOrigin):
    name: str


@dataclass
class PauseRequest:
    policy: str | None
    mode: PauseMode


@dataclass
class ResumeRequest:
    policy: str | None


@dataclass
class PolicyRequest(WithOrigin):
    model: str | None
    policy: str


@dataclass
class PinRequest(PolicyRequest):
    version: int
    pinned: bool


@dataclass
class NewVersionRequest(PolicyRequest):
    request_id: str  # a request that is sent twice makes one version
    metadata: dict[str, Any]
    expect_latest: int | None


@dataclass
class PublishRequest(NewVersionRequest):
    config: dict[str, Any]
    tensors: Any = None  # a flat buffer; over HTTP it follows the JSON


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: Literal["F32", "F16", "BF16"]
    shape: tuple[int, ...]
    digest: str  # of its bytes, by `patches.hasher`

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "F32" else 2)


Piece = tuple[str, int, int]
"""Part of a tensor: its name, and the start and the end in bytes."""


PATCHES = ""  # the name in a `Piece` of an upload's patches, which travel end to end


@dataclass(frozen=True)
class Patch:
    """Where a tensor's patch is among them, and the digests that it leads from and to."""

    before: str
    after: str
    start: int
    end: int


@dataclass
class Changes:
    """The patches of one upload, by tensor."""

    patches: dict[str, Patch] = field(default_factory=dict)
    size: int = 0
    digest: str = ""


@dataclass
class OfferRequest(NewVersionRequest):
    """Full weights. It is sent again after each round of uploads, until it makes a version."""

    manifest: list[TensorInfo]
    config: dict[str, Any] | None
    earlier: dict[str, str] = field(default_factory=dict)  # digests that it can patch from
    changes: Changes | None = None  # once it has uploaded the patches


@dataclass
class Recipe:
    """A tensor to store, as pieces of the tensors that were offered."""

    name: str
    shape: tuple[int, ...]
    pieces: list[Piece]
    transposed: bool = False  # In the pieces, the last two axes are the other way round.


@dataclass
class OfferReply:
    version: int | None = None
    recipes: list[Recipe] = field(default_factory=list)  # The sender is to offer these instead.
    missing: list[str] = field(default_factory=list)
    patchable: list[str] = field(default_factory=list)


@dataclass
class UploadRequest:
    request_id: str
    pieces: list[Piece]
    tensors: Any = None  # their bytes, end to end; over HTTP they follow the JSON


@dataclass
class SleepRequest:
    mode: PauseMode


@dataclass
class LoanRequest:
    replica: str | None  # None for whichever shares its weights


@dataclass
class StepRequest:
    replica: str
    mode: Literal["wait", "abort"]
    id: str


@dataclass
class Loan:
    replica: str
    bridge_file: str
    version: int | None


@dataclass
class RollbackRequest(NewVersionRequest):
    version: int


@dataclass
class VerifyRequest(WithOrigin):
    selection: Selection


@dataclass
class Sampled:
    prompt: list[int]
    token_ids: list[int]
    logprobs: list[float]


@dataclass
class ReplicaEvidence:
    report: Verification  # its verdict is as far as the graph can tell without a model
    has_adapter: bool
    version: list[Sampled]
    base: list[Sampled]  # under the version's full weights, with no adapter


@dataclass
class Evidence:
    replicas: list[ReplicaEvidence]
    sketches: list[str]  # of the stored adapter, if the version has one


Req = TypeVar("Req")
Rep = TypeVar("Rep")


@dataclass(frozen=True)
class Route(Generic[Req, Rep]):
    """A method of a deployment that clients may call."""

    deployment: str
    method: str
    request: type[Req]
    reply: type[Rep]

    @cached_property
    def request_json(self) -> TypeAdapter[Req]:
        return TypeAdapter(self.request)

    @cached_property
    def reply_json(self) -> TypeAdapter[Rep]:
        return TypeAdapter(self.reply)


GENERATE = Route(ROUTER, "generate", GenerateRequest, Update)
SCORE = Route(ROUTER, "score", ScoreRequest, list[Score])
ABORT = Route(ROUTER, "abort", AbortRequest, type(None))
PAUSE = Route(ROUTER, "pause", PauseRequest, type(None))
RESUME = Route(ROUTER, "resume", ResumeRequest, type(None))
SLEEP = Route(ROUTER, "sleep", SleepRequest, type(None))
WAKE = Route(ROUTER, "wake", type(None), type(None))
LOAN = Route(ROUTER, "loan", LoanRequest, Loan)
BEGIN_STEP = Route(ROUTER, "begin_step", StepRequest, type(None))
TOKENIZE = Route(ROUTER, "tokenize", TokenizeRequest, list[int])
DETOKENIZE = Route(ROUTER, "detokenize", DetokenizeRequest, str)
TRAJECTORY = Route(ROUTER, "trajectory", SessionRequest, list[Trajectory])
CLOSE_SESSION = Route(ROUTER, "close_session", SessionRequest, type(None))
VERIFY = Route(ROUTER, "verify", VerifyRequest, list[Verification])
EVIDENCE = Route(ROUTER, "evidence", VerifyRequest, Evidence)
HEALTH = Route(ROUTER, "health", type(None), Health)
STATUS = Route(ROUTER, "status", type(None), Status)
HISTORY = Route(ROUTER, "history", history.HistoryRequest, history.History)
CALL = Route(ROUTER, "past_call", history.CallRequest, list[CallRecord])
ROLLOUTS = Route(ROUTER, "rollouts", history.RolloutsRequest, history.RolloutsPage)
SAVE_HISTORY = Route(ROUTER, "save_history", type(None), type(None))
PUBLISH = Route(WEIGHTS, "publish", PublishRequest, int)
OFFER = Route(WEIGHTS, "offer", OfferRequest, OfferReply)
UPLOAD = Route(WEIGHTS, "upload", UploadRequest, type(None))
ROLLBACK = Route(WEIGHTS, "rollback", RollbackRequest, int)
VERSIONS = Route(WEIGHTS, "versions", PolicyRequest, list[Version])
LATEST = Route(WEIGHTS, "latest", PolicyRequest, int)
PIN = Route(WEIGHTS, "pin", PinRequest, type(None))
DELETE_POLICY = Route(WEIGHTS, "delete_policy", PolicyRequest, type(None))

ROUTES: dict[str, Route[Any, Any]] = {
    route.method: route for route in list(globals().values()) if isinstance(route, Route)
}
# These run long, so they are streams, which end when their caller does.
STREAMS = (GENERATE, SCORE)
# These change weights or state, or give out others' text, so over HTTP they need the admin key.
CHANGES = (
    PAUSE,
    RESUME,
    SLEEP,
    WAKE,
    LOAN,
    BEGIN_STEP,
    PUBLISH,
    OFFER,
    UPLOAD,
    ROLLBACK,
    PIN,
    DELETE_POLICY,
    ROLLOUTS,
    SAVE_HISTORY,
)
