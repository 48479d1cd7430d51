"""The protocol of a backend: tokens in, tokens out."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollgraph.types import ImageSpan, LogprobsMode
from weights.adapter import Adapter, VersionKey
from weights.model.info import ModelInfo, SetupError

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Sharing = Literal["announced", "unannounced"]
"""Whether a trainer that changes an engine's weights in place says when."""

COLDEST = 1e-30  # at any lower temperature, the logits overflow float32
NO_ENCODER = "this pool's checkpoint takes only text: it lacks an image processor, or an encoder"
MIN_CONTEXT = 1024  # tokens: where less fits, something else is wrong with the memory
NOT_FINITE = "the model's logits are NaN or infinite"


class Shards(Protocol):
    """A replica's other processes, each with one object. Calls wait, and suit any thread."""

    count: int

    def start(self, create: Callable[[int], Any]) -> None:
        """`create` makes each one's object from its rank, 1 to `count`."""

    def call(self, method: str, *args: Any) -> None:
        """Call `method` on all of them at once."""

    def relay(self, method: str, value: Any, *args: Any) -> Any:
        """Call `method` on each in turn. Each gets the result of the one before as `value`."""

    def load_weights(self) -> None:
        """Call `load` on each, with its node's copy of the folder that the backend was given."""

    def check(self) -> None:
        """Raise if one has died."""


