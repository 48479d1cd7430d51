"""Rank 1 of a trainer's process group, in a process of its own: killing that always frees it.

Each update is three kinds of broadcast from rank 0: the step, every tensor, and a closing 1.
"""

from datetime import timedelta
from typing import Any

from rollgraph.protocol.tensors import Buffer, pack
from weights import private_api

GROUP_NAME = "lora_weight_nccl"
RANK = 1
JOIN_S = 120
IDLE = timedelta(days=24)  # between two steps. A store counts its milliseconds in 31 bits.

Layout = dict[str, tuple[list[int], str]]
"""Each tensor's shape and type, in the order of the broadcasts."""


class TrainerLeft(Exception):
    """The group broke up between two steps, so no step was lost."""


class Member:
    """Owns this process's side of the group."""

    def join(self, init_method: str, world_size: int, device: str) -> None:
        import torch

        dist: Any = torch.distributed
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device.index or 0)
        meeting = dist.rendezvous(init_method, RANK, world_size, timeout=timedelta(seconds=JOIN_S))
        store = next(meeting)[0]
        # NCCL connects only at the trainer's first broadcast, and waits for that in the store.
        store.set_timeout(IDLE)
        store = dist.PrefixStore(GROUP_NAME, store)
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        self._group = private_api.process_group(GROUP_NAME, world_size, RANK, backend, store, IDLE)

    def next_step(self) -> int | None:
        """The number of the step that is coming, or None if the trainer has finished."""
        try:
            step = int(self._next([1], "int64"))
        except RuntimeError as error:
            raise TrainerLeft(str(error)) from None
        return None if step < 0 else step

    def receive(self, layout: Layout) -> Buffer:
        tensors = {name: self._next(*kind).float().numpy() for name, kind in layout.items()}
        if (mark := int(self._next([1], "int64"))) != 1:
            raise ValueError(
                f"a step ended with {mark}, not 1: the tensors are not those announced"
            )
        return pack(tensors)

    def _next(self, shape: list[int], dtype: str) -> Any:
        import torch

        tensor = torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)
        self._group.broadcast(tensor, 0).wait()
        return tensor.cpu()
