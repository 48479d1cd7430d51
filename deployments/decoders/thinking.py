"""`thinkdeeper` and `autothink`: hold a thought between a least and a most number of tokens."""

import random
from collections import deque
from dataclasses import dataclass

from deployments.backends.base import Steering, Token
from deployments.decoders.base import DecoderState, Feed
from deployments.decoders.steering import Steerer

# A trainer's model is not steered, so its ratio needs each token's logprob without the steering.
# Steered tokens are held back, and this many are scored in one pass.
SCORED_TOGETHER = 16


@dataclass(frozen=True)
class Thinking:
    opening: list[int]
    closing: list[int]
    phrases: list[list[int]]  # each begins another thought
    min_tokens: int
    max_tokens: int
    max_thoughts: int
    steerer: Steerer | None = None

    def begin(self, state: DecoderState) -> Feed:
        return _Thinker(self, state).feed


class _Thinker:
    def __init__(self, plan: Thinking, state: DecoderState) -> None:
        self._plan, self._state = plan, state
        self._output: list[int] = []
        self._unsent: list[Token] = []  # the output's end, which may yet prove an early closing
        self._held: deque[Token] = deque()  # certain, and before the unsent ones
        self._scoring = False
        self._thoughts, self._thinking, self._ended = 0, True, False
        self._steering: Steering | None = None
        if not plan.opening:
            self._look_for_steering()
        for token_id in state.sample.token_ids:
            self._note(token_id)
        self._force(plan.opening[len(self._output) :])
        self._settle(changed=True)

    def feed(self, token: Token) -> None:
        if self._scoring:
            self._take_score(token.logprob)
            return
        plan, steering, forced = self._plan, self._steering, []
        marker = [*self._output[len(self._output) + 1 - len(plan.closing) :], token.token_id]
        whole = marker == plan.closing and len(self._unsent) + 1 >= len(marker)  # and undelivered
        if self._thinking and token.finish == "stop":
            forced = self._phrase() if self._length < plan.min_tokens else plan.closing
        elif self._thinking and whole and self._length + 1 - len(marker) < plan.min_tokens:
            self._take_back(len(marker) - 1)
            forced = self._phrase()
        else:
            self._add(token)
        self._force(forced)
        self._settle(changed=bool(forced) or self._steering is not steering)

    @property
    def _length(self) -> int:
        """Of the thought."""
        return len(self._output) - len(self._plan.opening)

    def _settle(self, changed: bool) -> None:
        """Close a thought that is long enough, deliver what is certain, and redirect the engine."""
        plan, state = self._plan, self._state
        if self._thinking and (
            self._length >= plan.max_tokens or self._thoughts >= plan.max_thoughts
        ):
            self._force(plan.closing)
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
            state.cancel(set(state.branches))
        else:
            starts = [(state.sample.seed, self._output)]
            state.go_on(starts, state.task.sampling, self._steering)

    def _doubtful(self) -> int:
        if self._ended or not self._thinking:
            return 0
        closing = self._plan.closing
        sizes = range(1, min(len(closing) - 1, len(self._unsent), self._length) + 1)
        return max((size for size in sizes if self._output[-size:] == closing[:size]), default=0)

    def _take_back(self, count: int) -> None:
        del self._output[len(self._output) - count :], self._unsent[len(self._unsent) - count :]
        if self._steering and self._steering.start >= len(self._state.task.prompt + self._output):
            self._steering = None

    def _phrase(self) -> list[int]:
        noise = random.Random(f"{self._state.sample.seed} {len(self._output)}")
        return noise.choice(self._plan.phrases)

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
            self._thoughts += any(map(self._ends_with, self._plan.phrases))
            self._thinking = not self._ends_with(self._plan.closing)
        if self._length >= 0:
            self._look_for_steering()

    def _ends_with(self, token_ids: list[int]) -> bool:
        return self._length >= len(token_ids) and self._output[-len(token_ids) :] == token_ids

    def _look_for_steering(self) -> None:
        if self._plan.steerer and not self._steering:
            history = self._state.task.prompt + self._output
            self._steering = self._plan.steerer.match(history, self._state.tokenizer)
