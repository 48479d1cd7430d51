"""A rollout's text, which is the same however its tokens are divided into parts."""

import functools
from collections.abc import Iterable

from tokenizers import Tokenizer

from deployments.protocol import TextRules
from deployments.vocabulary import Speller, Vocabulary

_vocabulary = functools.lru_cache(maxsize=4)(Vocabulary)


class Detokenizer:
    """Owns the text that has not been taken yet, and ends it at the first stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], rules: TextRules) -> None:
        vocabulary = _vocabulary(tokenizer)
        self._speller = Speller(vocabulary, prompt, rules.skip_special_tokens)
        self.has_stops = bool(rules.stop)
        self._reach = max(map(len, rules.stop), default=1) - 1
        self._text = ""
        self._taken = 0  # characters before `_text`
        self._stopped = False
        # A stop string counts in the text as it is returned, and also as the model said it.
        self._in_text = _Finder(rules.stop)
        initials = vocabulary.special_initials if rules.skip_special_tokens else set()
        self._in_said = _Finder([stop for stop in rules.stop if not initials.isdisjoint(stop)])

    def add(self, token_id: int, may_stop: bool = True) -> str | None:
        """Take a token. Returns the stop string that it completes; the text ends before that."""
        start = self._speller.length
        text = self._speller.add(token_id)
        self._text += text
        places = range(start, start + len(text))
        found = self._in_text.add(text, places)
        if skipped := self._speller.skipped.get(token_id):
            # No match begins inside it, or "end" would stop at a skipped <|endoftext|>.
            found += self._in_said.add(skipped, [start] + [None] * (len(skipped) - 1))
        else:
            found += self._in_said.add(text, places)
        if not (found and may_stop):
            return None
        place, stop = min(found)
        self._text = self._text[: place - self._taken]
        self._stopped = True
        return stop

    def extend(self, token_ids: list[int]) -> None:
        """Take tokens at which the text does not end."""
        if self.has_stops:  # one may begin in them
            for token_id in token_ids:
                self.add(token_id, may_stop=False)
        else:
            self._text += self._speller.extend(token_ids)

    def take(self) -> tuple[str, str]:
        """The new text that is certain, and the rest, which stands if the rollout ends here."""
        certain = max(0, len(self._text) - self._reach)
        taken, self._text = self._text[:certain], self._text[certain:]
        self._taken += certain
        return taken, self._text + ("" if self._stopped else self._speller.rest)


class _Finder:
    """Finds stop strings in a text that comes in pieces."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._tail = ""
        self._places: list[int | None] = []

    def add(self, piece: str, places: Iterable[int | None]) -> list[tuple[int, str]]:
        """The matches that end in `piece`, each with the place of its first character.

        `places` says where each character is in the rollout's text.
        """
        if not self._stops:
            return []
        searched = len(self._tail)
        tail, known = self._tail + piece, [*self._places, *places]
        self._tail, self._places = tail[-self._longest :], known[-self._longest :]
        found = []
        for stop in self._stops:
            at = tail.find(stop, max(0, searched - len(stop) + 1))
            if at >= 0 and (place := known[at]) is not None:
                found.append((place, stop))
        return found
