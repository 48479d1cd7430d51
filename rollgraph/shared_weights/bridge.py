"""Opens a replica's own parameters from its bridge file, and takes turns with it to use them."""

import base64
import contextlib
import fcntl
import json
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from rollgraph import private_api
from rollgraph.errors import Unavailable
from rollgraph.protocol.model_class import auto_class, is_multimodal

# The parts of torch's handle to a storage on a GPU, by Atropos's names.
CUDA_FIELDS = (
    *("device_index", "ipc_handle_b64", "storage_size", "storage_offset_orig"),
    *("ref_counter_handle_b64", "ref_counter_offset", "event_handle_b64", "event_sync_required"),
)


@contextlib.contextmanager
def locked(bridge_file: str) -> Iterator[IO[str]]:
    """Held by whoever changes the weights. The system frees it if that process dies.

    A trainer leaves in it the number of the version that the weights now are, or nothing.
    """
    if not os.path.exists(bridge_file):
        raise Unavailable("the replica was lost: attach again, for the latest version")
    with open(f"{bridge_file}.lock", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked data loader would keep it past `close`


def open_model(bridge_file: str, replica: str) -> Any:
    """A transformers model whose parameters are the replica's."""
    import torch
    from accelerate import init_empty_weights  # type: ignore[import-untyped]
    from transformers import AutoConfig

    try:
        bridge = json.loads(Path(bridge_file).read_bytes())
        if bridge["replica"] != replica:
            raise OSError(f"{bridge_file} is that of {bridge['replica']}")
        memory = bridge["shared_memory"]
        handles = memory["handles"] if memory else bridge["ipc_handles"]
        storage_of = _in_memory(memory["file"]) if memory else _on_cuda
    except OSError as error:
        raise Unavailable(
            f"the weights of {replica} cannot be opened: {error}. "
            "The trainer must run on its node, as the same user"
        ) from None
    state = {}
    for name, handle in handles.items():
        storage, dtype = storage_of(handle), getattr(torch, handle["dtype"].removeprefix("torch."))
        layout = handle["tensor_storage_offset"], handle["shape"], handle["stride"]
        state[name] = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    config = AutoConfig.for_model(**bridge["model_config"])
    with init_empty_weights(include_buffers=False):
        model = auto_class(is_multimodal(config)).from_config(config)
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    return model.to(storage.device).eval()


def _in_memory(path: str) -> Callable[[dict[str, Any]], Any]:
    import torch

    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return lambda handle: torch.frombuffer(
        memory,
        dtype=torch.uint8,
        count=handle["storage_size"],
        offset=handle["storage_offset_orig"],
    ).untyped_storage()


def _on_cuda(handle: dict[str, Any]) -> Any:
    import torch

    seen = [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]
    if handle["device_uuid"] not in seen:
        raise Unavailable(f"the trainer does not see the replica's GPU, {handle['device_uuid']}")
    rest = [
        base64.b64decode(handle[k]) if k.endswith("_b64") else handle[k] for k in CUDA_FIELDS[1:]
    ]
    return private_api.open_cuda_storage(seen.index(handle["device_uuid"]), *rest)
