import os
from pathlib import Path

import httpx
import pytest

from tests.support import qwenlike
from tests.support.graphs import pool


@pytest.fixture(scope="package")
def qwenish(tmp_path_factory):
    return qwenlike.build(tmp_path_factory.mktemp("qwenish"))


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return Path(os.path.realpath(tmp_path_factory.mktemp("adapters")))


@pytest.fixture(scope="package")
def running(cluster, qwenish, root):
    config = {"adapter_roots": [str(root)], "weights_dir": str(root / "weights")}
    config |= {"pools": [pool("cpu", replicas=2, max_sequences=4)], "return_sampling_mask": True}
    with cluster.deploy(model=qwenish.source, **config) as graph:
        graph.wait_for_replicas(2)
        yield graph


@pytest.fixture
def served(running):
    """Two replicas. Its tests may pause it, and publish to the default policy."""
    yield running
    running.client.resume()
    for name, latest in running.client.status()["policies"].items():
        if latest:
            running.client.delete_policy(name)


@pytest.fixture
def http(served):
    with httpx.Client(base_url=served.url, timeout=120) as client:
        yield client


@pytest.fixture
def saved(qwenish, root, policy):
    """Saves the adapter of a seed inside `adapter_roots`."""

    def save(seed):
        qwenish.adapter(seed).save_pretrained(folder := root / f"{policy}-{seed}")
        return str(folder)

    return save
