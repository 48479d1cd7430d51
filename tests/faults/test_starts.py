"""A start that goes wrong says why, and harms nothing that runs."""

import httpx
import pytest

from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to, ids
from tests.support.starts import UnluckyReplica

pytestmark = pytest.mark.extended


def pool_messages(graph):
    reply = httpx.get(f"{graph.url}/health")
    return reply.json()["message"] if reply.status_code == 503 and "{" in reply.text else ""


def test_a_pool_is_tried_again_after_three_failed_starts(cluster, tiny, tmp_path):
    (tmp_path / "fail").touch()
    env = {"env_vars": {"STARTS": str(tmp_path)}}
    pools = [pool(name, runtime_env=env) for name in ("raises", "killed")]
    with cluster.deploy(UnluckyReplica, model=tiny.source, pools=pools) as graph:
        for name in ("raises", "killed"):
            eventually(lambda name=name: len(list(tmp_path.glob(f"{name}-*"))) > 3, 400)
        message = pool_messages(graph)
        assert "pool 'raises' cannot start: MemoryError('the device is full')" in message
        assert "pool 'killed' cannot start: its replicas die while they load" in message
        (tmp_path / "fail").unlink()
        eventually(lambda: httpx.get(f"{graph.url}/health").is_success, 200)
        eventually(lambda: len(graph.replicas()) == 2, 200)
        assert_true_to(tiny.base, graph.client.generate([ids(5)], n=2, max_tokens=3)[0])


def test_a_pool_whose_processes_never_begin_has_serves_cause(cluster, tiny):
    pools = [pool("cpu", runtime_env={"working_dir": "file:///no/such/folder.zip"})]
    with cluster.deploy(model=tiny.source, pools=pools) as graph:
        eventually(lambda: "cannot start" in pool_messages(graph), 200)
        assert "folder.zip" in pool_messages(graph)
