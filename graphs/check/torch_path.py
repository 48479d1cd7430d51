"""The torch engine takes a slower path if a faster one fails. Here that is a failure."""

from typing import Any

from deployments.backends.pytorch.cpu import library
from graphs.check.report import Finding, Machine, judged


def check(backend: Any, machine: Machine) -> Finding:
    detail = f"on {machine.device}, {backend.manner}"
    if backend.fallback_cause:
        detail += f", because: {backend.fallback_cause.partition(chr(10))[0]}"
    elif machine.device == "cpu":
        detail += f", {'with' if library.for_this_cpu() else 'without'} our C++ kernels"
    return judged("path", not backend.fallback_cause, detail)
