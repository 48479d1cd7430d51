"""Helps to run Ray in a child process, and to end it with everything that it started."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import psutil

STOP_TIMEOUT_S = 60


def temp_root() -> str:
    """Where to put Ray's folder. A Mac's own temporary path is too long for its sockets."""
    return tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"


def family(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def stop_family(process: subprocess.Popen[Any], ask: Callable[[], object]) -> None:
    """`ask` tells the process to stop. Ray's workers outlive that by a moment, and are killed."""
    descendants = family(process.pid)[1:] if process.poll() is None else []
    with contextlib.suppress(subprocess.TimeoutExpired):
        ask()
        process.wait(STOP_TIMEOUT_S)
    process.kill()
    process.wait()
    for member in descendants:
        with contextlib.suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(descendants, timeout=2)
