"""The router's record of work: a call has a request per prompt, and a request has n samples."""

import hashlib
from array import array
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from deployments.backends.base import Generation, ImageInput, Sample, SamplingParams, Scoring
from deployments.protocol import Assignment, Decoder, TextRules
from rollgraph.errors import RollgraphError
from rollgraph.protocol.options import Options, ScoreOptions
from rollgraph.types import FinishReason, Rollout
from weights.adapter import VersionKey, base_key


class Caller(Protocol):
    stream: bool

    def gained(self, sample: "SampleState", gained: Rollout) -> None: ...

    def finished(self, request: "Request") -> None: ...


@dataclass(eq=False, slots=True)
class SampleState:
    request: "Request"
    number: int
    rollout: Rollout
    held_text: str = ""
    given: bool = False  # the caller brought some of its tokens
    # While it is on a replica. Each placement has a new ticket, so a late report finds nothing.
    attempt_id: int | None = None
    connection_id: str = ""
    version: int = 0
    ending: FinishReason | None = None  # it has been preempted, to end for this reason
    bound_for: str | None = None  # it has been preempted, to go on at the replica of this session
    heard_at: float | None = None
    moved_at: int = -1  # its length when it was last moved as a straggler
    detours: int = 0  # how often it went to other replicas after a fault


@dataclass(eq=False, kw_only=True)
class Request:
    caller: Caller
    index: int
    prompt: list[int]
    options: Options | ScoreOptions
    version: VersionKey
    base: int = 0  # the version whose full weights it runs on
    awaits_version: bool = False  # it came during a pause, and takes the latest when it is let in
    targets: frozenset[str]  # a replica with one of these tags can honour all of it
    resume_targets: frozenset[str]  # and with one of these, go on from the middle
    detour: frozenset[str] = frozenset()  # after a fault: the replicas that have not failed it
    sampling: SamplingParams | None = None  # None for a scoring
    decoder: Decoder | None = None
    image_inputs: tuple[ImageInput, ...] = ()
    reply_key: bytes | None = None  # of the request, if its reply may be cached
    start: int = 1  # of a scoring
    repeat: int = 0
    entropy: str = ""  # fixes its draws, if it has no seed
    continued: bool = False  # the caller brought rollouts
    text: str | None = None  # of the prompt, in a session
    prefers: str | None = None  # the replica that has its session's cache
    needs_length_probe: bool = False  # one sample runs ahead, to show how long the others will be
    begun: bool = False  # more than a scout has been placed
    accepted_at: float | None = None  # until its first token
    samples: list[SampleState] = field(default_factory=list)
    waiting: list[SampleState] = field(default_factory=list)
    unfinished: int = 0
    completed: int = 0  # ended with `stop` or `length`
    order: int = 0  # of acceptance
    crash_count: int = 0  # replicas lost while they ran it
    failure: RollgraphError | None = None  # no replica could be found for it

    @cached_property
    def key(self) -> int:
        return hash((self.options.policy, *self.prompt))

    @cached_property
    def salt(self) -> str:
        """Keeps apart the caches of equal ids that stand for different images."""
        digests = [
            hashlib.sha256(image_input.data).hexdigest() for image_input in self.image_inputs
        ]
        return repr([self.options.cache_salt, *digests]) if digests else self.options.cache_salt

    @property
    def wanted(self) -> frozenset[str]:
        """The tags of the replicas that may be given it now."""
        return self.detour or self.targets

    @property
    def can_end_early(self) -> bool:
        stop = isinstance(self.options, Options) and self.options.stop
        return bool(self.sampling and (self.sampling.end_token_ids or stop))

    @property
    def has_enough(self) -> bool:
        first = self.options.first if isinstance(self.options, Options) else None
        return first is not None and self.completed >= first

    def add_samples(self, rollouts: list[Rollout]) -> None:
        for number, rollout in enumerate(rollouts):
            sample = SampleState(self, number, rollout)
            self.samples.append(sample)
            if rollout.finish_reason is None:
                self.waiting.append(sample)
                self.unfinished += 1
            self.completed += rollout.finish_reason in ("stop", "length")

    def work(self, samples: dict[int, SampleState]) -> Assignment:
        """What to send a replica for `samples`, by ticket. Each goes on from its last token."""
        options, salt = self.options, self.salt
        # To an engine, the full weights that it has are version 0.
        version = base_key(0) if self.version == base_key(self.base) else self.version
        if self.sampling is None or not isinstance(options, Options):
            [(attempt_id, sample)] = samples.items()
            start = self.start + len(sample.rollout.token_ids)
            temperature, top = options.temperature, options.top_logprobs
            task = Scoring(
                version, self.prompt, attempt_id, start, temperature, top, salt, self.image_inputs
            )
            return Assignment(task, base=self.base)
        started = self._samples(samples, options.seed)
        # Every backend must keep to the streams, so that a rollout which starts again is the same.
        sampling = replace(self.sampling, seeded=True)
        return Assignment(
            Generation(version, self.prompt, sampling, started, salt, self.image_inputs),
            TextRules(options.stop, options.skip_special_tokens),
            {
                attempt_id: len(sample.rollout.text)
                for attempt_id, sample in samples.items()
                if sample.rollout.text
            },
            self.caller.stream,
            options.first and options.first - self.completed,
            self.base,
            self.decoder,
        )

    def _samples(self, samples: dict[int, SampleState], seed: int | None) -> list[Sample]:
        entropy = self.entropy if seed is None else seed
        family = hashlib.blake2b(array("i", self.prompt), digest_size=8)
        family.update(f"{len(self.prompt)} {entropy} {self.repeat} ".encode())
        started = []
        for attempt_id, sample in samples.items():
            member = family.copy()
            member.update(str(sample.number).encode())
            stream = int.from_bytes(member.digest())
            started.append(Sample(attempt_id, stream, list(sample.rollout.token_ids)))
        return started
