"""No constraint can end the router. At worst it ends the process that tries it first."""

import pytest

from rollgraph import InvalidRequest
from tests.support.grammars import lark_chain, nested, ref_chain
from tests.support.models import sampled

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": ref_chain(3000)},
        {"grammar": lark_chain(5000)},
        {"json_schema": nested(150)},
    ],
    ids=["refs", "lark", "nested"],
)
def test_a_constraint_that_is_too_deep_is_refused(graph, constraint):
    with pytest.raises(InvalidRequest) as refusal:
        graph.client.generate(["a"], max_tokens=1, **constraint)
    assert [refusal.value.param] == list(constraint)
    sampled(graph.client.generate(["a"], max_tokens=1, json_schema=ref_chain(30)))


@pytest.mark.parametrize(
    "choice", [['a/b|(c)\\ .*\n"', "東京"], ["", "a"], [""], ["ab", "abc", "a"]]
)
def test_choices_are_taken_letter_for_letter(graph, choice):
    [group] = graph.client.generate(["a"], choice=choice, n=32, temperature=50, seed=0)
    assert {rollout.finish_reason for rollout in group.rollouts} == {"stop"}
    assert {rollout.text for rollout in group.rollouts} == set(choice)


def test_deep_messages_are_refused_on_a_handle_too(graph):
    with pytest.raises(InvalidRequest, match="messages is nested more than 100 deep"):
        graph.client.generate([[{**CHAT[0], "extra": nested(150)}]])
