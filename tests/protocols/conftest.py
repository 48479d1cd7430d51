import os
import socket
from pathlib import Path

import httpx
import pytest

from tests.support import agent_model, memory, qwenlike
from tests.support.graphs import pool

collect_ignore = ["own_env"]  # unless the command names it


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


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    return agent_model.build(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def agent_graph(agent):
    with memory.deploy(model=agent.source) as graph:
        graph.wait_for_replicas(1)
        yield graph


@pytest.fixture
def contacted(monkeypatch):
    """The ports to which this process connects. Any other host than this one is refused."""
    ports, strays = set(), []
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def check(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strays.append(host)
            raise OSError(f"a test may not contact {host!r}")

    def connecting(self, address):
        if self.family != socket.AF_UNIX:
            check(address[0])
            ports.add(address[1])
        return connect(self, address)

    def looking_up(host, *args, **kwargs):
        check(host)
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket.socket, "connect", connecting)
    monkeypatch.setattr(socket, "getaddrinfo", looking_up)
    yield ports
    assert not strays
