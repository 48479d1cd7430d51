"""A worker for vLLM that computes nothing, and answers at the pace of an H100.

The scheduler above it and the messages that the scheduler sends are vLLM's own.
"""

import time
from typing import Any

import numpy as np
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

STEP_S = 256 / 20_000
END_TOKEN, MEAN_LENGTH = 2, 1000


class PacedWorker(CPUWorker):
    """It needs chunked prefill to be off, so that each request of a step gets a token."""

    _rng = np.random.default_rng(0)
    _due = 0.0

    def execute_model(self, scheduler_output: Any) -> ModelRunnerOutput:
        requests = list(scheduler_output.num_scheduled_tokens)
        token_ids = self._rng.integers(100, 30_000, (len(requests), 1))
        token_ids[self._rng.random(len(requests)) < 1 / MEAN_LENGTH] = END_TOKEN
        logprobs = -self._rng.random(token_ids.shape, np.float32)
        time.sleep(max(0, self._due - time.monotonic()))
        self._due = time.monotonic() + STEP_S
        return ModelRunnerOutput(
            req_ids=requests,
            sampled_token_ids=token_ids.tolist(),
            logprobs=LogprobsLists(token_ids, logprobs, np.ones(len(requests), np.int64)),
        )
