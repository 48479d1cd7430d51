"""The checks that other tests rely on cannot pass when there is nothing good to see."""

import math
from types import SimpleNamespace

import pytest

from rollgraph import Rollout
from tests.support.models import gap, sampled


@pytest.mark.parametrize("got", [[], [math.nan, 0.0], [0.0, math.nan]], ids=str)
def test_gap_fails_for_no_tokens_or_a_nan_in_any_place(got):
    with pytest.raises(AssertionError):
        gap(got, [0.0] * len(got))


@pytest.mark.parametrize("reasons", [[], ["error"], ["stop", "abort"], ["deadline"]], ids=str)
def test_sampled_fails_unless_every_rollout_ran_to_its_end(reasons):
    group = SimpleNamespace(rollouts=[Rollout(finish_reason=reason) for reason in reasons])
    with pytest.raises(AssertionError):
        sampled([group])
