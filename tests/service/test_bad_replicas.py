"""A replica that cannot do its work hands it back, and the others do it."""

import logging
from collections import Counter

import pytest

from deployments.backends.base import SampleError
from deployments.replica.deployment import Replica
from deployments.router.scheduling import setbacks
from rollgraph import Unavailable
from rollgraph.process.log import get_logger
from tests.support import memory
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to, ids

SHORT = {"max_tokens": 4, "ignore_eos": True}

DROPPED = "model.layers.1.mlp.down_proj"

cannot_load, cannot_step, drops_a_module = set(), set(), set()  # of replicas
loads = Counter()


class _Broken:
    def __init__(self, backend, replica):
        self._backend, self._replica = backend, replica

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def load_adapter(self, version, adapter):
        loads[self._replica] += 1
        if self._replica in cannot_load:
            raise OSError("no space left on device")
        if self._replica in drops_a_module:
            adapter = {name: layer for name, layer in adapter.items() if name != DROPPED}
        return self._backend.load_adapter(version, adapter)

    def step(self):
        results = self._backend.step()
        if self._replica in cannot_step:
            return [SampleError(result.id, "the device is lost") for result in results]
        return results


class BrokenReplica(Replica):
    def wrap_backend(self, backend):
        return _Broken(backend, self._info.id)


@pytest.fixture(scope="module")
def graph(tiny):
    pools = [pool("cpu", replicas=4, max_sequences=4)]
    with memory.deploy(BrokenReplica, model=tiny.source, dtype="float32", pools=pools) as graph:
        graph.wait_for_replicas(4)
        yield graph


@pytest.fixture
def replicas(graph):
    yield [replica["id"] for replica in graph.replicas()]
    for state in (cannot_load, cannot_step, drops_a_module, loads):
        state.clear()


@pytest.fixture
def log():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    get_logger().addHandler(handler)
    yield lines
    get_logger().removeHandler(handler)


def workers(groups):
    return {span.replica for g in groups for r in g.rollouts for span in r.weight_versions}


def test_one_of_four_cannot_load_an_adapter(graph, tiny, policy, replicas, log, monkeypatch):
    client, bad = graph.client, replicas[0]
    cannot_load.add(bad)
    client.publish(tiny.adapter(1), policy=policy)
    prompts = [ids(5, i) for i in range(16)]
    for group in client.generate(prompts, n=2, policy=policy, **SHORT):
        assert_true_to(tiny.adapter(1), group)
    [line] = [line for line in log if "hands its work back" in line]
    assert bad in line and "no space left" in line
    assert loads[bad] <= 2  # when it was announced, and for the first work
    assert bad in workers(client.generate(prompts, n=2, **SHORT))  # it serves other versions

    cannot_load.clear()
    monkeypatch.setattr(setbacks, "REST_S", 0)
    eventually(lambda: bad in workers(client.generate(prompts[:4], policy=policy, **SHORT)))


def test_if_none_can_load_it_the_call_fails_with_the_cause(graph, tiny, policy, replicas):
    cannot_load.update(replicas)
    graph.client.publish(tiny.adapter(1), policy=policy)
    with pytest.raises(Unavailable, match=r"could not be loaded: no space left"):
        graph.client.submit(ids(5), policy=policy, **SHORT).result()
    cannot_load.clear()
    [group] = graph.client.generate([ids(5)], policy=policy, **SHORT)
    assert_true_to(tiny.adapter(1), group)


def test_an_engine_that_drops_one_module_is_caught_at_the_load(graph, tiny, policy, replicas):
    drops_a_module.update(replicas)
    graph.client.publish(tiny.adapter(1), policy=policy)
    with pytest.raises(Unavailable, match=f"did not apply 1 of the adapter's 14 .*{DROPPED}"):
        graph.client.submit(ids(5), policy=policy, **SHORT).result()
    drops_a_module.clear()
    [group] = graph.client.generate([ids(5)], policy=policy, **SHORT)
    assert_true_to(tiny.adapter(1), group)


def test_two_of_four_fail_everything_at_once(graph, tiny, replicas, log):
    cannot_step.update(replicas[:2])
    for group in graph.client.generate([ids(5, i) for i in range(16)], n=2, **SHORT):
        assert_true_to(tiny.base, group)
    assert sum("the device is lost" in line for line in log) == 2


def test_a_fault_that_every_replica_meets_is_the_rollouts_error(graph, replicas):
    cannot_step.update(replicas)
    [group] = graph.client.generate([ids(5)], n=6, **SHORT)
    assert {(r.finish_reason, r.error) for r in group.rollouts} == {("error", "the device is lost")}
    eventually(graph.is_idle)
