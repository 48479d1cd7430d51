"""A rollout's text, derived token by token, so that it is the same streamed or not."""

from tokenizers import Tokenizer

from deployments.messages import TextRules

BROKEN = "\ufffd"  # what part of a character decodes to
CONTEXT = 4  # prompt tokens that tell the decoder whether a leading space counts


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], rules: TextRules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._reach = max(map(len, rules.stop), default=1) - 1
        self._text = ""  # decoded for good, and not yet taken
        self._pending = ""  # from tokens that end in part of a character
        self._searched = 0
        self._window = prompt[-CONTEXT:]
        self._known = self._decode(self._window)
        if self._known.endswith(BROKEN):
            self._window, self._known = [], ""
        self._known_tokens = len(self._window)

    def add(self, token_id: int, may_stop: bool = True) -> str | None:
        """Take a token. Returns the stop string that it completes; the text ends before that."""
        self._window.append(token_id)
        self._pending = self._decode(self._window)[len(self._known) :]
        if self._pending and not self._pending.endswith(BROKEN):
            self._text, self._pending = self._text + self._pending, ""
            self._window = self._window[self._known_tokens :]
            self._known, self._known_tokens = self._decode(self._window), len(self._window)
        if not self._rules.stop:
            return None
        whole = self._text + self._pending.rstrip(BROKEN)
        searched, self._searched = self._searched, len(whole)
        found = [(whole.find(s, max(0, searched - len(s) + 1)), s) for s in self._rules.stop]
        if not may_stop or not (found := [match for match in found if match[0] >= 0]):
            return None
        position, stop = min(found)
        self._text, self._pending = whole[:position], ""
        return stop

    def take(self) -> tuple[str, str]:
        """The new text that is certain, and the rest, which stands if the rollout ends here."""
        certain = max(0, len(self._text) - self._reach)
        taken, self._text = self._text[:certain], self._text[certain:]
        self._searched -= certain
        return taken, self._text + self._pending

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, self._rules.skip_special_tokens)
        return text
