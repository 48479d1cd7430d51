"""The graph's side of a trainer's process group, on Gloo and with no Ray."""

import asyncio
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch import distributed as dist

from rollgraph import InvalidRequest
from weights import private_api
from weights.config import CollectiveConfig
from weights.sources.atropos import group_member, receiver


def test_it_waits_in_the_store_for_longer_than_a_join_may_take(monkeypatch):
    """NCCL reads a key there that the trainer sets only at its first broadcast."""
    monkeypatch.setattr(group_member, "JOIN_S", 1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def as_nccl(name, size, rank, backend, store, wait):
        store.get("unique id")  # This takes the store's own timeout, which Gloo's waits do not.
        return dist.ProcessGroupGloo(store, rank, size, wait)

    monkeypatch.setattr(private_api, "process_group", as_nccl)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, 2, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    member = group_member.Member()
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(member.join, f"tcp://127.0.0.1:{port}", 2, "cpu")
        time.sleep(2)
        assert not joined.done(), joined.exception()
        own = dist.PrefixStore(group_member.GROUP_NAME, store)
        own.set("unique id", "1")
        trainer = dist.ProcessGroupGloo(own, 0, 2, timedelta(seconds=60))
        joined.result()
        sent = trainer.broadcast(torch.tensor([5]), 0)
        assert member.next_step() == 5
        sent.wait()


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has no NCCL")
def test_a_head_node_with_gpus_must_name_the_device(monkeypatch, tmp_path):
    node = {"NodeID": "head", "Resources": {"GPU": 2.0}}
    context = SimpleNamespace(get_node_id=lambda: "head")
    cluster = SimpleNamespace(nodes=lambda: [node], get_runtime_context=lambda: context)
    monkeypatch.setattr(receiver, "ray", cluster)
    settings = SimpleNamespace(collective=CollectiveConfig(addresses=["127.0.0.1:1"]))
    publisher = SimpleNamespace(settings=settings, store=SimpleNamespace(root=tmp_path))
    with pytest.raises(InvalidRequest, match=r"collective\.device is needed"):
        asyncio.run(receiver.Receiver(publisher).start("tcp://127.0.0.1:1", 2, {}, 8))
