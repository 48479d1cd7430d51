"""Guesses a sequence's next tokens from other rollouts of its prompt. No tensors.

A step of few sequences waits for memory, so a few more rows cost little. Every token is still
drawn from its true logits with its own noise, and a guess only says which logits to compute ahead.
So drafts change a rollout and its logprobs only by rounding.
"""

from collections import OrderedDict
from collections.abc import Iterable

from deployments.backends.base import Generation, Task
from deployments.backends.pytorch.scheduler import Sequence

# A longer match earns a longer guess: the tokens that match, and those that are guessed.
MATCHES = ((12, 6), (6, 3), (3, 2), (2, 1))
ROLLOUTS_PER_PROMPT = 16
MAX_TOKENS = 1 << 23  # remembered in all


class NgramProposer:
    """Owns recent rollouts. Their tokens are characters, so that `str.rfind` does the search."""

    def __init__(self) -> None:
        self._ended: OrderedDict[int, list[str]] = OrderedDict()  # by prompt, the oldest first
        self._tokens = 0  # in those
        self._live: dict[Sequence, tuple[int, str]] = {}

    def remember(self, sequence: Sequence) -> None:
        """Keep the output of a sequence that has ended, under whichever version."""
        if isinstance(task := sequence.task, Generation):
            key = _key(task)
            text = _text(sequence.tokens[max(0, len(task.prompt) - MATCHES[0][0]) :])
            earlier = self._ended.pop(key, [])
            self._ended[key] = [*earlier, text][-ROLLOUTS_PER_PROMPT:]
            self._tokens += _size(self._ended[key]) - _size(earlier)
            while self._tokens > MAX_TOKENS:
                self._tokens -= _size(self._ended.popitem(last=False)[1])

    def guess(self, sequences: list[Sequence]) -> list[list[int]]:
        """For each, what followed its last tokens in itself, a sibling or an earlier rollout."""
        known, self._live = self._live, {}
        for sequence in sequences:
            key, text = known.get(sequence) or (_key(sequence.task), "")
            self._live[sequence] = key, text + _text(sequence.tokens[len(text) :])
        guesses = []
        for key, text in self._live.values():
            siblings = [other for prompt, other in self._live.values() if prompt == key]
            guesses.append(_following(text, [*siblings, *self._ended.get(key, ())]))
        return guesses


def _following(text: str, sources: list[str]) -> list[int]:
    for matched, guessed in MATCHES:
        ending = text[-matched:]
        for source in reversed(sources):
            if (found := source.rfind(ending, 0, -1)) >= 0:
                start = found + len(ending)
                return list(map(ord, source[start : start + guessed]))
    return []


def _size(texts: list[str]) -> int:
    return sum(map(len, texts))


def _key(task: Task) -> int:
    return hash((task.salt, *task.prompt)) if isinstance(task, Generation) else 0


def _text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
