"""An engine's parameters, in memory that a trainer on the same node can open."""

import base64
import itertools
import mmap
import os
from typing import Any

import torch
from torch import Tensor

from deployments.backends.pytorch import private_api
from deployments.backends.pytorch.linear import Projection
from deployments.backends.scratch import scratch_folder
from rollgraph.shared_weights.bridge import CUDA_FIELDS
from weights.model.info import SetupError

ALIGNMENT = 64


class SharedParameters:
    def __init__(self, model: Any, projections: list[Projection]) -> None:
        if model.device.type not in ("cpu", "cuda"):
            raise SetupError(f"shared_weights needs CUDA or the CPU, not {model.device.type}")
        self._config, self._file = model.config.to_dict(), None
        if model.device.type == "cpu":
            tensors = [*model.parameters(), *(t for p in projections for t in p.tensors)]
            self._file = _move_to_shared_memory(list({id(t): t for t in tensors}.values()))
        self._views: dict[str, Tensor] = model.state_dict()
        for projection in projections:
            self._views |= projection.parameters()

    def overwrite(self, state: dict[str, Tensor]) -> None:
        for name, view in self._views.items():
            view.copy_(state[name])
        if self._file is None:
            torch.cuda.synchronize()

    def describe(self) -> dict[str, Any]:
        """The fields of Atropos's bridge file, and `model_config` and `shared_memory`."""
        mappings, handles = {}, {}
        for name, view in sorted(self._views.items()):
            facts = {"shape": list(view.shape), "dtype": str(view.dtype)}
            mappings[name] = {"vllm_name": name, **facts, "device": str(view.device)}
            handles[name] = facts | {
                "stride": list(view.stride()),
                "tensor_storage_offset": view.storage_offset(),
            }
            if self._file:
                handles[name]["storage_offset_orig"] = (
                    view.untyped_storage().data_ptr() - self._file[1]
                )
                handles[name]["storage_size"] = view.untyped_storage().nbytes()
            else:
                handles[name] |= _cuda_handle(view)
        return {
            "tp_degree": 1,
            "dp_shard_degree": 1,
            "param_names": list(mappings),
            "num_params": len(mappings),
            "param_mappings": mappings,
            "shared_weights_enabled": True,
            "single_copy_enabled": not self._file,
            "ipc_handles": {} if self._file else handles,
            "shared_memory": {"file": self._file[0], "handles": handles} if self._file else None,
            "model_config": self._config,
        }


def _move_to_shared_memory(tensors: list[Tensor]) -> tuple[str, int]:
    """Returns the path that opens the memory, and its address here."""
    if hasattr(os, "memfd_create"):  # it goes with its last user, and /dev/shm is often small
        descriptor = os.memfd_create("rollgraph-weights")
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
    else:
        path = str(scratch_folder() / "weights")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    starts = [0, *itertools.accumulate(t.nbytes + -t.nbytes % ALIGNMENT for t in tensors)]
    os.ftruncate(descriptor, starts[-1])
    memory = mmap.mmap(descriptor, starts[-1])
    for tensor, start in zip(tensors, starts, strict=False):
        room = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        tensor.data = room.view(tensor.shape).copy_(tensor)
    return path, tensors[0].data_ptr()


def _cuda_handle(view: Tensor) -> dict[str, Any]:
    values = zip(CUDA_FIELDS, private_api.share_cuda(view), strict=True)
    handle = {k: base64.b64encode(v).decode() if k.endswith("_b64") else v for k, v in values}
    # Ray hides a node's other GPUs, so the index may differ in the trainer.
    return handle | {"device_uuid": str(torch.cuda.get_device_properties(view.device).uuid)}
