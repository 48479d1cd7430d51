"""Choices that depend on the hardware: device, number type, cache size and memory tuning."""

import contextlib
import ctypes
import gc
import math
import mmap
import platform
from pathlib import Path

import psutil
import torch

from deployments.backends.base import Dtype, EngineSpec
from deployments.backends.pytorch import Options
from weights.model.info import SetupError

GB = 1 << 30
CUDA_CACHE_SHARE = 0.7  # of the memory that is free once the model has loaded
CACHE_SHARE = 0.05  # elsewhere, the trainer and the other replicas use the same memory
MAX_SLOTS = 1 << 23
STATES_PER_SEQUENCE = 4  # its own, and snapshots of prompts and earlier turns
CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def pick_device(name: str | None, gpus: float) -> torch.device:
    if name is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        # A CUDA device that Ray has not given to this replica is someone else's.
        usable = found and (found.type == "mps" or (found.type == "cuda" and gpus))
        return found if found and usable else torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"engine.device {name!r} cannot be used: {cause}") from error


def pick_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    """`auto` is float32 on the CPU, where 16 bits cost much accuracy and gain little speed."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if device.type == "mps" else torch.float32


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    for folder, limit, used in CGROUPS:  # in a container, the node's free memory is not ours
        with contextlib.suppress(OSError, ValueError, KeyError):
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            room = int((folder / limit).read_text()) - int((folder / used).read_text())
            free = min(free, room + int(stat["inactive_file"]))  # cached files make way
    return free


def cache_size(
    options: Options, spec: EngineSpec, slot_bytes: int, state_bytes: int, device: torch.device
) -> tuple[int, int]:
    """How many tokens and recurrent states the cache holds. One whole context must fit."""
    context = spec.model.max_model_len
    share = options.cache_share or (CUDA_CACHE_SHARE if device.type == "cuda" else CACHE_SHARE)
    budget = int(options.cache_gb * GB if options.cache_gb else free_bytes(device) * share)
    # Off a GPU, unused pages cost nothing, so the default budget may be passed for a long context.
    roomy = device.type != "cuda" and not (options.cache_gb or options.cache_share)
    states = 0
    if state_bytes:
        room = budget // 2 if roomy else min(budget // 2, budget - context * slot_bytes)
        states = max(1, min(room // state_bytes, STATES_PER_SEQUENCE * spec.max_sequences))
    slots = min(max(0, budget - states * state_bytes) // slot_bytes, max(context, MAX_SLOTS))
    if roomy:
        slots = max(slots, context)
    if slots < context:
        needed = (context * slot_bytes + state_bytes) / GB * 1.01
        raise SetupError(
            f"the cache holds {slots} tokens, and max_model_len is {context}: lower that, "
            f"or set engine.cache_gb to {needed:.3g} or more"
        )
    return slots, states


def reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For the cache. Huge pages spare a CPU most page faults; unused ones cost nothing."""
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's scratch tensors back: fresh pages are slow."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)


def return_freed_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
