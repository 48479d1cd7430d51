"""The states of a replica that shares its weights. tests/graph has this across processes."""

import pytest
import torch

from tests.support import memory
from tests.support.graphs import ENDLESS, eventually, pool
from tests.support.models import assert_true_to, ids

PROMPT = ids(70)  # long enough to be cached, so that a stale prefix shows


@pytest.fixture(scope="module")
def graph(tiny):
    with memory.deploy(model=tiny.source, pools=[pool("cpu", shared_weights="announced")]) as graph:
        graph.wait_for_replicas(1)
        yield graph


@pytest.fixture(scope="module")
def shared(graph):
    return graph.client.attach()


def write(shared, model):
    with torch.no_grad():
        shared.model.load_state_dict(model.state_dict())


def weights_state(graph):
    [replica] = graph.replicas()
    return replica["base"], replica["asleep"]


def assert_served(graph, version, model, unlike):
    [group] = graph.client.generate([PROMPT], max_tokens=3)
    assert group.rollouts[0].weight_versions[0].version == version
    assert_true_to(model, group, unlike=unlike)


def test_a_step_aborts_running_work_and_holds_new_calls(graph, shared, tiny):
    running = graph.client.submit(ids(9), **ENDLESS)
    eventually(graph.running)
    with shared.step("abort"):
        assert running.result(60).rollouts[0].finish_reason == "abort"
        assert weights_state(graph) == (-1, False)
        held = graph.client.submit(PROMPT, max_tokens=3)
        write(shared, tiny.retrained(1))
    assert weights_state(graph) == (shared.version, False)
    assert_true_to(tiny.retrained(1), held.result(60), unlike=tiny.base)


@pytest.mark.parametrize("asleep", [False, True])
def test_a_step_that_fails_is_undone(graph, shared, tiny, asleep):
    if asleep:
        graph.client.sleep()
    with shared.step():
        assert weights_state(graph) == (-1, asleep)
        write(shared, tiny.retrained(2))
    assert weights_state(graph) == (shared.version, asleep)
    with pytest.raises(ArithmeticError), shared.step():
        write(shared, tiny.retrained(3))
        raise ArithmeticError
    graph.client.wake()
    assert_served(graph, shared.version, tiny.retrained(2), tiny.retrained(3))


def test_a_step_outlives_its_router(graph, shared, tiny):
    with shared.step():
        graph.kill("router")
        graph.wait_for_replicas(1)
        assert weights_state(graph) == (-1, False)
        write(shared, tiny.retrained(4))
    assert_served(graph, shared.version, tiny.retrained(4), tiny.base)
