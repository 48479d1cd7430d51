"""Runs each engine in a process of its own, so that a crash or a hang ends only its own checks."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from graphs.check.report import first_line

POLL_S = 0.2
EXIT_S = 20  # for a process to end, and to free its memory
PRELOADED = ["peft", "transformers.models.qwen3.modeling_qwen3", "graphs.check.engine"]


class Died(Exception):
    """A process ended before its work did."""


class Processes:
    """Owns the way in which children are started, and the folder of their logs."""

    def __init__(self, logs: Path, timeout_s: float) -> None:
        self._logs = logs
        self._timeout_s = timeout_s
        self._context: Any = multiprocessing.get_context("spawn")
        self._stopped = False

    def share_imports(self) -> None:
        """Fork later children from one process. Neither CUDA nor a Mac's libraries allow that."""
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)

    def run(self, name: str, work: str, *args: Any) -> Iterator[Any]:
        """What `work`, a `module:function`, yields in a new process. It may raise `Died`."""
        if self._stopped:
            raise Died("the check was stopped")
        log = self._logs / f"{name}.log"
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_child, args=(writer, log, work, args))
        process.start()
        writer.close()
        deadline = time.monotonic() + self._timeout_s
        try:
            while time.monotonic() < deadline and not self._stopped:
                alive = process.is_alive()  # Its own children may hold the pipe open after it.
                if alive and not reader.poll(POLL_S):
                    continue
                try:
                    kind, value = reader.recv() if reader.poll() else ("lost", None)
                except EOFError:
                    kind = "lost"
                if kind != "item":
                    process.join(EXIT_S)
                if kind == "end":
                    return
                if kind == "lost":
                    raise Died(f"its process {_ending(process.exitcode)}. See {log}")
                if kind == "error":
                    raise Died(f"{value}. See {log}")
                yield value
            raise Died(f"it did not end within --timeout, {self._timeout_s:g} s. See {log}")
        finally:
            _kill_group(process)
            reader.close()

    def stop(self) -> None:
        """Each `run` then ends its child."""
        self._stopped = True


def _child(writer: Connection, log: Path, work: str, args: tuple[Any, ...]) -> None:
    os.setsid()  # Its engine's workers are then in its group.
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    last: tuple[str, str | None] = ("end", None)
    try:
        for item in pkgutil.resolve_name(work)(*args):
            writer.send(("item", item))
    except Exception as error:
        traceback.print_exc()
        last = ("error", first_line(error))
    sys.stdout.flush()
    writer.send(last)


def _ending(code: int | None) -> str:
    if code is not None and code < 0:
        return f"was ended by {signal.Signals(-code).name}"
    return f"exited with {code}"


def _kill_group(process: Any) -> None:
    """It waits, since the next engine needs the memory that these hold."""
    members = []
    for member in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if member.pid != process.pid and os.getpgid(member.pid) == process.pid:
                member.kill()
                members.append(member)
    process.kill()
    process.join()
    deadline = time.monotonic() + EXIT_S
    for member in members:
        with contextlib.suppress(psutil.Error):
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(POLL_S / 10)
