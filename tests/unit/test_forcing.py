"""The grammars that force a call, followed by llguidance. No engine."""

import random
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from deployments.backends.grammar import Cursor, Grammars
from deployments.backends.grammar_trial import compile_lark, load_tokenizer
from deployments.replies.forcing import Grammar
from deployments.replies.formats import FORMATS
from deployments.replies.readers import ToolCall
from deployments.replies.thoughts import THINK
from deployments.vocabulary import Vocabulary
from rollgraph import InvalidRequest
from rollgraph.protocol.options import Options
from tests.support import calls
from tests.support.calls import ARGUMENTS, SCHEMA
from tests.support.models import EOS, byte_tokenizer
from weights.model.describe import describe


class Tree(pydantic.BaseModel, extra="forbid"):
    colour: Literal["red", "it's 7"]
    below: Annotated[list["Tree"], pydantic.Field(max_length=2)] = []


class Order(pydantic.BaseModel, extra="forbid"):
    note: Annotated[str, pydantic.Field(min_length=1, max_length=6)] | None = None
    zip: Annotated[str, pydantic.Field(pattern=r"^[0-9]{5}$")]
    size: Literal["1", 2, True]
    count: Annotated[int, pydantic.Field(ge=-5, le=50)] = 0
    pair: tuple[bool, Literal["a"]]
    tree: Tree | None = None


class Follower:
    def __init__(self, tokenizer):
        self.vocabulary = Vocabulary.from_json(text := tokenizer.backend_tokenizer.to_str())
        self._size = len(tokenizer)
        self._tokenizer = load_tokenizer(text, self._size, [EOS])

    def calls(self, name, schemas):
        grammar = Grammar(self.vocabulary)
        return grammar.text(grammar.calls(FORMATS[name], schemas, True, [EOS]))

    def cursor(self, grammar):
        cursor = Cursor(compile_lark(self._tokenizer, grammar), self._size)
        assert not cursor.error
        return cursor

    def accepts(self, grammar, text):
        cursor, ids = self.cursor(grammar), [*self.vocabulary.encode(text), EOS]
        return all(cursor.allowed(ids[:at])[token] for at, token in enumerate(ids))

    def wander(self, grammar, rng):
        cursor, ids = self.cursor(grammar), []
        while not (allowed := cursor.allowed(ids))[EOS]:
            ids.append(int(rng.choice(np.flatnonzero(allowed))))
        return self.vocabulary.spell(ids)


@pytest.fixture(scope="module", params=["markers", "bytes"])
def follower(request):
    return Follower(calls.tokenizer() if request.param == "markers" else byte_tokenizer())


@pytest.mark.parametrize("name", FORMATS)
def test_the_model_may_write_a_call_as_its_format_has_it(follower, name):
    format = FORMATS[name]
    grammar = follower.calls(name, {"run": SCHEMA, "clock": {"additionalProperties": False}})
    made = [ToolCall("run", ARGUMENTS), ToolCall("clock", {}), ToolCall("run", {"code": ""})]
    assert follower.accepts(grammar, format.write(made[:1] if format.between is None else made))
    for wrong in {"count": 1}, {"code": "", "count": "a"}:
        assert not follower.accepts(grammar, format.write([ToolCall("run", wrong)]))


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_read_as_a_call_that_fits(follower, name):
    schema, rng = Order.model_json_schema(), random.Random(0)
    grammar = follower.calls(name, {"run": schema})
    for _ in range(8):
        text = follower.wander(grammar, rng)
        _, content, made = calls.read([text], name, schema=schema)
        assert (content, {called for called, _ in made}) == ("", {"run"})
        for _, arguments in made:
            jsonschema.validate(arguments, schema)


def test_a_thought_comes_before_a_constrained_answer(follower):
    grammar = Grammar(follower.vocabulary)
    text = grammar.text(f'{grammar.thought(THINK, "free", False)} "Yes"')
    assert follower.accepts(text, "<think>Well,\nno.</think>Yes")
    for wrong in "Yes", "so</think>No", "a</think>b</think>Yes":
        assert not follower.accepts(text, wrong)


def test_a_set_is_refused_by_its_keyword(tiny, follower):
    schema = pydantic.create_model("Tagged", tags=set[str]).model_json_schema()
    grammars = Grammars(describe("tiny", tiny.source, None, None))
    with pytest.raises(InvalidRequest, match=r"^json_schema: .* keyword uniqueItems .* use a list"):
        grammars.of(Options(json_schema=schema), follower.vocabulary.markers_in)
    with pytest.raises(InvalidRequest, match=r"^tools: .* keyword uniqueItems"):
        follower.calls("gemma4", {"run": schema})


def test_a_schema_whose_grammar_would_be_huge_is_refused(follower):
    many = {f"p{n}": {"items": {"$ref": "#/properties/p0"}} for n in range(2000)}
    with pytest.raises(InvalidRequest, match=r"^tools: .* over the limit"):
        follower.calls("qwen_tags", {"run": {"properties": many}})
