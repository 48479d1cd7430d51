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
IDLE = timedelta(days=30)  # between two steps

Layout = dict[str, tuple[list[int], str]]
"""Each tensor's shape and type, in the order of the broadcasts."""


class TrainerLeft(Exception):
    """The group broke up between two steps, so no step was lost."""


class Member:
    """Owns this process's side of the group."""

    def join(self, init_method: str, world_size: int, device: str | None) -> None:
        import torch

        dist: Any = torch.distributed
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device.index or 0)
        meeting = dist.rendezvous(init_method, RANK, world_size, timeout=timedelta(seconds=JOIN_S))
        store = dist.PrefixStore(GROUP_NAME, next(meeting)[0])
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        self._group = private_api.process_group(GROUP_NAME, world_size, RANK, backend, store, IDLE)

    def receive(self, layout: Layout) -> tuple[int, Buffer] | None:
        """The next step and its tensors, or None if the trainer has finished."""
        try:
            step = int(self._next([1], "int64"))
        except RuntimeError as error:
            raise TrainerLeft(str(error)) from None
        if step < 0:
            return None
        tensors = {name: self._next(*kind).float().numpy() for name, kind in layout.items()}
        return step, pack(tensors)

    def confirm(self) -> None:
        if (mark := int(self._next([1], "int64"))) != 1:
            raise ValueError(
                f"a step ended with {mark}, not 1: the tensors are not those announced"
            )

    def _next(self, shape: list[int], dtype: str) -> Any:
        import torch

        tensor = torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)
        self._group.broadcast(tensor, 0).wait()
        return tensor.cpu()
