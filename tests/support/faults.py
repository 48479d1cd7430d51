"""A replica that misbehaves on request, round a real engine."""

import os
import signal
import time
from collections import Counter

from deployments.backends.base import Generation
from deployments.replica.deployment import Replica
from weights.adapter import LoraLayer

# A prompt that starts with one of these does what its name says to the replica that runs it.
KILLS, RAISES, HANGS = 11, 12, 13
TOKEN_S = 0.01  # a tiny model is too quick for a test to catch in the middle


class FaultyReplica(Replica):
    def wrap_backend(self, backend):
        return _Faulty(backend, self._pool.name)


class _Faulty:
    """A pool named `deaf` ignores adapters, `garbled` misreads them, and `slow` is slow."""

    def __init__(self, backend, pool):
        self._backend, self._pool, self._trigger, self._stride = backend, pool, None, 1

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def load_adapter(self, version, adapter):
        factor = {"deaf": 0, "garbled": -1}.get(self._pool.partition("-")[0], 1)
        layers = {name: LoraLayer(x.a, x.b, x.scale * factor) for name, x in adapter.items()}
        return self._backend.load_adapter(version, layers)

    def add(self, task):
        if isinstance(task, Generation) and task.prompt[0] in (KILLS, RAISES, HANGS):
            self._trigger = task.prompt[0]
        self._backend.add(task)

    def step(self):
        token_s = TOKEN_S * (20 if self._pool == "slow" else 1)
        time.sleep(3600 if self._trigger == HANGS else token_s * self._stride)
        if self._trigger == KILLS:
            os.kill(os.getpid(), signal.SIGKILL)
        if self._trigger == RAISES:
            raise ArithmeticError("injected")
        events = self._backend.step()
        # A seeded run that is repeated drafts from the first, and gains several tokens a step.
        self._stride = max(Counter(event.id for event in events).values(), default=1)
        return events
