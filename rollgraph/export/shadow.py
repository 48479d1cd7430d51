"""A copy of the weights that were sent last, to find out what a step has changed."""

import os
import tempfile
import threading
import weakref

import numpy as np

from rollgraph.errors import InvalidAdapter
from rollgraph.process.log import get_logger
from rollgraph.protocol.patches import RUN_BYTES, Differ, hasher
from rollgraph.protocol.tensors import Buffer
from rollgraph.protocol.wire import TensorInfo

MOST_CHANGED = 0.25  # of a tensor's elements. Beyond it, a patch is over half the tensor's size.

logger = get_logger()


class Shadow:
    """Owns a temporary file with no name, so the copy takes no memory and goes with the process.

    It has only 16-bit tensors, since in float32 a step changes nearly every element.
    """

    def __init__(self) -> None:
        self._held: dict[str, TensorInfo] = {}
        self._places: dict[tuple[str, int], int] = {}  # in the file, by name and size
        self._end = 0
        self._descriptor: int | None = None
        self._failed = False
        self._lock = threading.Lock()

    def earlier(self, tensors: list[TensorInfo]) -> dict[str, str]:
        """The digests that these tensors had, for those that could be patched."""
        held = ((tensor, self._held.get(tensor.name)) for tensor in tensors)
        return {
            new.name: old.digest
            for new, old in held
            if old and old != new and (old.dtype, old.shape) == (new.dtype, new.shape)
        }

    def lacks(self, tensor: TensorInfo) -> bool:
        is_kept = tensor.dtype != "F32" and tensor.size and not self._failed
        return bool(is_kept) and self._held.get(tensor.name) != tensor

    def take(self, tensor: TensorInfo, data: Buffer, before: str | None = None) -> Buffer | None:
        """Keep `data`. Returns the patch from the digest `before`, if it can make a small one."""
        with self._lock:
            if not self.lacks(tensor):
                return None
            try:
                return self._replace(tensor, data, before)
            except OSError as error:
                logger.warning("weights will be sent whole, since no copy can be kept: %s", error)
                self._failed = True
                self._held.clear()
                return None

    def _replace(self, tensor: TensorInfo, data: Buffer, before: str | None) -> Buffer | None:
        held = self._held.pop(tensor.name, None)
        differ = Differ() if held and held.digest == before else None
        descriptor, place = self._open(), self._place(tensor)
        room, old_hash, new_hash = np.empty(RUN_BYTES, np.uint8), hasher(), hasher()
        for start in range(0, len(data), RUN_BYTES):
            new = data[start : start + RUN_BYTES]
            if differ:
                old = room[: len(new)]
                os.preadv(descriptor, [old.data], place + start)
                old_hash.update(old.data)
                differ.add(old, new)
                if differ.entries > MOST_CHANGED * len(data) / 2:
                    differ = None
            if os.pwrite(descriptor, new.data, place + start) < len(new):
                raise OSError("the temporary folder is full")
            new_hash.update(new.data)
        if new_hash.hexdigest() != tensor.digest:
            raise InvalidAdapter(f"{tensor.name} has changed while it was being published")
        self._held[tensor.name] = tensor
        return differ.patch() if differ and old_hash.hexdigest() == before else None

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor, path = tempfile.mkstemp()
            os.unlink(path)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def _place(self, tensor: TensorInfo) -> int:
        if (key := (tensor.name, tensor.size)) not in self._places:
            self._places[key] = self._end
            self._end += tensor.size
        return self._places[key]
