"""What the client uses of a trainer's libraries beyond their public API. Each is imported late."""

from typing import Any


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` wrapped, whose parameters have the checkpoint's names."""
    return getattr(model, "_orig_mod", model)


def as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The tensors that `save_pretrained` would write. It can give them only to a disk."""
    from transformers.core_model_loading import revert_weight_conversion

    saved: dict[str, Any] = revert_weight_conversion(model, state)
    return saved


def write_count(tensor: Any) -> int:
    """How often a tensor was changed in place. Only autograd's own counter knows."""
    return int(tensor._version)


def open_cuda_storage(device: int, *handle: Any) -> Any:
    """A replica's GPU memory. torch's public way needs a pickle, and a bridge file is JSON."""
    import torch

    return torch.UntypedStorage._new_shared_cuda(device, *handle)


def backward_pass() -> int | None:
    """The id of the backward pass that this thread is running, if it is in one."""
    import torch

    id = torch._C._current_graph_task_id()
    return None if id < 0 else id
