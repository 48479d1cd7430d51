"""`text_offset`: the character of a completion's `text` in which each token begins."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from deployments.vocabulary import Speller, Vocabulary
from rollgraph.protocol.rollouts import extend
from rollgraph.types import Rollout


class Echo(NamedTuple):
    """A prompt as a reply repeats it."""

    text: str
    offsets: list[int]


def echo(vocabulary: Vocabulary, ids: list[int], given: str | None, add_special: bool) -> Echo:
    """The `given` text if `ids` are its tokens, and else the text that they spell."""
    if given is not None:
        encoding = vocabulary.tokenizer.encode(given, add_special_tokens=add_special)
        if encoding.ids == ids:
            offsets, reached = [], 0
            for start, end in encoding.offsets:
                # A span may leave out its token's leading space. An added token's is empty.
                offsets.append(min(start, reached) if end else reached)
                reached = max(reached, end)
            return Echo(given, offsets)
    speller = Speller(vocabulary, [], skip_special=False)
    pieces, offsets = [], []
    for token_id in ids:
        pieces.append(speller.add(token_id))
        offsets.append(speller.offset)
    # Some tokenizers drop the space that starts a sequence.
    dropped = int(vocabulary.spell(ids[:1]) == " " + vocabulary.text(ids[:1]))
    text = "".join(pieces)[dropped:] + speller.rest
    return Echo(text, [max(0, offset - dropped) for offset in offsets])


class Offsets:
    """Owns the offsets of one choice's sampled tokens, whole or streamed.

    A stop string may yet cut off the text of a streamed token. So the token waits here until the
    text has reached it.
    """

    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._length = 0  # of the text so far
        self._waiting: deque[tuple[Rollout, int]] = deque()  # each with its last offset
        self._offsets: deque[int] = deque()

    def settled(self, part: Rollout) -> Rollout:
        """The text of `part`, with the tokens whose offsets are now certain."""
        for token_id in part.token_ids:
            self._speller.add(token_id)
            self._offsets.append(self._speller.offset)
        self._waiting.append((part, self._speller.offset))
        self._length += len(part.text)
        ready = Rollout()
        while self._waiting and (part.finish_reason or self._waiting[0][1] <= self._length):
            extend(ready, self._waiting.popleft()[0])
        return replace(ready, text=part.text)

    def take(self, count: int) -> list[int]:
        """Of the next settled tokens. One that is not in the text is at its end."""
        return [min(self._offsets.popleft(), self._length) for _ in range(count)]
