"""Tokens and text in the middle of a sequence.

A tokenizer takes whatever it is given for the start of one, and so may add or drop a space there.
"""

import codecs
import functools
import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

ANCHOR = "\U000f0000"  # a private-use character, which tokenizers do not join to other text


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokenizers spell printable bytes as themselves, and the rest from U+0100 up."""
    plain = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = [byte for byte in range(256) if byte not in plain]
    return {chr(b): b for b in plain} | {chr(256 + i): b for i, b in enumerate(moved)}


class Vocabulary:
    """Owns what each token spells. A token's bytes may be only part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in self._added.items() if token.special}
        self.special_initials = {text[0] for text in self.special.values()}
        self._alphabet = _byte_alphabet() if "ByteLevel" in str(tokenizer.decoder) else None
        self._letter: int = tokenizer.token_to_id("a") or 0
        self.token_bytes = functools.cache(self._token_bytes)
        self.split_at_markers = functools.lru_cache(maxsize=1024)(self._split_at_markers)
        self._anchor = "" if self.spell(self.encode("a")) == "a" else ANCHOR
        self._anchor_ids = self.encode(self._anchor)

    @classmethod
    def from_json(cls, tokenizer_json: str) -> "Vocabulary":
        return cls(Tokenizer.from_str(tokenizer_json))

    def added_id(self, text: str) -> int | None:
        """The id of a marker that is one token."""
        token_id: int | None = self.tokenizer.token_to_id(text)
        return token_id if token_id in self._added else None

    def markers_in(self, text: str) -> list[str]:
        """Those that are one token each."""
        contents = (token.content for token in self._added.values())
        return [one for one in contents if len(one.strip()) > 2 and one in text]

    def _split_at_markers(self, text: str) -> tuple[str | int, ...]:
        """The text in pieces, with an id for each marker that is one token."""
        if not (markers := self.markers_in(text)):
            return (text,) if text else ()
        before, marker, after = text.partition(max(markers, key=len))
        token_id = self.added_id(marker)
        assert token_id is not None
        return (*self._split_at_markers(before), token_id, *self._split_at_markers(after))

    def piece(self, token_id: int) -> str:
        return self.tokenizer.id_to_token(token_id) or ""  # a model may pad its vocabulary

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of a text that starts a sequence."""
        # Unlike `encode`, this lets other threads run meanwhile.
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_piece(self, text: str) -> list[int]:
        """The ids of a text that follows other tokens. The anchor takes any added space."""
        ids, count = self.encode(self._anchor + text), len(self._anchor_ids)
        return ids[count:] if ids[:count] == self._anchor_ids else self.encode(text)

    def text(self, token_ids: list[int]) -> str:
        """The text of ids that start a sequence, with their special tokens."""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False))

    def spell(self, token_ids: Iterable[int]) -> str:
        """The text of ids that follow other tokens, with their special tokens."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_text(self, token_id: int) -> str:
        return self.spell([token_id])

    def _token_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id)
        if self._alphabet:
            if token_id in self._added or not all(letter in self._alphabet for letter in piece):
                return piece.encode()
            return bytes(self._alphabet[letter] for letter in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Between two letters, a decoder treats the token as neither the first nor the last.
        letter = self._letter
        before = self.text([letter])
        after = self.text([letter, letter]).removeprefix(before)
        between = self.text([letter, token_id, letter])
        return between.removeprefix(before).removesuffix(after).encode()


class Speller:
    """Spells the tokens that follow `before`, one at a time, in whole characters.

    tokenizers' `DecodeStream` will not do. With byte pieces, it raises on a stray byte after a
    whole character, which a sampler may well draw. Nor does it give up an unfinished character.
    """

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int], skip_special: bool) -> None:
        self._vocabulary = vocabulary
        self.skipped = vocabulary.special if skip_special else {}
        self.length = 0  # of the text so far
        self.offset = 0  # of the character in which the last token began
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._cut = b"".join(map(vocabulary.token_bytes, before[-3:]))  # may end in mid-character

    def add(self, token_id: int) -> str:
        """The characters that the token completes."""
        data = b"" if token_id in self.skipped else self._vocabulary.token_bytes(token_id)
        self.offset = self.length
        if not data:
            return ""
        if self._cut:
            self._begin(data)
        if waiting := self._decoder.getstate()[0]:
            self.offset += len((waiting + data[:1]).decode(errors="replace")) - 1
        text = self._decoder.decode(data)
        self.length += len(text)
        return text

    def extend(self, token_ids: list[int]) -> str:
        """The characters that these tokens complete. Far faster than `add`, but sets no offset."""
        if not self.skipped.keys().isdisjoint(token_ids):
            token_ids = [token_id for token_id in token_ids if token_id not in self.skipped]
        data = b"".join(map(self._vocabulary.token_bytes, token_ids))
        if data and self._cut:
            self._begin(data)
        text = self._decoder.decode(data)
        self.length += len(text)
        return text

    @property
    def rest(self) -> str:
        """What stands for an unfinished character, if no token follows."""
        return self._decoder.getstate()[0].decode(errors="replace")

    def _begin(self, data: bytes) -> None:
        if 0x80 <= data[0] < 0xC0:  # it goes on with the character that was cut
            self._decoder.decode(self._cut)
        self._cut = b""
