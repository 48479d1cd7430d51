"""A decoder's options are flat for callers, though they are not fields of `Options`."""

import pytest

from deployments.ingress.common.bodies import schema
from rollgraph import Group, InvalidRequest, Rollout
from rollgraph.client.prompts import continuations
from rollgraph.protocol.decoding import DecoderOptions
from rollgraph.protocol.options import Options, parse


def test_equal_options_dump_alike_and_survive_json():
    one = parse(Options, {"decoding": "cot_decoding", "k": "3", "aggregate_paths": False})
    other = parse(Options, {"aggregate_paths": False, "k": 3, "decoding": "cot_decoding"})
    assert ascii(one.model_dump()) == ascii(other.model_dump())  # the reply cache's key
    assert Options.model_validate_json(one.model_dump_json()).model_dump()["k"] == 3
    assert "k" not in Options().model_dump()


@pytest.mark.parametrize(
    ("given", "param", "message"),
    [
        ({"k": 3}, "k", "needs decoding='cot_decoding'"),
        ({"decoding": "cot_decoding", "k": 0}, "k", "greater than or equal to 1"),
        ({"decoding": "thinkdeeper", "prefil": "a"}, "prefil", "did you mean 'prefill'"),
    ],
)
def test_a_mistake_names_its_option(given, param, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        parse(Options, given)
    assert refusal.value.param == param


@pytest.mark.parametrize("own", [{}, {"decoding": "thinkdeeper", "prefill": "Hi"}])
def test_a_group_that_lists_every_decoders_options_can_be_continued(own):
    listed = dict.fromkeys(DecoderOptions.model_fields) | parse(Options, own).model_dump()
    group = Group(
        index=0,
        prompt_token_ids=[1],
        rollouts=[Rollout(finish_reason="abort")],
        policy="default",
        options=listed,
        logprobs_mode="processed",
    )
    [request] = continuations([group], {})
    assert request.options.model_dump() == parse(Options, own).model_dump()
    assert Options.model_validate(listed).model_dump() == request.options.model_dump()


def test_the_openapi_spec_lists_them():
    assert {"decoding", "k", "pattern_strengths"} <= schema(Options)["properties"].keys()
