"""Constraints on the output, as llguidance's Lark grammars. Every backend follows the same one."""

import json
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from rollgraph._options import Options
from rollgraph.errors import InvalidRequest
from weights.model_info import ModelInfo

# With free white space, a weak model pads its JSON until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _LAYOUT, **schema})}"


def rule(options: Options) -> str | None:
    """The options' JSON schema, regex or choice, as the right-hand side of a rule."""
    if options.json_schema is not None:
        return json_rule(options.json_schema)
    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, '')}/" if options.regex else '""'
    return " | ".join(map(json.dumps, options.choice)) if options.choice else None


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
        self._model = model
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def of(self, options: Options) -> str | None:
        """The grammar for `options`, or `InvalidRequest` if it does not compile."""
        if (name := options.constraint) is None:
            return None
        try:
            given = options.grammar
            grammar = f"start: {rule(options)}" if given is None else any_to_lark(given)
            error = self._compiled(grammar).get_error()
        except Exception as cause:  # the converter of GBNF raises bare exceptions
            error = str(cause) or repr(cause)
        if error:
            raise InvalidRequest(f"{name}: {error:.500}", name)
        return grammar

    def cursor(self, grammar: str) -> Cursor:
        return Cursor(self._compiled(grammar).deep_copy(), self._model.vocab_size)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some mistakes show only now
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        model = self._model
        ends = sorted(token for token in model.end_token_ids if token < model.vocab_size)
        try:
            return LLTokenizer(model.tokenizer_json, model.vocab_size, ends or None)
        except ValueError:  # it has more tokens than the model
            return LLTokenizer(model.tokenizer_json, None, ends or None)
