"""Constraints on the output, as llguidance's Lark grammars. Every backend follows the same one."""

import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from numpy.typing import NDArray

from deployments.backends.grammar_trial import Trials, compile_lark, load_tokenizer
from rollgraph.errors import InvalidRequest, Unavailable
from rollgraph.protocol.options import Options
from weights.model.info import ModelInfo

# With free white space, a weak model pads its JSON until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _LAYOUT, **schema})}"


def unenforced(keyword: str) -> str:
    hint = " (pydantic writes it for a set: use a list)" if keyword == "uniqueItems" else ""
    return f"the schema's keyword {keyword} cannot be enforced{hint}"


def rule(options: Options) -> str | None:
    """The options' JSON schema, regex or choice, as the right-hand side of a rule."""
    if options.json_schema is not None:
        return json_rule(options.json_schema)
    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, '')}/" if options.regex else '""'
    if options.choice:  # as one regex, since a rule's cost grows with the square of its branches
        return f"/({'|'.join(choice.translate(_ESCAPES) for choice in options.choice)})/"
    return None


def directive(options: Options, markers_in: Callable[[str], list[str]]) -> str:
    """The last line that a grammar with the options' `rule` needs, if it needs one.

    llguidance allows only the tokenizer's own spelling of text that has no alternative. For a
    marker that is an added token, which it then rejects. So the model must be free to spell it out.
    """
    text = options.regex or "\n".join(options.choice or ())
    if options.json_schema:
        text = json.dumps(options.json_schema, ensure_ascii=False)
    return '\n%llguidance {"no_forcing": true}' if text and markers_in(text) else ""


class Cursor:
    """One sample's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size, self._consumed = matcher, vocab_size, 0

    def allowed(self, output: list[int]) -> NDArray[np.bool_]:
        """Which tokens may follow `output`, which only ever grows. None may after an error."""
        self._matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        return np.zeros_like(allowed) if self.error else allowed

    @property
    def error(self) -> str | None:
        error = self._matcher.get_error()
        return f"the constraint cannot be followed: {error:.300}" if error else None


class Grammars:
    """Costs nothing until a request has a constraint."""

    def __init__(self, model: ModelInfo) -> None:
        self._vocab_size = size = model.vocab_size
        ends = sorted(token for token in model.end_token_ids if token < size)
        self._tokenizer_args = model.tokenizer_json, size, ends
        self._tried = lru_cache(maxsize=256)(Trials(*self._tokenizer_args).run)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def of(self, options: Options, markers_in: Callable[[str], list[str]]) -> str | None:
        """The grammar for `options`, or `InvalidRequest` if it does not compile."""
        if (name := options.constraint) is None:
            return None
        try:
            given = f"start: {rule(options)}" if options.grammar is None else options.grammar
        except (TypeError, ValueError) as cause:  # it holds something that is not JSON or text
            raise InvalidRequest(f"{name}: {cause!s:.500}", name) from None
        try:
            grammar, error = self._tried(given + directive(options, markers_in))
        except OSError as cause:
            raise Unavailable(f"{name} could not be checked: {cause}") from None
        if keyword := re.search(r'Unimplemented keys: \["([^"]+)"', error):
            error = unenforced(keyword[1])
        if error:
            raise InvalidRequest(f"{name}: {error}", name)
        return grammar

    def cursor(self, grammar: str) -> Cursor:
        """For a grammar that `of` has passed."""
        return Cursor(self._compiled(grammar).deep_copy(), self._vocab_size)

    def _compile(self, grammar: str) -> LLMatcher:
        return compile_lark(self._tokenizer, grammar)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return load_tokenizer(*self._tokenizer_args)
