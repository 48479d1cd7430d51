"""An engine takes a slower way if a faster one fails. Here that is a failure."""

from deployments.backends.base import Backend
from deployments.backends.pytorch.cpu import library
from deployments.backends.pytorch.engine import TorchBackend
from graphs.check.report import Case, Finding, Machine, judged


def check(backend: Backend, case: Case, machine: Machine) -> Finding:
    passed = backend.device != "cpu" or not machine.accelerates(case.backend)
    detail = f"on {backend.device}"
    if isinstance(backend, TorchBackend):
        detail += f", {backend.manner}"
        if cause := backend.fallback_cause.strip():
            passed = False
            detail += f", because: {cause:.300}"
        elif backend.device == "cpu":
            detail += f", {'with' if library.for_this_cpu() else 'without'} our C++ kernels"
    return judged("path", passed, detail)
