import numpy as np
import pytest

from rollgraph import InvalidAdapter
from rollgraph.export.shadow import Shadow
from rollgraph.protocol import patches
from rollgraph.protocol.wire import TensorInfo


def described(bits):
    data = bits.view(np.uint8)
    return TensorInfo("w", "BF16", bits.shape, patches.digest_of(data)), data


@pytest.mark.parametrize("count", [70, patches.BLOCK, patches.BLOCK + 1, 9 * patches.BLOCK + 5])
@pytest.mark.parametrize("share", [0, 0.03])
def test_any_part_of_a_tensor_is_patched_exactly(count, share):
    rng, shadow = np.random.default_rng(count), Shadow()
    old = rng.integers(1 << 16, size=count, dtype=np.uint16)
    new = old ^ (rng.random(count) < share).astype(np.uint16)
    new[-1] = ~old[-1]
    shadow.take(*described(old))
    patch = shadow.take(*described(new), described(old)[0].digest)
    assert len(patch) == 4 * (old != new).sum() + 4 * -(-count // patches.BLOCK)
    assert np.array_equal(patches.new_bits(patch, new.nbytes).view(np.uint16), new[old != new])
    for start, end in [(0, count), *np.sort(rng.integers(count, size=(20, 2)))]:
        part = old[start:end].copy()
        patches.apply(patch, new.nbytes, part.view(np.uint8), 2 * start)
        assert np.array_equal(part, new[start:end])


def test_no_patch_is_made_from_other_weights_or_for_a_large_change():
    shadow, old = Shadow(), np.zeros(100, np.uint16)
    one, two = old.copy(), old + 2
    one[0] = 1
    shadow.take(*described(old))
    assert shadow.take(*described(one), "0" * 32) is None
    assert shadow.take(*described(two), described(one)[0].digest) is None


def test_a_tensor_that_changes_while_it_is_sent_is_refused():
    tensor, data = described(np.zeros(100, np.uint16))
    data[0] = 1
    with pytest.raises(InvalidAdapter, match="changed while it was being published"):
        Shadow().take(tensor, data)
