"""Compiles the kernels for this CPU, once a machine, and loads them."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from ctypes import c_double, c_long, c_void_p
from pathlib import Path

import torch

from rollgraph.process import progress
from rollgraph.process.log import get_logger

SOURCES = Path(__file__).parent
FLAGS = ("-std=c++17", "-O3", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
TARGETS = {
    # The bfloat16 instructions run only where `multiplies_pairs` allows them.
    "AVX512": ("-march=skylake-avx512", "-mprefer-vector-width=512", "-mavx512bf16"),
    "AVX2": ("-march=haswell",),
}
COMPILE_TIMEOUT_S = 300

_TYPES = {"p": c_void_p, "i": c_long, "f": c_double}
_ARGUMENTS = {
    "lanes": "",
    "panel_width": "",
    "has_pairs": "",
    "fits_bfloat16": "pi",
    "pack": "ppiii",
    "refill": "ppiii",
    "project": "ppipi",
    "adapt": "pppiipi",
    "forward": "piii",
    "draw": "pippppippi",
}

logger = get_logger()


def for_this_cpu() -> ctypes.CDLL | None:
    """None if they cannot run here."""
    target = torch.backends.cpu.get_cpu_capability()
    return load(target) if target in TARGETS else None


def has_bfloat16() -> bool:
    """Whether this CPU multiplies in bfloat16. Those with AMX do."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def multiplies_pairs(kernels: ctypes.CDLL) -> bool:
    """Whether these kernels can use this CPU's bfloat16 instructions."""
    return has_bfloat16() and bool(kernels.has_pairs())


@functools.cache
def load(target: str) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(_built(target)))
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "stderr", None) or error
        logger.warning("the CPU kernels need g++, and steps are slower without: %.500s", cause)
        return None
    for name, letters in _ARGUMENTS.items():
        getattr(library, name).argtypes = [_TYPES[letter] for letter in letters]
    return library


def _built(target: str) -> Path:
    command = [*shlex.split(os.environ.get("CXX") or "g++"), *FLAGS, *TARGETS[target]]
    sources = sorted(SOURCES.glob("*.cpp"))
    texts = [file.read_bytes() for file in (*sources, *sorted(SOURCES.glob("*.h")))]
    key = hashlib.sha256(repr((command, texts)).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollgraph"
    folder.mkdir(parents=True, exist_ok=True)
    file, partial = folder / f"kernels-{key}.so", folder / f"kernels-{key}.partial"
    with (folder / "kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a node's replicas start together
        if not file.exists():
            command += ["-o", str(partial), *map(str, sources)]
            with progress.step("compiling the CPU kernels, once for this machine"):
                subprocess.run(
                    command, check=True, capture_output=True, text=True, timeout=COMPILE_TIMEOUT_S
                )
            partial.rename(file)
    return file
