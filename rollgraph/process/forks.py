"""Keeps a client usable in a forked child, such as a worker of a DataLoader."""

import os
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from rollgraph.errors import Unavailable

T = TypeVar("T")

_inherited_ray = False


class PerProcess(Generic[T]):
    """A value that each process makes for itself, when it first needs it.

    A child keeps its parent's value and never touches it: the two share its sockets.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        if (pid := os.getpid()) not in self._by_pid:
            self._by_pid.setdefault(pid, self._make())
        return self._by_pid[pid]


def check_same_process(owner: int, what: str) -> None:
    if os.getpid() != owner:
        raise Unavailable(f"{what} belongs to the process that this one was forked from")


def check_ray_is_usable() -> None:
    if _inherited_ray:
        raise Unavailable("Ray does not work in a forked process: connect by the graph's URL")


def _note_fork() -> None:
    global _inherited_ray
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    _inherited_ray = bool(is_initialized and is_initialized())


os.register_at_fork(after_in_child=_note_fork)
