"""Bookkeeping for the states of recurrent layers, without tensors.

A state sums up all of a sequence so far, and cannot be cut back. So a hybrid model can reuse a
prefix only where a *snapshot* was taken: a state, with the slots of the tokens that led to it.
"""

from collections import OrderedDict

from deployments.backends.base import Task
from deployments.backends.pytorch.cache import NO_SLOTS, SlotCache, Slots, contents, owner

ZERO = 0  # the row of the state before any token. It is never written.


class StateCache:
    """Owns the rows of the states. A row that several hold is copied when one of them goes on."""

    def __init__(self, capacity: int, slots: SlotCache) -> None:
        self.capacity = capacity
        self._slots = slots
        self._holders = [0] * (capacity + 1)
        self._free = list(range(capacity, ZERO, -1))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # oldest first

    def share(self, row: int) -> None:
        self._holders[row] += 1

    def release(self, row: int) -> None:
        self._holders[row] -= 1
        if row != ZERO and not self._holders[row]:
            self._free.append(row)

    def successor(self, row: int) -> int:
        """Trade a row for one that may be written. There is one for each of `capacity` holders."""
        self.release(row)  # If nobody else holds it, it comes straight back.
        while not self._free:
            self._forget(next(iter(self._snapshots)))
        self.share(row := self._free.pop())
        return row

    def remember(self, task: Task, tokens: list[int], slots: Slots, row: int) -> None:
        """Take a snapshot. `row` must have been computed from exactly the tokens in `slots`."""
        name = _name(task, tokens[: len(slots)])
        self.share(row)
        if name in self._snapshots:
            self._forget(name)
        self._snapshots[name] = row
        self._slots.keep(name, task.version, slots)

    def lookup(self, task: Task, tokens: list[int]) -> tuple[Slots, int]:
        """The longest snapshot that `tokens` start with."""
        whole = _name(task, tokens)
        for name in sorted(filter(whole.startswith, self._snapshots), key=len, reverse=True):
            if (slots := self._slots.kept(name)) is not None:
                self._snapshots.move_to_end(name)
                return slots, self._snapshots[name]
            self._forget(name)  # Its slots were taken, or its version is gone.
        return NO_SLOTS, ZERO

    def _forget(self, name: bytes) -> None:
        self._slots.forget(name)
        self.release(self._snapshots.pop(name))


def _name(task: Task, tokens: list[int]) -> bytes:
    return owner(task) + contents(task, tokens).tobytes()
