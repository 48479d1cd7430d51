"""The trainer's side of Atropos's LoRA broadcast, on Gloo."""

from datetime import timedelta
from typing import Any

import httpx
import torch
from torch import distributed as dist

GROUP_NAME = "lora_weight_nccl"


def lora_tensors(model: Any) -> dict[str, torch.Tensor]:
    return {name: p.detach() for name, p in sorted(model.named_parameters()) if "lora_" in name}


def start_body(address: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    metadata = {
        "param_names": list(tensors),
        "param_shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        "param_dtypes": {name: str(tensor.dtype) for name, tensor in tensors.items()},
        "num_params": len(tensors),
    }
    return {"init_method": f"tcp://{address}", "param_metadata": metadata, "param_mappings": {}}


class Broadcaster:
    def __init__(self, url: str, address: str, tensors: dict[str, torch.Tensor]) -> None:
        body, timeout = start_body(address, tensors), timedelta(seconds=120)
        httpx.post(f"{url}/nccl/start_receiver", json=body, timeout=60).raise_for_status()
        store, _, _ = next(dist.rendezvous(body["init_method"], 0, 2, timeout=timeout))
        self._group, _ = dist.distributed_c10d._new_process_group_helper(
            2,
            0,
            [],
            "gloo",
            dist.PrefixStore(GROUP_NAME, store),
            group_name=GROUP_NAME,
            timeout=timeout,
        )

    def send(self, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait()

    def update(self, step: int, tensors: dict[str, torch.Tensor]) -> None:
        self.send(torch.tensor([step]), *tensors.values(), torch.tensor([1]))
