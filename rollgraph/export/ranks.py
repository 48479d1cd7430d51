"""Publishing from every rank of a trainer: rank 0 sends the weights, and the others help it read.

The graph's replies decide which tensor is needed next, and only rank 0 hears them. So it
broadcasts commands, and the other ranks obey until the last one, which has the outcome.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from rollgraph.errors import InvalidAdapter, RollgraphError
from rollgraph.export import adapters, checkpoints
from rollgraph.export.values import GATHER, Export

SLAB_BYTES = 256 << 20  # of a gathered tensor, on a device at one time
HEARTBEAT_S = 5.0  # A process group gives up on a rank that stays silent for long.

Exported = Export | checkpoints.Checkpoint
Publish = Callable[[Exported], int]


@dataclass(frozen=True)
class _Slab:
    """A part of one sharded tensor. It is also the command to gather that part."""

    tensor: int
    dim: int
    start: int
    length: int


class Ranks:
    """Owns one rank's part in one publish. Make it on the trainer's thread, and run it on any."""

    def __init__(self, source: Any, config: Any) -> None:
        self._source = source
        self._config = config
        self._sharded: list[Any] = []
        self._failure: RollgraphError | None = None
        self._device: int | None = None
        self._collective = threading.Lock()  # Rank 0 reads from several threads.
        self._is_open = True
        self._dist = sys.modules.get("torch.distributed")
        if not (self._dist and self._dist.is_available() and self._dist.is_initialized()):
            self._dist = None
        try:
            self._sharded = _sharded_tensors(source)
            self._device = _settled_device()
        except Exception as error:  # The other ranks must hear of it.
            self._failure = _shareable(error)
        self._numbers = {id(tensor): number for number, tensor in enumerate(self._sharded)}

    def run(self, publish: Publish) -> int:
        """Call `publish` on rank 0. Every rank gets its result, or the same error."""
        dist: Any = self._dist
        if dist is None:
            if self._failure:
                raise self._failure
            return publish(self._export())
        self._agree(dist)
        outcome = self._lead(publish) if dist.get_rank() == 0 else self._follow()
        if isinstance(outcome, RollgraphError):
            raise outcome
        return outcome

    def _agree(self, dist: Any) -> None:
        own = self._failure or [(t.shape, t.dtype, t.placements) for t in self._sharded]
        reports: list[Any] = [None] * dist.get_world_size()
        with self._turn():
            dist.all_gather_object(reports, own)
        for report in reports:
            if isinstance(report, RollgraphError):
                raise report
        for rank, report in enumerate(reports):
            if report != reports[0]:
                raise InvalidAdapter(f"rank {rank} was given other sharded tensors than rank 0")

    def _lead(self, publish: Publish) -> int | RollgraphError:
        outcome: int | RollgraphError = RollgraphError("rank 0 was interrupted while it published")
        worker = ThreadPoolExecutor(1, "rollgraph-publish")
        try:
            result = worker.submit(lambda: publish(self._export()))
            while not wait([result], HEARTBEAT_S).done:
                with self._turn():
                    self._broadcast(None)
            error = result.exception()
            outcome = _shareable(error) if error else result.result()
        finally:
            worker.shutdown(wait=False)
            with self._turn():
                self._broadcast(outcome)
                self._is_open = False
        return outcome

    def _follow(self) -> int | RollgraphError:
        with self._turn():
            while not isinstance(command := self._broadcast(None), int | RollgraphError):
                if command is not None:
                    self._gather(command)
        return command

    def _export(self) -> Exported:
        whole = self._whole if self._sharded else None
        source, config = self._source, self._config
        return checkpoints.read(source, config, whole) or adapters.export(source, config, whole)

    def _whole(self, tensor: Any) -> Any:
        """On rank 0: all of `tensor`. If it is sharded, it is put together in host memory."""
        if (number := self._numbers.get(id(tensor))) is None:
            return tensor
        whole = sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for slab in _slabs(number, tensor):
            with self._turn():
                self._broadcast(slab)
                whole.narrow(slab.dim, slab.start, slab.length).copy_(self._gather(slab))
        return whole

    def _gather(self, slab: _Slab) -> Any:
        tensor = self._sharded[slab.tensor].detach()
        if slab.length < tensor.shape[slab.dim]:
            tensor = tensor.narrow(slab.dim, slab.start, slab.length)
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # It may be offloaded.

    def _broadcast(self, command: Any) -> Any:
        sys.modules["torch.distributed"].broadcast_object_list(box := [command], src=0)
        return box[0]

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Collective calls are made one at a time, and on the trainer's device."""
        with self._collective, sys.modules["torch"].accelerator.device_index(self._device):
            if not self._is_open:
                raise RollgraphError("the other ranks have left this publish")
            yield


def _sharded_tensors(source: Any) -> list[Any]:
    """In the same order on every rank."""
    if "torch.distributed.tensor" not in sys.modules:
        return []
    from torch import nn
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    tensors = list(source.values()) if isinstance(source, Mapping) else []
    if isinstance(source, nn.Module):
        for module in source.modules():
            if isinstance(module, FullyShardedDataParallel):
                raise InvalidAdapter(f"the model is sharded by FSDP1: {GATHER}")
            if isinstance(module, FSDPModule):
                module.reshard()  # A forward pass may have left a rounded or outdated copy.
        tensors = [*source.parameters(), *source.buffers()]
    return [tensor for tensor in tensors if isinstance(tensor, DTensor)]


def _settled_device() -> int | None:
    """This thread's accelerator, once its updates have ended: other threads will read them."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    torch.cuda.synchronize()
    return int(torch.cuda.current_device())


def _slabs(number: int, tensor: Any) -> list[_Slab]:
    """A layer's fused experts can be gigabytes. A cut across no shard needs no communication."""
    sharded = {getattr(placement, "dim", None) for placement in tensor.placements}
    dim = next((dim for dim in range(tensor.dim()) if dim not in sharded), 0)
    size = tensor.shape[dim]
    count = 1 if dim in sharded else math.ceil(tensor.numel() * tensor.element_size() / SLAB_BYTES)
    step = max(1, size // max(1, count))
    return [_Slab(number, dim, start, min(step, size - start)) for start in range(0, size, step)]


def _shareable(error: BaseException) -> RollgraphError:
    """Other errors may not survive pickling."""
    if isinstance(error, RollgraphError):
        return error
    shared = RollgraphError(f"a rank could not publish: {error!r}")
    shared.__cause__ = error
    return shared
