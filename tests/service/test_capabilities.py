"""The router goes by the capabilities of the replicas that are attached to it."""

import asyncio
import contextlib

import pytest

from deployments.backends import BACKENDS
from deployments.protocol import ReplicaInfo
from rollgraph import InvalidAdapter, InvalidRequest
from tests.support import memory
from tests.support.graphs import eventually, pool
from tests.support.models import ids


@pytest.fixture(scope="module")
def graph(tiny):
    """Its pools start no replicas, so that the tests can stand in for them."""
    none = {"min_replicas": 0, "max_replicas": 2}
    pools = [
        pool("new", backend="vllm", engine={"max_lora_rank": 32}, **none),
        pool("mixed", backend="auto", **none),
    ]
    with memory.deploy(model=tiny.source, pools=pools) as graph:
        yield graph


@contextlib.contextmanager
def attached(graph, id, pool, backend, logprobs_mode="processed", **engine):
    """Yields a function that waits for the next work which this replica is given."""
    capabilities = BACKENDS[backend](**engine).capabilities(logprobs_mode, 0)
    facts = {"pool": pool, "backend": backend, "state": "ready", "capabilities": capabilities}
    info = ReplicaInfo(id=id, node="", pid=0, **facts)
    orders = memory.Runtime(graph).remote("router").stream("attach", id, info)

    async def next_orders():
        return await anext(orders)

    async def close():
        await orders.aclose()

    with asyncio.Runner() as runner:
        runner.run(next_orders())
        try:
            yield lambda: eventually(lambda: runner.run(next_orders()).assignments)
        finally:
            runner.run(close())


def refusal(graph, adapter):
    try:
        graph.client.publish(adapter)
    except InvalidAdapter as error:
        return str(error)
    return ""


def test_a_redeployment_with_another_rank_and_logprobs_mode(graph, tiny):
    client, wide = graph.client, tiny.new_adapter(1, r=16)
    options = {"pool": "new", "temperature": 0.5}
    with (
        attached(graph, "old", "new", "vllm", "raw", max_lora_rank=8) as old_work,
        attached(graph, "next", "new", "vllm", max_lora_rank=32) as next_work,
    ):
        for mode, work in [("processed", next_work), ("raw", old_work)]:
            future = client.submit(ids(5), logprobs_mode=mode, **options)
            assert [one.task.sampling.logprobs_mode for one in work()] == [mode]
            future.cancel()
        eventually(lambda: "max_lora_rank, 8" in refusal(graph, wide))
    eventually(lambda: not refusal(graph, wide))
    with pytest.raises(InvalidRequest, match="logprobs_mode must be 'processed'"):
        client.generate([ids(5)], logprobs_mode="raw", **options)


def test_an_adapter_must_suit_every_backend_of_an_auto_pool(graph, tiny):
    wide = tiny.new_adapter(1, r=32)
    with attached(graph, "first", "mixed", "vllm"), attached(graph, "last", "mixed", "torch"):
        assert "max_lora_rank, 16" in eventually(lambda: refusal(graph, wide))
