"""Grammars for a chat's answer: one that must call a tool, or that may think first."""

import json

from deployments.backends.grammar import json_rule
from deployments.ingress.common.parser import THINK, THINK_END
from deployments.tool_formats import Schemas, ToolFormat
from deployments.vocabulary import Vocabulary


def calls_rule(format: ToolFormat, schemas: Schemas, several: bool, vocabulary: Vocabulary) -> str:
    """Calls as the model was trained to write them, so that they are fit to train on."""

    def call(name: str, parameters: dict[str, object]) -> str:
        arguments = json_rule({"type": "object", **parameters})
        return " ".join(
            arguments if piece == "ARGUMENTS" else _literal(piece.replace("NAME", name), vocabulary)
            for piece in format.call
        )

    before, after = (_literal(marker, vocabulary) for marker in format.around)
    more = ""
    if several and format.between is not None:
        more = f"({_literal(format.between, vocabulary)} call)*"
    calls = " | ".join(call(name, parameters) for name, parameters in schemas.items())
    return f"{before} call {more} {after}\ncall: {calls}"


def grammar(answer: str, thinking: bool, vocabulary: Vocabulary) -> str:
    """`answer` is the right-hand side of a rule, and any rules that it needs."""
    if not thinking:
        return f"start: {answer}"
    opening = "" if vocabulary.added_id(THINK) is None else f"{_literal(THINK, vocabulary)}?"
    if vocabulary.added_id(THINK_END) is None:
        thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(THINK_END)}"
    else:
        thought = f"thought: /(?s:.*)/ {_literal(THINK_END, vocabulary)}"
    return f"start: {opening} thought answer\n{thought}\nanswer: {answer}"


def _literal(text: str, vocabulary: Vocabulary) -> str:
    if (token_id := vocabulary.added_id(text)) is not None:
        return f"<[{token_id}]>"  # or the model would have to spell the marker out
    return json.dumps(text) if text else ""
