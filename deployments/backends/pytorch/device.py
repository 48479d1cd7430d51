"""Choices that depend on the hardware: device, number type, cache size and memory tuning."""

import contextlib
import ctypes
import gc
import math
import mmap
import platform
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from deployments.backends.base import Dtype, EngineSpec
from deployments.backends.pytorch import Options
from weights.model.info import SetupError

GB = 1 << 30
CUDA_CACHE_SHARE = 0.7  # of the memory that is free once the model has loaded
CACHE_SHARE = 0.05  # elsewhere, the trainer and the other replicas use the same memory
CONTEXT_SHARE = 1 / 3  # of that memory, for a context whose length the config leaves open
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
        if found and (found.type == "mps" or (found.type == "cuda" and gpus)):
            return found
        if gpus:
            raise SetupError(
                f"the replica has a GPU that torch {torch.__version__} cannot use: {_no_cuda()}. "
                "To run on the CPU, set the pool's num_gpus: 0, or an empty CUDA_VISIBLE_DEVICES"
            )
        return torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"engine.device {name!r} cannot be used: {cause}") from error


def _no_cuda() -> str:
    """torch's own words, which tell a missing driver from an old one, or from a CPU's build."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return "it finds no CUDA device"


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


class CacheSize(NamedTuple):
    slots: int
    states: int  # of recurrent layers
    max_model_len: int


def cache_size(
    options: Options, spec: EngineSpec, slot_bytes: int, state_bytes: int, device: torch.device
) -> CacheSize:
    """How many tokens and recurrent states the cache holds. One whole context must fit."""
    free = free_bytes(device)
    share = options.cache_share or (CUDA_CACHE_SHARE if device.type == "cuda" else CACHE_SHARE)
    budget = int(options.cache_gb * GB if options.cache_gb else free * share)
    wanted_states = STATES_PER_SEQUENCE * spec.max_sequences
    # Off a GPU the default budget is small, and may be passed for one long context.
    roomy = device.type != "cuda" and not (options.cache_gb or options.cache_share)
    if roomy:
        room = context_bytes(free, spec) - state_bytes
        remedy = "free some memory"
    else:
        # A context that nobody has asked for must not take the room of the states.
        for_states = min(budget // 2, wanted_states * state_bytes) if spec.may_shorten else 0
        room = budget - max(state_bytes, for_states)
        needed = (spec.model.max_model_len * slot_bytes + state_bytes) / GB * 1.01
        remedy = f"set engine.cache_gb to {needed:.3g} or more"
    context = spec.context_within(max(0, room) // slot_bytes, remedy)
    states = 0
    if state_bytes:
        room = budget // 2 if roomy else min(budget // 2, budget - context * slot_bytes)
        states = max(1, min(room // state_bytes, wanted_states))
    slots = min((budget - states * state_bytes) // slot_bytes, MAX_SLOTS)
    return CacheSize(max(slots, context), states, context)


def context_bytes(free: int, spec: EngineSpec) -> int:
    """What one sequence's cache may take of memory that other programs use too."""
    return int(free * CONTEXT_SHARE) if spec.may_shorten else free


def reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For the cache. Huge pages spare a CPU most page faults; unused ones cost nothing."""
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def return_freed_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
