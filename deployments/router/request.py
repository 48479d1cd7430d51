"""The router's record of work: a call has a request for each prompt, and a request has samples."""

import enum
import hashlib
from array import array
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from deployments.backends.base import Generation, ImageInput, Sample, SamplingParams, Scoring
from deployments.protocol import Assignment, Decoder, TextRules
from deployments.router.sessions.plan import TurnPlan
from deployments.router.stopwatch import Lap, Stopwatch
from rollgraph.arrays import Array
from rollgraph.errors import RollgraphError
from rollgraph.protocol.options import Options, ScoreOptions, Selection
from rollgraph.types import FinishReason, ImageLayout, Rollout
from weights.adapter import CONFIGURED, VersionKey
from weights.api import Wanted

NO_VERSION = -1  # a request's version number until one is chosen

Tags = frozenset[str]
"""A set of replicas. Each replica has two tags: its pool and backend, and its own id."""


@dataclass(frozen=True, kw_only=True)
class _Spec:
    index: int  # in its call
    prompt: list[int]
    options: Selection
    wanted_version: Wanted | VersionKey  # a key, if an earlier send of the call was given one
    eligible_tags: Tags  # the replicas that can honour all of it
    resumable_tags: Tags  # those of them that can also go on from the middle of a sample
    image_inputs: tuple[ImageInput, ...] = ()

    @cached_property
    def prompt_key(self) -> int:
        return hash((self.options.policy, *self.prompt))

    @cached_property
    def lineage(self) -> tuple[object, ...]:
        """What prompts with a cached start in common have alike. A later turn may add images."""
        return self.options.cache_salt, *(image.digest for image in self.image_inputs[:1])


@dataclass(frozen=True, kw_only=True)
class ScoreSpec(_Spec):
    """Asks for the logprobs of the prompt's tokens, from `start` on."""

    options: ScoreOptions
    start: int


@dataclass(frozen=True, kw_only=True)
class GenerateSpec(_Spec):
    """Asks for a group of rollouts of the prompt."""

    options: Options
    sampling: SamplingParams
    decoder: Decoder | None = None
    empty_routing: Array | None = None  # `routed_experts` with no positions, if it asks for them
    image_layout: ImageLayout | None = None
    entropy: str = ""  # fixes the draws, if the options have no seed
    repeat: int = 0  # how many equal prompts come before this one in its call
    continued: bool = False  # the caller brought rollouts to go on from
    finished_before: frozenset[int] = frozenset()  # the numbers of those that needed no more
    cache_key: bytes | None = None  # if its response may be cached
    turn: TurnPlan | None = None  # in a session
    preferred_replica: str | None = None  # the one that ran its session's last turn

    def seed(self, number: int) -> int:
        """The seed of the sample with this number. It is the same on every replica."""
        entropy = self.entropy if self.options.seed is None else self.options.seed
        text = f"{len(self.prompt)} {entropy} {self.repeat} {number}"
        member = self._prompt_hash.copy()
        member.update(text.encode())
        return int.from_bytes(member.digest())

    @cached_property
    def _prompt_hash(self) -> hashlib.blake2b:
        return hashlib.blake2b(array("i", self.prompt), digest_size=8)


class Caller(Protocol):
    """Whoever waits for a request's results."""

    stream: bool

    def accepted(self, request: "Request") -> None: ...

    def progressed(self, sample: "SampleState", delta: Rollout) -> None: ...

    def finished(self, request: "Request") -> None: ...


class Stage(enum.IntEnum):
    """How much of a request has been placed. Lower stages go first in the queue."""

    BEGUN = 0
    NEEDS_LENGTH_PROBE = 1  # one sample is to run ahead, and show how long the others will be
    NEW = 2  # nothing has been placed, or only the length probe


