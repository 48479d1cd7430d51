"""The common draw, under a temperature alone, in one kernel. It gives what `sampler.py` would."""

import math
from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor

from deployments.backends.base import NOT_FINITE, Result, SampleError, Token
from deployments.backends.pytorch.sampler import Draw


def suits(draws: list[Draw]) -> bool:
    options = {id(draw.sampling): draw.sampling for draw in draws}.values()
    return all(
        p.is_tempered and p.temperature and not (p.top_logprobs or p.mask) and p.clarifier is None
        for p in options
    )


def sample(
    kernels: CDLL, raw: Tensor, draws: list[Draw], uploaded: dict[str, Tensor]
) -> list[Result]:
    logits = raw.float().contiguous()
    token_ids, logprobs = np.empty(len(draws), np.int64), np.empty(len(draws), np.float32)
    kernels.draw(
        logits.data_ptr(),
        logits.shape[1],
        *(uploaded[name].data_ptr() for name in ("sources", "divisors", "between", "within")),
        len(draws),
        token_ids.ctypes.data,
        logprobs.ctypes.data,
        torch.get_num_threads(),
    )
    return list(map(_result, draws, token_ids.tolist(), logprobs.tolist()))


def _result(draw: Draw, token_id: int, logprob: float) -> Result:
    if not math.isfinite(logprob):
        return SampleError(draw.sample.id, NOT_FINITE)
    finish = draw.sampling.finish(token_id, draw.sampled + 1)
    return Token(
        draw.sample.id, token_id, logprob, finish=finish, temperature=draw.sampling.divisor
    )
