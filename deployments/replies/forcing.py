"""Grammars for a chat's answer: one that must call a tool, or that may think first.

A call is forced as the model was trained to write it, so that it is fit to train on.
"""

import itertools
import json
import re
from collections.abc import Collection
from typing import Any, Literal

from llguidance import regex_to_lark

from deployments.backends.grammar import json_rule, unenforced
from deployments.replies.formats import Members, ToolFormat, fill
from deployments.replies.readers import GEMMA_QUOTE
from deployments.replies.schemas import Json, Schemas, branches
from deployments.replies.thoughts import THINK, Thought
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.limits import MAX_OPTION_SIZE

Thinking = Literal["free", "optional", "ended"]
"""The reply starts inside a thought; or may open one; or must close the one that it starts in."""

_ANY = "(?s:.*)"
# llguidance follows a schema only in JSON. Elsewhere we write the rules, and have none for these.
_NOT_ENFORCED = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "contains", "uniqueItems", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
)


class Grammar:
    """Owns the rules of one Lark grammar. Its methods return right-hand sides."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._numbers = itertools.count()
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def name(self) -> str:
        return f"r{next(self._numbers)}"

    def rule(self, body: str, name: str | None = None) -> str:
        """The name of a new rule."""
        name = name or self.name()
        self._rules.append(f"{name}: {body or json.dumps('')}")
        self._size += len(body)
        if self._size > MAX_OPTION_SIZE:
            raise ValueError(f"their grammar is over the limit of {MAX_OPTION_SIZE} characters")
        return name

    def literal(self, text: str, **names: str) -> str:
        """A marker must be its token, or the model would spell it out. `names` are plain text."""
        words = []
        for piece in self._vocabulary.split_at_markers(text):
            if isinstance(piece, int):
                words.append(f"<[{piece}]>")
                continue
            # The lexer never goes back, so a line break that may also stand alone is its own word.
            lines = (fill(piece, **names) if names else piece).splitlines(keepends=True)
            words += [json.dumps(line, ensure_ascii=False) for line in lines]
        return " ".join(words)

    def ending_with(self, terminal: str, closing: str) -> str:
        """Free text and what follows it, as one terminal, or the text would swallow the rest."""
        first = self._vocabulary.split_at_markers(closing)[0]
        plain = first if isinstance(first, str) else ""
        name = self.rule(f"({terminal}) {self.literal(plain)}", self.name().upper())
        return f"{name} {self.literal(closing.removeprefix(plain))}"

    def thought(self, thought: Thought, thinking: Thinking, before_call: bool) -> str:
        opening, closing = self.literal(thought.opening), self.literal(thought.closing)
        after = self.literal(thought.after)
        if before_call and thought is THINK:
            after = r"/\n{1,2}/?"
        if thinking == "ended":
            return rf'"\n"? {closing} {after}'
        if self._vocabulary.added_id(thought.closing) is None:
            self.rule(f"/{_ANY}/ {closing}", "thought[lazy]")
        else:
            self.rule(f"/{_ANY}/ {closing}", "thought")
        if thinking == "optional":
            return f"({opening} thought {after})?"
        if self._vocabulary.added_id(thought.opening) is None:  # it is part of the free text
            return f"thought {after}"
        return rf'("\n"? {opening})? thought {after}'

    def calls(
        self, format: ToolFormat, schemas: Schemas, several: bool, end_token_ids: Collection[int]
    ) -> str:
        spellings = []
        for spelling in filter(None, [format.sampled_call, format.call]):
            before, after = spelling.split("ARGUMENTS")
            if self._vocabulary.added_id(after) in end_token_ids:  # it follows the grammar's end
                after = ""
            spellings.append((before, after))
        calls = []
        for name, schema in schemas.items():
            try:
                arguments = self._arguments(format.members, {"type": "object", **schema})
                for before, after in spellings:
                    head = self.literal(before, NAME=name)
                    calls.append(self.rule(f"{head} {arguments} {self.literal(after)}"))
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                message = f"tools: cannot force a call of {name!r:.80}: {error!s:.300}"
                raise InvalidRequest(message, "tools") from None
        call, more = self.rule(" | ".join(calls)), ""
        if several and format.between is not None:
            more = f"({self.literal(format.between)} {call})*"
        opening = self.literal(format.around[0])
        if format.other_opening:
            opening = f"({opening} | {self.literal(format.other_opening)})"
        return f"{opening} {call} {more} {self.literal(format.around[1])}"

    def _arguments(self, members: Members | None, schema: Json) -> str:
        if members is None:
            return self.rule(json_rule(schema))
        return _Arguments(self, members, schema).rule()


class _Arguments:
    """Writes the rules for one tool's arguments, in a format where they are not a JSON object."""

    def __init__(self, grammar: Grammar, members: Members, schema: Json) -> None:
        self._grammar, self._members = grammar, members
        # Parts of the schema become schemas of their own, and their references must still hold.
        self._schema = json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/$defs/all'))
        self._root = {"$defs": {"all": self._schema}}
        self._gemma_rules: dict[str, str] = {}  # by schema, which may be recursive

    def rule(self) -> str:
        return self._any_of([self._object(one) for one in self._branches(self._schema)])

    def _branches(self, schema: Any) -> list[Json]:
        return branches(schema, self._root)

    def _any_of(self, choices: list[str], name: str | None = None) -> str:
        if not choices:
            raise ValueError("its schema allows no value")
        return self._grammar.rule(" | ".join(choice or '""' for choice in choices), name)

    def _object(self, schema: Json) -> str:
        """The declared members, in order, with the separator between those that are there."""
        _check_keywords(schema)
        required = dict.fromkeys(schema.get("required", ()), schema.get("additionalProperties"))
        declared = schema.get("properties", {})
        properties = declared | {key: own for key, own in required.items() if key not in declared}
        keys = sorted(properties) if self._members.values == "gemma" else list(properties)
        between, rule = self._grammar.literal(self._members.between), self._grammar.rule
        # From the last key back: the members from here on, as the first ones and after others.
        first = later = ""
        for key in reversed(keys):
            member = self._member(key, properties[key])
            if key in required:
                first, later = rule(f"{member} {later}"), rule(f"{between} {member} {later}")
            else:
                first = self._any_of([f"{member} {later}", first])
                later = rule(f"({between} {member})? {later}")
        return first

    def _member(self, key: str, schema: Any) -> str:
        members, literal = self._members, self._grammar.literal
        choices = []
        for branch in self._branches(schema) if members.values == "text" else [schema]:
            bare = members.values == "text" and branch.get("type", "string") == "string"
            before, after = members.member_for(bare).split("VALUE")
            if bare:
                # A reader takes the opening of a tag, as well as its closing, for the value's end.
                opening = re.split(r"KEY| name=", before)[0]
                value = self._string(branch, after, [opening, after.strip()])
            else:
                value = f"{self._value(branch)} {literal(after)}"
            choices.append(f"{literal(before, KEY=key)} {value}")
        return self._any_of(choices)

    def _string(self, schema: Json, closing: str, markers: list[str]) -> str:
        """A string with no escapes, and so with none of `markers`. `closing` follows it."""
        _check_keywords(schema)
        if "enum" in schema:
            values = " | ".join(json.dumps(one, ensure_ascii=False) for one in schema["enum"])
            return self._grammar.ending_with(values, closing)
        length = f"{int(schema.get('minLength', 0))},{_bound(schema.get('maxLength'))}"
        conditions = [f"/(?s:.{{{length}}})/"]
        conditions += [f"~(/{_ANY}/ {json.dumps(one)} /{_ANY}/)" for one in markers]
        if pattern := schema.get("pattern"):
            left = "" if pattern.startswith("^") else _ANY
            inner = re.sub(r"(?<!\\)\$\Z", "", pattern)
            right = _ANY if inner == pattern else ""
            conditions.append(f"/{left}(?:{regex_to_lark(inner.removeprefix('^'), 'dw')}){right}/")
        return self._grammar.ending_with(" & ".join(conditions), closing)

    def _value(self, schema: Any) -> str:
        if self._members.values == "gemma":
            return self._gemma(schema)
        choices = [self._json(schema)]
        if self._members.python_too:
            choices += [c for branch in self._branches(schema) for c in self._python(branch)]
        return self._any_of(choices)

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        return json_rule(schema | self._root if '"$ref"' in json.dumps(schema) else schema)

    def _python(self, schema: Json) -> list[str]:
        """Python's spellings, which some templates have where others have JSON's."""
        match schema.get("type"):
            case "boolean":
                return [f'"{value}"' for value in schema.get("enum", (True, False))]
            case "null":
                return ['"None"']
            case "string" if "enum" in schema:
                plain = [repr(value) for value in schema["enum"] if value.isprintable()]
                return [json.dumps(value, ensure_ascii=False) for value in plain]
            case "string" if schema.keys() == {"type"}:
                return [r"/'([^'\\\x00-\x1f]|\\[\\'nrt])*'/"]
        return []

    def _gemma(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._gemma_rules:
            name = self._gemma_rules[key] = self._grammar.name()
            self._any_of([self._gemma_branch(one) for one in self._branches(schema)], name)
        return self._gemma_rules[key]

    def _gemma_branch(self, schema: Json) -> str:
        quote = self._grammar.literal(GEMMA_QUOTE)
        match schema.get("type"):
            case None:
                return self._gemma({"type": ["string", "number", "boolean", "null", *_NESTED]})
            case "string":
                return f"{quote} {self._string(schema, GEMMA_QUOTE, [GEMMA_QUOTE])}"
            case kind if kind in _NESTED and "enum" in schema:
                written = map(self._members.write_value, schema["enum"])
                return self._any_of([self._grammar.literal(one) for one in written])
            case "array":
                return f'"[" {self._gemma_items(schema)} "]"'
            case "object" if schema.get("properties") or schema.get("required"):
                return f'"{{" {self._object(schema)} "}}"'
            case "object" if (values := schema.get("additionalProperties")) is not False:
                _check_keywords(schema)
                member = rf'/[\w.-]+( [\w.-]+)*/ ":" {self._gemma(values)}'
                return f'"{{" ({member} ("," {member})*)? "}}"'
            case "object":
                return '"{}"'
        return self._any_of([self._json(schema), *['"None"'] * (schema["type"] == "null")])

    def _gemma_items(self, schema: Json) -> str:
        _check_keywords(schema)
        if fixed := schema.get("prefixItems"):
            return ' "," '.join(map(self._gemma, fixed))
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return ""
        item = self._gemma(schema.get("items"))
        counts = f"{max(least - 1, 0)},{_bound(most and most - 1)}"
        items = item if most == 1 else f'{item} ("," {item}){{{counts}}}'
        return items if least else f"({items})?"


_NESTED = ("array", "object")


def _bound(most: Any) -> str:
    return "" if most is None else str(int(most))


def _check_keywords(schema: Json) -> None:
    if found := [key for key in _NOT_ENFORCED if schema.get(key, False) is not False]:
        raise ValueError(unenforced(min(found)))
