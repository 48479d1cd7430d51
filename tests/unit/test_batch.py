"""`to_tensors` and `log_ratio`, on rollouts that are written by hand."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollgraph import Group, InvalidRequest, Rollout, Span, Trajectory, to_tensors
from rollgraph.training import logprobs

VOCABULARY = 50


def group(*rollouts):
    return Group(
        index=0,
        prompt_token_ids=[1, 2],
        rollouts=list(rollouts),
        policy="default",
        options={},
        logprobs_mode="processed",
    )


def rollout(count=3, finish_reason="length", **fields):
    return Rollout(
        token_ids=list(range(5, 5 + count)),
        logprobs=[-1.0] * count,
        finish_reason=finish_reason,
        weight_versions=[Span(4, 0, count, "replica")],
        **fields,
    )


def logits_for(batch, dtype=torch.float32):
    values = torch.randn(*batch.input_ids.shape, VOCABULARY, generator=torch.manual_seed(0))
    return values.to(dtype).requires_grad_()


def test_what_ended_with_an_error_is_out_of_the_mask():
    failed = Trajectory(
        token_ids=[1, 2, 3],
        mask=[False, True, True],
        logprobs=[0.0, -1.0, -1.0],
        weight_versions=[Span(4, 1, 3, "replica")],
        finish_reason="error",
        policy="default",
        logprobs_mode="processed",
    )
    batch = to_tensors([group(rollout(), rollout(2, "error"), rollout(1, "abort")), failed])
    assert batch.mask.sum(1).tolist() == [3, 0, 1, 0]
    assert batch.finish_reasons == ["length", "error", "abort", "error"]
    assert batch.attention_mask.sum(1).tolist() == [5, 4, 3, 3]
    assert set(batch.versions[~batch.mask].tolist()) == {-1}
    assert not batch.logprobs[~batch.mask].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_ratio_and_its_gradient_are_those_of_the_plain_formula(monkeypatch, dtype):
    monkeypatch.setattr(logprobs, "CHUNK", 2 * VOCABULARY)
    reshaped = rollout(temperatures=[0.5, 0.0, 2.0], logprob_offsets=[-0.25, 0.0, 0.5])
    batch = to_tensors([group(reshaped, rollout(1))])
    ours, plain = logits_for(batch, dtype), logits_for(batch, dtype)
    expected = torch.zeros(2, 5)
    for row, column, temperature, sampler in [(0, 2, 0.5, -1.25), (0, 4, 2, -0.5), (1, 2, 1, -1)]:
        table = (plain[row, column - 1].float() / temperature).log_softmax(-1)
        expected[row, column] = table[batch.input_ids[row, column]] - sampler
    got = batch.log_ratio(ours)
    torch.testing.assert_close(got, expected)
    for ratios in (got, expected):
        (ratios.exp() * torch.arange(10).view(2, 5)).sum().backward()
    torch.testing.assert_close(ours.grad, plain.grad)


def test_logits_outside_the_mask_reach_neither_the_ratio_nor_the_gradient():
    batch = to_tensors([group(rollout(), rollout(1), rollout(2, "error"))])
    logits = logits_for(batch)
    logits.data[~batch.mask.roll(-1, 1)] = torch.nan
    ratios = batch.log_ratio(logits)
    ratios.sum().backward()
    assert (ratios != 0).tolist() == batch.mask.tolist()
    assert ratios.isfinite().all() and logits.grad.isfinite().all()


def test_a_batch_with_nothing_to_train_on_has_a_gradient_of_zero():
    batch = to_tensors([group(rollout(2, "error"))])
    batch.log_ratio(logits := logits_for(batch)).sum().backward()
    assert not logits.grad.any()


def test_no_float32_table_is_larger_than_a_chunk(monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK", 8 * VOCABULARY)
    batch, sizes = to_tensors([group(*[rollout(40)] * 4)]), []
    logits = logits_for(batch, torch.bfloat16)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if getattr(result, "dtype", None) == torch.float32:
                sizes.append(result.numel())
            return result

    with Watch():
        batch.log_ratio(logits).sum().backward()
    assert max(sizes) == 8 * VOCABULARY


def test_logits_that_were_shifted_are_refused():
    batch = to_tensors([group(rollout())])
    with pytest.raises(InvalidRequest, match=r"whole output.*\[1, 5, vocabulary\], not \[1, 4, 50"):
        batch.log_ratio(logits_for(batch)[:, :-1])


def test_a_ratio_that_the_engine_could_not_supply_is_refused():
    batch = to_tensors([group(rollout(logprob_offsets=[0.0, None, 0.0]))])
    with pytest.raises(InvalidRequest, match="`pool=` set to another backend"):
        batch.log_ratio(logits_for(batch))
