"""Finds the device, and measures its memory."""

import contextlib
import os
import platform
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil
import torch

from deployments.backends.pytorch import device as devices
from graphs.check.report import Machine

LIBRARIES = ("torch", "triton", "transformers", "peft", "vllm", "mlx-lm", "tinygrad")
DEVICE_FILES = Path("/dev")
READ_BYTES = 1 << 30  # more than any processor's caches hold
READS = 5


def survey() -> Iterator[Machine]:
    # A GPU that torch cannot use is an error, or every check would pass on the CPU.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_gpu = torch.cuda.is_available() or (not hidden and any(DEVICE_FILES.glob("nvidia[0-9]*")))
    device = devices.pick_device(None, int(has_gpu))
    versions = {}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    yield Machine(
        device=device.type,
        name=torch.cuda.get_device_name() if has_gpu else platform.machine(),
        memory_bytes=devices.free_bytes(device),
        host_memory_bytes=devices.free_bytes(torch.device("cpu")),
        cores=torch.get_num_threads(),
        half="float16" if devices.pick_dtype("auto", device) == torch.float16 else "bfloat16",
        versions=versions,
    )


def bandwidth(device: str) -> float:
    """The most bytes a second that a plain sum, or a product with one vector, reads."""
    matrix = torch.ones(READ_BYTES // 4 // 4096, 4096, device=device)
    best = 0.0
    for read in (matrix.sum, partial(torch.mv, matrix, matrix[0])):
        for _ in range(3):  # The first round warms up.
            start = time.perf_counter()
            results = [read() for _ in range(READS)]
            results[-1].cpu()  # This waits for the device.
            best = max(best, READS * matrix.nbytes / (time.perf_counter() - start))
    return best


def used_bytes(device: str, backend: str) -> int:
    """On CUDA, it counts all the GPU's processes: a container cannot tell which are its own."""
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    if backend == "mlx":
        mx = sys.modules["mlx.core"]
        return int(mx.get_active_memory() + mx.get_cache_memory())
    if device == "mps":
        return torch.mps.driver_allocated_memory()
    return int(psutil.Process().memory_info().rss)
