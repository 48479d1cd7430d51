"""The other actors of a replica with several shards.

They run in the placement group that Serve made for the replica, and die with it.
"""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.replica.model_files import local_model
from deployments.replica.weight_files import WeightFiles
from deployments.settings import PoolSettings
from rollgraph.protocol import wire
from rollgraph.transport.serve import ServeRuntime
from weights.adapter import Base
from weights.api import WeightsApi
from weights.model.info import ModelInfo

PING_S = 1.0


class RayShards:
    """Owns those actors, and is the `Shards` that the backend gets."""

    def __init__(self, pool: PoolSettings) -> None:
        self.count = pool.shards - 1
        group = get_current_placement_group()
        assert group
        resources = dict(pool.bundle)
        cpus = resources.pop("CPU", 0)
        gpus = resources.pop("GPU", 0)
        self._actors: list[Any] = [
            ray.remote(_Shard)
            .options(
                num_cpus=cpus,
                num_gpus=gpus,
                resources=resources,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            )
            .remote(ServeRuntime().app, pool.suffix)
            for rank in range(1, pool.shards)
        ]
        self._pings: list[Future[Any]] = []
        self._pinged_at = 0.0

    async def describe(self, model: ModelInfo) -> list[dict[str, Any]]:
        """The node and the process of each. Raises unless each finds `model` on its node."""
        return await self._gather("describe", model)

    async def fetch(self, base: Base) -> None:
        await self._gather("fetch", base)

    def start(self, create: Callable[[int], Any]) -> None:
        _get([actor.start.remote(create, rank) for rank, actor in enumerate(self._actors, 1)])

    def call(self, method: str, *args: Any) -> None:
        _get([actor.call.remote(method, *args) for actor in self._actors])

    def relay(self, method: str, value: Any, *args: Any) -> Any:
        for actor in self._actors:  # by reference, so it goes straight from one to the next
            value = actor.call.remote(method, value, *args)
        return _get(value)

    def load_weights(self) -> None:
        _get([actor.load_weights.remote() for actor in self._actors])

    def check(self) -> None:
        for rank, ping in enumerate(self._pings, 1):
            if ping.done() and ping.exception():
                raise RuntimeError(f"shard {rank} died")
        if time.monotonic() - self._pinged_at > PING_S and all(p.done() for p in self._pings):
            self._pings = [actor.ping.remote().future() for actor in self._actors]
            self._pinged_at = time.monotonic()

    async def _gather(self, method: str, *args: Any) -> list[Any]:
        calls = [getattr(actor, method).remote(*args) for actor in self._actors]
        return list(await asyncio.to_thread(_get, calls))


class _Shard:
    """Owns one part of the model, and its node's copy of the base weights."""

    def __init__(self, app: str, suffix: str) -> None:
        weights = ServeRuntime(app).remote(wire.WEIGHTS + suffix).typed(WeightsApi)
        self._weight_files = WeightFiles(weights)
        self._folder: Path | None = None
        self._thread = ThreadPoolExecutor(1)  # an engine belongs to one thread

    async def describe(self, model: ModelInfo) -> dict[str, Any]:
        await asyncio.to_thread(local_model, model, None)
        return {"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}

    async def start(self, create: Callable[[int], Any], rank: int) -> None:
        self._part = await asyncio.wrap_future(self._thread.submit(create, rank))

    async def call(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(getattr(self._part, method), *args))

    async def fetch(self, base: Base) -> None:
        self._folder = await self._weight_files.fetch(base)

    async def load_weights(self) -> None:
        await self.call("load", self._folder)
        await self._weight_files.trim()

    async def ping(self) -> None:
        pass


def _get(references: Any) -> Any:
    try:
        return ray.get(references)
    except RayTaskError as error:
        raise error.cause from None
