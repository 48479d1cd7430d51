"""The scores of groups and trajectories line up with their batch."""

import pytest
import torch

from rollgraph import InvalidRequest, to_tensors
from tests.support.models import EOS, TOLERANCE, ids


def test_groups_and_trajectories_under_another_version(graph, client, tiny, policy):
    client.publish(tiny.adapter(1), policy=policy)
    options = {"policy": policy, "max_tokens": 6, "seed": 1, "logit_bias": {EOS: 10}}
    groups = client.generate([ids(3), ids(9, 1)], n=3, **options)
    chat = [{"role": "user", "content": "Hi"}]
    for _ in range(2):
        [turn] = client.generate([chat], session=policy, **options)
        chat += [{"role": "assistant", "content": turn.rollouts[0].text}, chat[0]]
    groups[0].rollouts[1].token_ids, groups[0].rollouts[1].logprobs = [], []
    items = [groups[0], *client.trajectory(policy), groups[1]]

    batch, scores = to_tensors(items), client.score(items, policy=policy, version=0)
    with torch.no_grad():
        table = batch.forward(tiny.base).logits[:, :-1].log_softmax(-1)
    expected = table.gather(-1, batch.input_ids[:, 1:, None])[..., 0] * batch.mask[:, 1:]
    assert (batch.align(scores)[:, 1:] - expected).abs().max() < TOLERANCE
    assert [len(one.logprobs) for one in scores[:3]] == [
        len(r.logprobs) for r in groups[0].rollouts
    ]

    with pytest.raises(InvalidRequest, match="3 scores for"):
        batch.align(scores[:3])
    with pytest.raises(InvalidRequest, match=r"scores\[0\] does not fit"):
        batch[:2].align(scores[1::-1])
    with pytest.raises(InvalidRequest, match="start: a group"):
        client.score(groups, start=2)
    with pytest.raises(InvalidRequest, match=r"sequences\[2\] is neither"):
        client.score([*groups, ids(4)])
