"""An option that is None leaves the outer value."""

import pytest

from rollgraph import Prompt
from tests.support.engines import interrupted
from tests.support.models import assert_true_to, ids


@pytest.mark.parametrize("method", ["generate", "submit", "continue_rollouts"])
def test_none_leaves_the_policy_and_the_budget(graph, tiny, policy, method):
    unset, outer = {"policy": None, "max_tokens": None}, {"max_tokens": 3, "ignore_eos": True}
    with graph.connect(policy=policy) as client:
        client.publish(tiny.adapter(1))
        if method == "generate":
            [group] = client.generate([Prompt(ids(5), **unset)], **outer)
        elif method == "submit":
            group = client.submit(Prompt(ids(5), **unset), **outer).result()
        else:
            [whole] = client.generate([ids(5)], **outer)
            [group] = client.continue_rollouts([interrupted(whole, 1)], **unset)
    assert (group.policy, len(group.rollouts[0].token_ids)) == (policy, 3)
    assert_true_to(tiny.adapter(1), group, unlike=tiny.base)
