"""The tokenizer, as replies need it. A token's bytes may be only part of a character."""

import json
import re

from tokenizers import Tokenizer


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokenizers spell printable bytes as themselves, and the rest from U+0100 up."""
    plain = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = [byte for byte in range(256) if byte not in plain]
    return {chr(b): b for b in plain} | {chr(256 + i): b for i, b in enumerate(moved)}


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._added = self._tokenizer.get_added_tokens_decoder()
        byte_level = "ByteLevel" in json.dumps(json.loads(tokenizer_json)["decoder"])
        self._alphabet = _byte_alphabet() if byte_level else None

    def added_id(self, text: str) -> int | None:
        """The id of a marker that is one token."""
        token_id: int | None = self._tokenizer.token_to_id(text)
        return token_id if token_id in self._added else None

    def is_special(self, token_id: int | None) -> bool:
        return token_id in self._added and bool(self._added[token_id].special)

    def piece(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""  # a model may pad its vocabulary

    def text(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id)
        if token_id in self._added:
            return piece.encode()
        if self._alphabet and all(letter in self._alphabet for letter in piece):
            return bytes(self._alphabet[letter] for letter in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()
