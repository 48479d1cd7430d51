"""An engine must pass the probe before its replica is ready."""

import pytest

from deployments.backends import proof
from deployments.backends.base import Generation, SampleError
from tests.support.engines import Engine


class Faulty:
    """A real engine, with `spoil` applied to what it samples."""

    def __init__(self, backend, spoil):
        self._backend, self._spoil, self._sampled = backend, spoil, set()
        self.closed = False

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def add(self, task):
        if isinstance(task, Generation):
            self._sampled.update(task.ids)
        self._backend.add(task)

    def step(self):
        return [self._spoil(r) if r.id in self._sampled else r for r in self._backend.step()]

    def close(self):
        self.closed = True


def drifts(token):
    token.logprob -= 0.01
    return token


def fails(token):
    return SampleError(token.id, "no such kernel")


def dies(token):
    raise RuntimeError("the engine's process has died")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(drifts, "0.01 from those of a plain"), (fails, "no such kernel"), (dies, "has died")],
)
def test_an_engine_that_fails_is_refused_with_the_backend_to_try(micro, spoil, cause):
    engine = Engine(micro.source)
    faulty = Faulty(engine.backend, spoil)
    refusal = f"the vllm backend cannot serve this llama model: .*{cause}.*Try backend: torch"
    with pytest.raises(proof.Unproven, match=refusal):
        proof.start(lambda spec: faulty, engine.spec, "vllm", exact=True)
    assert faulty.closed
