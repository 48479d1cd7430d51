"""These tests run the graph in one process: see tests/support/memory.py."""

import math

import pytest

from tests.support import memory
from tests.support.graphs import pool


@pytest.fixture(scope="package")
def running(tiny):
    pools = [pool("cpu", replicas=2, max_sequences=16)]
    # Moves depend on measured speeds, so on a busy machine they would scatter a test's work.
    config = {"keep_versions": 3, "move_stragglers": False, "pools": pools}
    with memory.deploy(model=tiny.source, **config) as graph:
        yield graph


@pytest.fixture
def graph(running):
    """Two torch replicas. Tests share them, so each publishes to a policy of its own."""
    running.wait_for_replicas(2)
    yield running
    running.steps_left, running.intercept = math.inf, None
    running.client.pause("abort")  # A test that failed may have left endless work.
    running.client.resume()
    # The leases of a router that the test killed would last for minutes.
    running.instance("weights")._store._leases.clear()
