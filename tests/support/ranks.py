"""Two trainers in a Gloo group, and what they run. They reach the graph over HTTP."""

import os
from concurrent.futures import FIRST_EXCEPTION, wait
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.support.trainers import Trainer

SIZE = 2


class Ranks:
    def __init__(self, folder):
        self._trainers = [Trainer() for _ in range(SIZE)]
        store = f"file://{folder}/store"
        joining = [one.start(_join, store, rank) for rank, one in enumerate(self._trainers)]
        for future in joining:
            future.result(400)

    def __call__(self, function, *args):
        """What each rank returns. An error of any rank is raised, though the other hangs."""
        futures = [trainer.start(function, *args) for trainer in self._trainers]
        for future in wait(futures, 400, FIRST_EXCEPTION).done:
            future.result()
        return [future.result(0) for future in futures]

    def kill(self):
        for trainer in self._trainers:
            trainer.kill()


def _join(store, rank):
    """With the variables that torchrun sets, which accelerate reads."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(SIZE), LOCAL_WORLD_SIZE=str(SIZE), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store, timedelta(seconds=200), SIZE, rank)


def shard(model, **settings):
    mesh = dist.init_device_mesh("cpu", (SIZE,))
    layers = [one for one in model.modules() if type(one).__name__.endswith("DecoderLayer")]
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, **settings)
    return model


def step(model):
    """Each rank has its own data."""
    model(torch.tensor([[5, 6, 7 + dist.get_rank()]])).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.02).step()
    model.zero_grad()
