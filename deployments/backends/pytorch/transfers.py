"""Copies between the host and the device. Each one costs more than a layer, so they are joined."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 16  # Triton compiles a kernel again for pointers that are aligned in another way.

Arrays = dict[str, NDArray[Any]]


def upload(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    """One copy. On CUDA the host does not wait for it, or for the work that is queued before it."""
    sizes = (array.nbytes + -array.nbytes % ALIGNMENT for array in arrays.values())
    *starts, total = itertools.accumulate(sizes, initial=0)
    pinned = device.type == "cuda"
    staging = torch.empty(total, dtype=torch.uint8, pin_memory=pinned)
    memory = staging.numpy()
    for array, start in zip(arrays.values(), starts, strict=True):
        memory[start : start + array.nbytes] = array.ravel().view(np.uint8)
    sent = staging.to(device, non_blocking=pinned)
    return {
        name: sent[start : start + a.nbytes].view(getattr(torch, a.dtype.name)).view(a.shape)
        for (name, a), start in zip(arrays.items(), starts, strict=True)
    }


def upload_one(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    return upload({"values": np.array(values, dtype)}, device)["values"]


def download(tensors: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """One copy, and so one wait. Integers travel as float32, which is exact up to 16 million."""
    joined = torch.cat([tensor.flatten().float() for tensor in tensors.values()]).cpu().numpy()
    parts = np.split(joined, np.cumsum([tensor.numel() for tensor in tensors.values()])[:-1])
    return {
        name: (part if t.is_floating_point() else part.astype(np.int64)).reshape(t.shape).tolist()
        for (name, t), part in zip(tensors.items(), parts, strict=True)
    }
