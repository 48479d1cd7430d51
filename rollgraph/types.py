"""What goes into a call and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollgraph.arrays import Array, WithArrays
from rollgraph.timings import Timings

FinishReason = Literal["stop", "length", "abort", "deadline", "error"]
LogprobsMode = Literal["processed", "temperature", "raw"]
Verdict = Literal["ok", "adapter_missing", "wrong_base", "wrong_weights", "rounded_away", "error"]
PauseMode = Literal["abort", "wait", "keep"]
TurnStatus = Literal["began", "continued", "retried", "forked"]
ForkReason = Literal[
    "branch", "edited", "reasoning_dropped", "tools_changed", "policy_changed", "template"
]

PromptInput = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Raw text (no template is applied), token ids, or chat messages."""


@dataclass(init=False)
class Prompt:
    """A prompt with options of its own, and metadata that comes back on its group.

    An option that is None leaves the value of the call, or of the client.
    """

    input: PromptInput
    metadata: Any
    options: dict[str, Any]

    def __init__(self, input: PromptInput, metadata: Any = None, **options: Any) -> None:
        self.input = input
        self.metadata = metadata
        self.options = {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class Span:
    """`token_ids[start:end]` of a rollout were sampled under `version`, on `replica`."""

    version: int
    start: int
    end: int
    replica: str


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A reply's place in its session. `token_ids[start:end]` of its trajectories are the reply.

    `parent` is the id of the last reply that its prompt sent back. `reason` says why it forked.
    """

    id: str
    parent: str | None
    status: TurnStatus
    reason: ForkReason | None
    start: int
    end: int
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class ImageSpan:
    """`token_ids[start:end]` of a prompt or a trajectory stand for one image.

    `grid` has their rows and columns, if the model's positions follow them, as Qwen's do.
    """

    start: int
    end: int
    grid: tuple[int, int] | None = None


@dataclass(frozen=True)
class ImageLayout:
    """How the model saw some image files. `Batch.model_inputs` makes its arguments from this."""

    processor: dict[str, Any]  # the settings of transformers' image processor
    token_id: int  # of the tokens whose embeddings an image replaces
    spans: list[ImageSpan]  # one for each image


@dataclass(kw_only=True, eq=False)
class Rollout(WithArrays):
    """One sample. `token_ids` are the sampled ids, the stop token included.

    `ranks` come with the top lists, and count from 1. `sampling_mask` has, for each token, the ids
    that could have been drawn in its place. Under a decoder, `forced` marks the tokens that it put
    there and the model did not sample; `confidence` is `cot_decoding`'s score.

    `Batch.log_ratio` reads two more numbers for each token. `temperatures` has what its logits were
    divided by, or 0 if it had no alternative. Its logprob plus its entry in `logprob_offsets` is
    its logprob under that temperature alone; an entry is None if the engine could not tell. Each
    list is None if it would be all 1, or all 0.

    `routed_experts` is `[positions, layers, k]`: the experts that each token of the prompt and the
    output used, but the last, which the model never read. It is empty if there is no output.
    """

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    ranks: list[int] | None = None
    sampling_mask: list[list[int]] | None = None
    forced: list[bool] | None = None
    confidence: float | None = None
    temperatures: list[float] | None = None
    logprob_offsets: list[float | None] | None = None
    weight_versions: list[Span] = field(default_factory=list)
    routed_experts: Array | None = field(default=None, repr=False)
    turn: Turn | None = None  # in a session, once it has finished


@dataclass(kw_only=True)
class Group:
    """The `n` rollouts of one prompt.

    `repeat` counts the earlier prompts of the call with the same ids; it is part of the seed.
    `image_layout` is about the files in `options["images"]`.
    """

    index: int
    prompt_token_ids: list[int]
    rollouts: list[Rollout]
    policy: str
    options: dict[str, Any]
    logprobs_mode: LogprobsMode
    metadata: Any = None
    repeat: int = 0
    image_layout: ImageLayout | None = None
    timings: Timings | None = field(default=None, repr=False, compare=False)


@dataclass(kw_only=True, eq=False)
class Trajectory(WithArrays):
    """One conversation of a session, exactly as the model saw it.

    `mask` marks the sampled tokens. Elsewhere `logprobs` is 0. Spans cover only the rollouts.
    `finish_reason` is that of the last turn. `temperatures` and `logprob_offsets` are as in a
    `Rollout`, with an entry for each of `token_ids`. `routed_experts` has one for each but the
    last, if every turn asked for them.
    """

    token_ids: list[int]
    mask: list[bool]
    logprobs: list[float]
    weight_versions: list[Span]
    finish_reason: FinishReason | None
    policy: str
    logprobs_mode: LogprobsMode
    turns: list[Turn] = field(default_factory=list)  # Branches share their first ones.
    temperatures: list[float] | None = None
    logprob_offsets: list[float | None] | None = None
    routed_experts: Array | None = field(default=None, repr=False)
    images: list[str] = field(default_factory=list, repr=False)  # as data URLs
    image_layout: ImageLayout | None = None


@dataclass(kw_only=True)
class Score:
    """The logprobs of a sequence's tokens, from the call's `start` on."""

    logprobs: list[float]
    version: int | None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    ranks: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Version:
    """A stored version. `digest` is the SHA-256 of its weights file, or of its list of tensors.

    `base` is the version of `base_policy` whose full weights it runs on: its own number, if it has
    full weights. `base_digest` is that version's digest, or for 0 the checkpoint's.
    `error` says why it cannot be served, if it was found damaged.
    """

    number: int
    digest: str
    metadata: dict[str, Any]
    pinned: bool
    base: int = 0
    base_digest: str = ""
    error: str | None = None
    base_policy: str = "default"


@dataclass(frozen=True, kw_only=True)
class Verification:
    """How far one replica's logprobs are from the trainer's model, or from a float32 reference.

    `digest` is that of the adapter which the replica loaded. `ok` allows for its rounding.
    """

    replica: str
    pool: str
    backend: str
    dtype: str
    approximate: bool
    version: int
    digest: str | None
    mean_gap: float | None
    max_gap: float | None
    verdict: Verdict
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"