@dataclass(frozen=True)
class EngineSpec:
    """What a replica asks of its engine, besides the pool's `engine` options."""

    model: ModelInfo
    dtype: Dtype = "auto"
    logprobs_mode: LogprobsMode = "processed"
    max_sequences: int = 64
    cpus: int = 1
    gpus: float = 0
    shards: Shards | None = None
    sharing: Sharing | None = None
    may_shorten: bool = False  # the config sets no `max_model_len`, so the memory may decide it

    def context_within(self, room: int, remedy: str) -> int:
        """The context of an engine whose cache can hold `room` tokens of one sequence.

        A shortened one is a power of two, so that replicas and restarts nearly always agree on it.
        """
        wanted = self.model.max_model_len
        if room >= wanted:
            return wanted
        if self.may_shorten and room >= MIN_CONTEXT:
            return 1 << (room.bit_length() - 1)
        raise SetupError(
            f"the cache holds {room} tokens, and max_model_len is {wanted}: lower that, or {remedy}"
        )


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to pick a prompt's tokens. Steps apply in the order of the fields, as in vLLM."""

    max_tokens: int  # already cut to the room that the context has left
    end_token_ids: frozenset[int] = frozenset()  # these end a rollout
    grammar: str | None = None  # see grammar.py
    min_tokens: int = 0
    early_token_ids: frozenset[int] = frozenset()  # these are banned for the first `min_tokens`
    logit_bias: dict[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # counts tokens of the prompt and the output
    frequency_penalty: float = 0.0  # counts tokens of the output
    presence_penalty: float = 0.0  # counts tokens of the output
    temperature: float = 1.0  # 0 takes the likeliest token, and skips min_p, top_k and top_p
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    clarifier: int | None = None  # switches entropy decoding on, with this clarifying token
    logprobs_mode: LogprobsMode = "processed"
    top_logprobs: int = 0
    mask: bool = False  # report the tokens that could have been drawn
    routed_experts: bool = False  # report the experts that each position used
    seeded: bool = False  # if not, a backend may ignore the samples' seeds

    def finish(self, token_id: int, count: int) -> Literal["stop", "length"] | None:
        """Whether a rollout ends with `token_id`, its `count`th."""
        if token_id in self.end_token_ids:
            return "stop"
        return "length" if count >= self.max_tokens else None

    @property
    def counts_output(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)

    @property
    def truncates(self) -> bool:
        return bool(self.temperature and (self.min_p or self.top_k or self.top_p < 1))

    @property
    def divisor(self) -> float:
        """What the logits are divided by."""
        return max(self.temperature, COLDEST) if self.temperature else 1.0

    @property
    def reshapes(self) -> bool:
        """Whether anything besides the temperature changes the model's distribution."""
        adjusted = self.min_tokens or self.logit_bias or self.repetition_penalty != 1
        return bool(adjusted or self.grammar or self.counts_output or self.truncates)

    @property
    def is_tempered(self) -> bool:
        """Whether it draws from, and reports, the distribution under temperature alone."""
        return not self.reshapes and (self.logprobs_mode != "raw" or self.divisor == 1)

    @property
    def equal_modes(self) -> set[LogprobsMode]:
        """The modes that give the same numbers as `logprobs_mode`, under these options."""
        alike: set[LogprobsMode] = {"temperature"}
        if not self.reshapes:
            alike.add("processed")
        if self.temperature in (0, 1):
            alike.add("raw")
        return alike if self.logprobs_mode in alike else {self.logprobs_mode}


@dataclass(frozen=True)
class Sample:
    """One rollout that an engine is to make, or to go on with."""

    id: int
    seed: int  # 64 bits that fix its random draws
    token_ids: list[int] = field(default_factory=list)  # sampled so far, if it is a continuation


@dataclass(frozen=True)
class ImageInput:
    """An image's file, and the tokens that stand for it in a prompt, from `start` on."""

    data: bytes = field(repr=False)
    start: int
    token_ids: list[int] = field(repr=False)
    processor: dict[str, Any] = field(repr=False)  # as in `ImageLayout`, so alike on every pool
    grid: tuple[int, int] | None = None  # as in `ImageSpan`

    @cached_property
    def span(self) -> ImageSpan:
        return ImageSpan(self.start, self.start + len(self.token_ids), self.grid)

    @cached_property
    def digest(self) -> bytes:
        """Images of one size have the same tokens, so a cache must tell them apart by this."""
        return hashlib.sha256(self.data).digest()


@dataclass(frozen=True)
class Steering:
    """Adds `vector` to the output of one decoder block, at every position from `start` on."""

    layer: int
    vector: list[float]
    start: int


@dataclass(frozen=True)
class Generation:
    """Samples of one prompt; never more than the engine's `max_sequences`."""

    version: VersionKey
    prompt: list[int]
    sampling: SamplingParams
    samples: list[Sample]
    # Only tasks with equal salts share cached prefixes, so it must cover steering.
    # The engine itself keeps apart the prefixes that have different images.
    salt: str = ""
    image_inputs: tuple[ImageInput, ...] = ()
    steering: Steering | None = None

    @property
    def ids(self) -> list[int]:
        return [sample.id for sample in self.samples]


@dataclass(frozen=True)
class Scoring:
    """Asks for the logprobs of `token_ids[start:]`."""

    version: VersionKey
    token_ids: list[int]
    id: int
    start: int = 1
    temperature: float = 1.0
    top_logprobs: int = 0
    salt: str = ""
    image_inputs: tuple[ImageInput, ...] = ()

    @property
    def ids(self) -> list[int]:
        return [self.id]


Task = Generation | Scoring


class Prefill(NamedTuple):
    """How an engine came to a sample's first token."""

    cached_tokens: int  # of the prompt and `Sample.token_ids`
    began_at: float | None = None  # this node's `time.monotonic()`, when its wait for room ended


@dataclass(slots=True)
class Token:
    """The next token of a sample or of a scoring. The top lists hold only possible tokens."""

    id: int
    token_id: int
    logprob: float
    top_token_ids: list[int] | None = None
    top_logprobs: list[float] | None = None
    rank: int | None = None  # given only with the top lists
    mask: list[int] | None = None
    finish: Literal["stop", "length"] | None = None
    forced: bool | None = None  # whether a decoder chose it; None if there is no decoder
    confidence: float | None = None  # cot_decoding's score, on the first token
    temperature: float = 1.0  # as in `Rollout.temperatures`
    offset: float | None = 0.0  # as in `Rollout.logprob_offsets`
    # [positions, layers, k], for the positions before this token that the task's earlier tokens of
    # this sample have not covered. So its first token covers the prompt and `Sample.token_ids`.
    # Layers are all the decoder's; one with no experts has zeros.
    routed_experts: NDArray[np.unsignedinteger] | None = None
    prefill: Prefill | None = None  # on the first token that a task gives a sample

    def note_tempered(self, logprob: float | None, certain: bool) -> None:
        """Take its logprob under temperature alone, and whether it had no alternative."""
        if certain:
            self.temperature = 0.0
        else:
            self.offset = None if logprob is None else logprob - self.logprob


@dataclass(slots=True)
class SampleError:
    """One sample or scoring has failed, and the engine is well."""

    id: int
    message: str
    finish: ClassVar = "error"  # it ends its sample, as a token with a `finish` does


Result = Token | SampleError


class Stepper(Protocol):
    """The part of a backend that computes."""

    def add(self, task: Task) -> None:
        """Queue a task whose version is loaded, or is 0."""

    def abort(self, ids: set[int]) -> None:
        """Drop samples or scorings. Unknown ids are passed over."""

    def step(self) -> list[Result]:
        """Make a little progress: any number of tokens. Called while any task is unfinished."""


class Backend(Stepper, Protocol):
    """An engine. One thread makes the calls, unless noted. If `step` raises, the engine is dead."""

    device: str  # its kind, such as `cpu` or `cuda`
    dtype: str
    max_model_len: int  # from `EngineSpec.context_within`

    def load_adapter(self, version: VersionKey, adapter: Adapter) -> set[str]:
        """Returns the modules that the engine will apply, as read back from its own state.

        It is called from another thread, while steps go on. The arrays are only lent, and may
        not be contiguous. An empty adapter makes `version` a name for the base weights.
        """

    def unload_adapter(self, version: VersionKey) -> None:
        """Free a version that no task uses, and what was computed under it."""

    def load_weights(self, folder: Path | None) -> None:
        """Run on a checkpoint's weights, or on the configured ones; after `sleep` too.

        It is called only while there are no tasks. Adapters stay loaded, and cached prefixes go.
        It raises unless every tensor was applied and none is lacking. The engine is then dead.
        """

    def sleep(self) -> None:
        """Give up the memory of weights and cache, until `load_weights`. No task is running."""

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prefixes. False if running work prevents that."""

    def check(self) -> None:
        """Raise if the engine has died, even while idle. Called from another thread."""

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class SharingBackend(Backend, Protocol):
    """A backend under `EngineSpec.sharing`. Its weights never move, and stay during a sleep."""

    def describe_weights(self) -> dict[str, Any]:
        """How another process opens them: see `rollgraph.shared_weights.bridge`."""

    def wake(self) -> None:
        """End a sleep with the weights as they are."""


def require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise SetupError(f"{module} is not installed on this node: pip install '.[{extra}]'")
