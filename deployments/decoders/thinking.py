"""`thinkdeeper` and `autothink`: hold a thought between a least and a most number of tokens."""

import random
from collections import deque
from dataclasses import dataclass

from deployments.backends.base import SamplingParams, Steering, Token
from deployments.backends.capabilities import Capabilities
from deployments.decoders.driver import DecoderState, DrivenDecoder, Feed
from deployments.decoders.steering import Steerer
from rollgraph.errors import InvalidRequest

# A trainer's model is not steered, so its ratio needs each token's logprob without the steering.
# Steered tokens are held back, and this many are scored in one pass.
SCORED_TOGETHER = 16


@dataclass(frozen=True)
class ThinkingDecoder(DrivenDecoder):
    """The token ids that it may force, and the limits of a thought."""

    opening: list[int]
    closing: list[int]
    phrases: list[list[int]]  # each begins another thought
    min_tokens: int
    max_tokens: int
    max_thoughts: int
    steerer: Steerer | None = None

    def check(self, capabilities: Capabilities, sampling: SamplingParams) -> None:
        if self.steerer and not capabilities.steers:
            raise InvalidRequest("it cannot apply a steering_dataset", "steering_dataset")

    def begin(self, state: DecoderState) -> Feed:
        return _Thinker(self, state).feed


class _Thinker:
    """Owns one sample's output, and the tokens at its end that cannot be delivered yet."""

    def __init__(self, decoder: ThinkingDecoder, state: DecoderState) -> None:
        self._decoder = decoder
        self._state = state
        self._output: list[int] = []
        self._unsent: list[Token] = []  # the output's end, which may yet prove an early closing
        self._held: deque[Token] = deque()  # certain, but waiting to be scored
        self._scoring = False
        self._thoughts = 0
        self._thinking = True
        self._ended = False
        self._steering: Steering | None = None
        if not decoder.opening:
            self._look_for_steering()
        for token_id in state.sample.token_ids:
            self._note(token_id)
        self._force(decoder.opening[len(self._output) :])
        self._settle(changed=True)

    def feed(self, token: Token) -> None:
        if self._scoring:
            self._take_score(token.logprob)
            return
        decoder = self._decoder
        steering = self._steering
        forced = []
        marker = [*self._output[len(self._output) + 1 - len(decoder.closing) :], token.token_id]
        # A closing can be taken back only if none of it has been delivered.
        whole = marker == decoder.closing and len(self._unsent) + 1 >= len(marker)
        if self._thinking and token.finish == "stop":
            forced = self._phrase() if self._length < decoder.min_tokens else decoder.closing
        elif self._thinking and whole and self._length + 1 - len(marker) < decoder.min_tokens:
            self._take_back(len(marker) - 1)
            forced = self._phrase()
        else:
            self._add(token)
        self._force(forced)
        self._settle(changed=bool(forced) or self._steering is not steering)

    @property
    def _length(self) -> int:
        """How many tokens follow the opening."""
        return len(self._output) - len(self._decoder.opening)

    def _settle(self, changed: bool) -> None:
        """Close a thought that is long enough, deliver what is certain, and redirect the engine."""
        decoder = self._decoder
        state = self._state
        if self._thinking and (
            self._length >= decoder.max_tokens or self._thoughts >= decoder.max_thoughts
        ):
            self._force(decoder.closing)
            changed = True
        certain = len(self._unsent) - self._doubtful()
        self._held += self._unsent[:certain]
        del self._unsent[:certain]
        while self._held and not self._steering:
            state.emit(self._held.popleft())
        if self._held and (self._ended or len(self._held) >= SCORED_TOGETHER):
            self._scoring = True
            state.score(self._output[: len(self._output) - len(self._unsent)], len(self._held))
        elif self._ended or changed:
            self._redirect()

    def _take_score(self, logprob: float) -> None:
        token = self._held.popleft()
        token.note_tempered(logprob, certain=not token.temperature)
        self._state.emit(token)
        if not self._held:
            self._scoring = False
            self._redirect()

    def _redirect(self) -> None:
        state = self._state
        if self._ended:
            state.cancel_all()
        else:
            starts = [(state.sample.seed, self._output)]
            state.go_on(starts, state.task.sampling, self._steering)

    def _doubtful(self) -> int:
        """How many of the last tokens may be the start of a closing."""
        if self._ended or not self._thinking:
            return 0
        closing = self._decoder.closing
        sizes = range(1, min(len(closing) - 1, len(self._unsent), self._length) + 1)
        return max((size for size in sizes if self._output[-size:] == closing[:size]), default=0)

    def _take_back(self, count: int) -> None:
        del self._output[len(self._output) - count :], self._unsent[len(self._unsent) - count :]
        if self._steering and self._steering.start >= len(self._state.task.prompt + self._output):
            self._steering = None

    def _phrase(self) -> list[int]:
        noise = random.Random(f"{self._state.sample.seed} {len(self._output)}")
        return noise.choice(self._decoder.phrases)

    def _force(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if not self._ended:
                self._add(self._state.forced(token_id, len(self._output) + 1))

    def _add(self, token: Token) -> None:
        self._unsent.append(token)
        self._ended = bool(token.finish)
        self._note(token.token_id)

    def _note(self, token_id: int) -> None:
        self._output.append(token_id)
        if self._thinking:
            self._thoughts += any(map(self._ends_with, self._decoder.phrases))
            self._thinking = not self._ends_with(self._decoder.closing)
        if self._length >= 0:
            self._look_for_steering()

    def _ends_with(self, token_ids: list[int]) -> bool:
        return self._length >= len(token_ids) and self._output[-len(token_ids) :] == token_ids

    def _look_for_steering(self) -> None:
        if self._decoder.steerer and not self._steering:
            history = self._state.task.prompt + self._output
            self._steering = self._decoder.steerer.match(history, self._state.tokenizer)
