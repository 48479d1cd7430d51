"""The router's arrays pass for lists, and never leave it."""

import copy
import math
import pickle

import pytest
from ray import cloudpickle

from deployments.protocol import Progress
from rollgraph.protocol.packed import Packed
from rollgraph.protocol.rollouts import extend
from rollgraph.types import Rollout

IDS, LOGPROBS = [0, 2**31 - 1, 7], [-0.1, -math.inf, -1e-300]


def reported(part):
    delta = Rollout(token_ids=IDS[part], logprobs=LOGPROBS[part])
    return pickle.loads(pickle.dumps(Progress(1, delta))).delta


@pytest.mark.parametrize("given", [0, 1])
@pytest.mark.parametrize(
    "leave",
    [
        lambda rollout: pickle.loads(pickle.dumps(rollout)),
        lambda rollout: pickle.loads(cloudpickle.dumps(rollout)),
        copy.deepcopy,
    ],
)
def test_reports_join_exactly_and_leave_as_lists(given, leave):
    rollout, first = Rollout(token_ids=IDS[:given], logprobs=LOGPROBS[:given]), slice(given, 2)
    for delta in (early := reported(first), reported(slice(2, 3)), Rollout(finish_reason="abort")):
        extend(rollout, delta)
    assert isinstance(rollout.token_ids, Packed) == (not given)
    assert early.token_ids == IDS[first]  # A stream may not have sent it yet.
    left = leave(rollout)
    assert (type(left.token_ids), type(left.logprobs)) == (list, list)
    assert (left.token_ids, left.logprobs) == (IDS, LOGPROBS)


def test_it_equals_its_list_and_no_other():
    packed = reported(slice(3)).token_ids
    for other in (IDS, reported(slice(3)).token_ids):
        assert (packed == other, other == packed, packed != other) == (True, True, False)
    for other in (IDS[:2], reported(slice(2)).token_ids, None):
        assert (packed == other, other == packed, packed != other) == (False, False, True)
