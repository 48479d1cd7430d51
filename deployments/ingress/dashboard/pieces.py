"""A rollout's tokens as the page shades them: in pieces that are whole characters."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from deployments.ingress.responses import Json
from deployments.vocabulary import Speller, Vocabulary


@dataclass
class _Piece:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Pieces:
    """Owns the tokens that have not yet finished a character. They join the one that does."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._speller = Speller(vocabulary, prompt, skip_special=False)
        self._open = _Piece()

    def add(self, token_ids: Sequence[int], logprobs: Sequence[float], last: bool) -> list[Json]:
        """The pieces that these tokens finish. If they are the `last`, none is held back."""
        finished = []
        for token_id, logprob in zip(token_ids, logprobs, strict=True):
            self._open.text += self._speller.add(token_id)
            self._open.token_ids.append(token_id)
            self._open.logprobs.append(logprob)
            if self._open.text and not self._speller.rest:
                finished.append(self._close())
        if last and self._open.token_ids:
            self._open.text += self._speller.rest
            finished.append(self._close())
        return finished

    def _close(self) -> Json:
        piece, self._open = self._open, _Piece()
        return vars(piece)
