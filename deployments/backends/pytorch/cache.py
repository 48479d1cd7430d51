"""Bookkeeping for the KV cache, without tensors: who uses which slot, and known prefixes.

A slot holds one token's keys and values, in every layer. Any number of sequences may share it.
"""

import hashlib
from array import array
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from deployments.backends.base import Task
from weights.adapter import VersionKey

Slots = NDArray[np.int64]

BLOCK = 16  # prefixes are remembered in runs of this many tokens
NO_SLOTS: Slots = np.empty(0, np.int64)


class SlotCache:
    """Owns the slots. One is free when no sequence uses it and no remembered block holds it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.available = capacity  # slots that no sequence uses: free, or only remembered
        self._users = np.zeros(capacity, np.int32)
        self._remembered = np.zeros(capacity, np.int32)
        self._free = list(range(capacity - 1, -1, -1))  # a stack, so warm pages are used again
        self._blocks: OrderedDict[bytes, tuple[VersionKey, Slots]] = OrderedDict()  # oldest first

    def take(self, count: int) -> Slots:
        """Take `count` slots, which must be available. Old blocks are forgotten to free them."""
        while len(self._free) < count:
            self.forget(next(iter(self._blocks)))
        slots = np.array([self._free.pop() for _ in range(count)], np.int64)
        self._users[slots] = 1
        self.available -= count
        return slots

    def share(self, slots: Slots) -> None:
        self.available -= self.unused(slots)
        self._users[slots] += 1

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1
        self.available += self.unused(slots)
        self._reclaim(slots)

    def unused(self, slots: Slots) -> int:
        """How many of `slots` no sequence uses."""
        return int(np.count_nonzero(self._users[slots] == 0))

    def lookup(self, task: Task, tokens: list[int]) -> Slots:
        """The slots of the longest known prefix of `tokens` under exactly the task's version."""
        found = [NO_SLOTS]
        for name in _block_names(task, tokens):
            if name not in self._blocks:
                break
            found.append(self._blocks[name][1])
        return np.concatenate(found)

    def remember(self, task: Task, tokens: list[int], slots: Slots) -> None:
        """Offer `slots`, which hold the start of `tokens`, to later sequences."""
        names = _block_names(task, tokens[: len(slots)])
        # The last block goes in first, so that a prefix is forgotten from its end.
        for index, name in reversed(list(enumerate(names))):
            self.keep(name, task.version, slots[index * BLOCK : (index + 1) * BLOCK])

    def keep(self, name: bytes, version: VersionKey, slots: Slots) -> None:
        """Remember `slots` as a block, unless there is one of that name."""
        if name not in self._blocks:
            self._blocks[name] = version, slots.copy()
            self._remembered[slots] += 1
        self._blocks.move_to_end(name)

    def kept(self, name: bytes) -> Slots | None:
        if name not in self._blocks:
            return None
        self._blocks.move_to_end(name)
        return self._blocks[name][1]

    def forget_version(self, version: VersionKey) -> None:
        for name in [name for name, (owner, _) in self._blocks.items() if owner == version]:
            self.forget(name)

    def forget_all(self) -> None:
        for name in list(self._blocks):
            self.forget(name)

    def forget(self, name: bytes) -> None:
        if name in self._blocks:
            _, slots = self._blocks.pop(name)
            self._remembered[slots] -= 1
            self._reclaim(slots)

    def _reclaim(self, slots: Slots) -> None:
        idle = (self._users[slots] == 0) & (self._remembered[slots] == 0)
        self._free += slots[idle][::-1].tolist()


def owner(task: Task) -> bytes:
    """Tasks with the same owner compute the same from the same tokens."""
    return ascii((task.version.number and task.version, task.salt)).encode()


def contents(task: Task, tokens: list[int]) -> "array[int]":
    """`tokens`, with each image's digest in the place of its first token."""
    values = array("q", tokens)
    for image in task.image_inputs:
        if image.start < len(values):
            values[image.start] = int.from_bytes(image.digest[:8], signed=True)
    return values


def _block_names(task: Task, tokens: list[int]) -> list[bytes]:
    """A name for each full block, hashed from the version, the salt and the tokens to its end."""
    running = hashlib.sha256(owner(task))
    data = memoryview(contents(task, tokens))
    names = []
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        running.update(data[end - BLOCK : end])
        names.append(running.digest())
    return names