@dataclass(eq=False, slots=True)
class SampleState:
    """One rollout as far as it has been reported, and where it runs."""

    request: "Request"
    number: int
    rollout: Rollout
    held_text: str = ""  # may yet prove to be a stop string or half a character
    given: bool = False  # the caller brought some of its tokens
    # Each placement is a new attempt, so a late report of an earlier one finds nothing.
    attempt_id: int | None = None
    connection_id: str = ""
    version: int = 0
    ending: FinishReason | None = None  # it has been preempted, to end for this reason
    bound_for: str | None = None  # it has been preempted, to go on at this connection's replica
    heard_at: float | None = None
    moved_at: int = -1  # its length when it was last moved as a straggler
    detours: int = 0  # how often it went to other replicas after a fault
    laps: list[Lap] = field(default_factory=list)  # one for each attempt


class Request:
    """A spec, and the state of the work on it."""

    def __init__(
        self, spec: GenerateSpec | ScoreSpec, caller: Caller, rollouts: list[Rollout]
    ) -> None:
        self.spec = spec
        self.caller = caller
        self.version = VersionKey(spec.options.policy, NO_VERSION)
        self.base = CONFIGURED
        self.samples = [SampleState(self, *numbered) for numbered in enumerate(rollouts)]
        self.waiting = [sample for sample in self.samples if not sample.rollout.finish_reason]
        self.unfinished = len(self.waiting)
        self.completed = sum(rollout.finish_reason in ("stop", "length") for rollout in rollouts)
        self.order = 0  # of acceptance
        self.accepted_at: float | None = None  # kept until its first token
        self.stage = Stage.NEW
        self.resumes = False  # a sample has to go on from the middle
        self.detour: Tags = frozenset()  # after a fault: the replicas that have not failed it
        self.crash_count = 0  # of replicas that were lost while they ran it
        self.failure: RollgraphError | None = None  # why it could not be run
        self.stopwatch = Stopwatch(self.unfinished)
        self.last_to_end: SampleState | None = None

    @property
    def has_version(self) -> bool:
        return self.version.number != NO_VERSION

    @property
    def follows_updates(self) -> bool:
        return isinstance(self.spec, GenerateSpec) and self.spec.options.on_update == "switch"

    @property
    def eligible_tags(self) -> Tags:
        """The replicas that may be given it now."""
        spec = self.spec
        return self.detour or (spec.resumable_tags if self.resumes else spec.eligible_tags)

    @property
    def has_enough(self) -> bool:
        first = self.spec.options.first if isinstance(self.spec, GenerateSpec) else None
        return first is not None and self.completed >= first

    def assignment(self, attempts: dict[int, SampleState]) -> Assignment:
        """What to send a replica for these samples. Each goes on from its last token."""
        spec = self.spec
        images = spec.image_inputs
        # To an engine, the full weights that it has are version 0.
        version = CONFIGURED.key if self.version == self.base.key else self.version
        salt = spec.options.cache_salt
        if isinstance(spec, ScoreSpec):
            [(id, sample)] = attempts.items()
            start = spec.start + len(sample.rollout.token_ids)
            temperature = spec.options.temperature
            top = spec.options.top_logprobs
            task = Scoring(version, spec.prompt, id, start, temperature, top, salt, images)
            return Assignment(task, base=self.base)
        rollouts = {id: sample.rollout for id, sample in attempts.items()}
        samples = [
            Sample(id, spec.seed(sample.number), list(sample.rollout.token_ids))
            for id, sample in attempts.items()
        ]
        # Every backend must keep to the seeds, so that a rollout which starts again is the same.
        sampling = replace(spec.sampling, seeded=True)
        return Assignment(
            task=Generation(version, spec.prompt, sampling, samples, salt, images),
            rules=TextRules(spec.options.stop, spec.options.skip_special_tokens),
            sent_chars={id: len(rollout.text) for id, rollout in rollouts.items() if rollout.text},
            stream=self.caller.stream,
            enough=spec.options.first and spec.options.first - self.completed,
            base=self.base,
            decoder=spec.decoder,
            empty_routing=spec.empty_routing,
            sent_routing={
                id: len(rollout.routed_experts)
                for id, rollout in rollouts.items()
                if rollout.routed_experts is not None
            },
        )
