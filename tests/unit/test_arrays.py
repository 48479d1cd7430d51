import copy
import pickle

import numpy as np
import pytest

from rollgraph import Rollout, arrays
from rollgraph.protocol import wire


def routing(positions, dtype=np.uint8):
    return np.arange(positions * 6).reshape(positions, 3, 2).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("positions", [0, 5000])
def test_an_array_crosses_as_its_bytes(dtype, positions):
    sent = routing(positions, dtype)
    update = wire.Update(deltas=[wire.Delta(0, 0, Rollout(routed_experts=sent))])
    text = wire.GENERATE.reply_json.dump_json(update)
    assert len(text) < sent.nbytes * 4 / 3 + 600
    back = wire.GENERATE.reply_json.validate_json(text)
    assert back == update
    assert back.deltas[0].rollout.routed_experts.dtype == dtype


@pytest.mark.parametrize(
    "change", [{"dtype": "object"}, {"dtype": "?!"}, {"shape": [7]}, {"data": "!"}, {"data": 3}]
)
def test_a_broken_array_is_refused(change):
    with pytest.raises(ValueError, match="not an array"):
        arrays.from_json(arrays.to_json(routing(2)) | change)


def test_rollouts_with_arrays_compare_and_print():
    rollout = Rollout(token_ids=[1], routed_experts=routing(4))
    assert rollout == copy.deepcopy(rollout)
    for other in (None, routing(3), routing(4) + 1):
        assert rollout != Rollout(token_ids=[1], routed_experts=other)
    assert rollout != Rollout(token_ids=[2], routed_experts=routing(4))
    assert "\n" not in repr(rollout)


def test_a_rollout_keeps_no_view_of_the_message_that_brought_it():
    buffers = []
    data = pickle.dumps(Rollout(routed_experts=routing(4)), 5, buffer_callback=buffers.append)
    back = pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])
    assert back.routed_experts.flags.owndata


def test_appends_copy_a_linear_amount():
    rows, grown, copied = routing(4000), None, 0
    for row in rows:
        before, grown = grown, arrays.appended(grown, row[None])
        if before is not None and not np.shares_memory(before, grown):
            copied += len(before)
    assert np.array_equal(grown, rows)
    assert copied < 6 * len(rows)


def test_two_arrays_grow_from_one_without_harm():
    rows = routing(40)
    start = arrays.appended(rows[:30], rows[30:31])
    one, other = arrays.appended(start, rows[31:32]), arrays.appended(start, rows[:1])
    assert np.array_equal(one, rows[:32])
    assert np.array_equal(other, rows[[*range(31), 0]])
