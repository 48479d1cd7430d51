"""The logprobs of chosen tokens under a trainer's logits, in float32 and in little memory."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

CHUNK = 1 << 24  # This many logits are held in float32 at a time.


def tempered_logprobs(
    logits: Tensor, rows: Tensor, columns: Tensor, token_ids: Tensor, temperatures: Tensor
) -> Tensor:
    """For each i, `log_softmax(logits[rows[i], columns[i]] / temperatures[i])[token_ids[i]]`."""
    apply: Callable[..., Tensor] = _InChunks.apply
    return apply(logits, rows, columns, token_ids, temperatures)


class _InChunks(torch.autograd.Function):
    """Autograd would keep a float32 table of the logits' size. This computes it again instead."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        rows: Tensor,
        columns: Tensor,
        token_ids: Tensor,
        temperatures: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(logits, rows, columns, token_ids, temperatures)
        logprobs = torch.empty_like(temperatures)
        for part, scaled in _chunks(logits, rows, columns, temperatures):
            logprobs[part] = scaled.log_softmax(-1).gather(1, token_ids[part, None])[:, 0]
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, rows, columns, token_ids, temperatures = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for part, scaled in _chunks(logits, rows, columns, temperatures):
            slopes = scaled.softmax(-1).neg_()
            slopes[torch.arange(len(slopes), device=slopes.device), token_ids[part]] += 1
            slopes *= (outer[part] / temperatures[part])[:, None]
            gradient[rows[part], columns[part]] = slopes.to(logits.dtype)
        return gradient, None, None, None, None


def _chunks(
    logits: Tensor, rows: Tensor, columns: Tensor, temperatures: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, CHUNK // logits.shape[-1])
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        yield part, logits[rows[part], columns[part]].float().div_(temperatures[part, None])
