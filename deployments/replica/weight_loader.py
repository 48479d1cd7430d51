"""Obeys the router's commands about full weights: load others, sleep, or lend them to a trainer."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from deployments.backends.base import Backend, SharingBackend
from deployments.protocol import ASLEEP, LENT, SPOILED
from deployments.replica.engine_loop import EngineLoop
from deployments.replica.shards import RayShards
from deployments.replica.weight_files import WeightFiles
from deployments.shared_weights.bridge import await_step
from rollgraph.errors import RollgraphError


class WeightLoader:
    def __init__(
        self,
        engine_loop: EngineLoop,
        weight_files: WeightFiles,
        shards: RayShards | None,
        bridge_file: str | None,
        notify: Callable[[], None],
    ) -> None:
        self.base, self.asleep = 0, False
        self.changed = asyncio.Condition()  # held while the engine's weights change
        self._last: tuple[int, str | None] = 0, None
        self._engine_loop, self._weight_files, self._shards = engine_loop, weight_files, shards
        self._engine: Backend = engine_loop.backend.result()
        self._bridge_file, self._notify = bridge_file, notify
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_turn = asyncio.Lock()

    def facts(self) -> dict[str, Any]:
        """For a `ReplicaInfo`."""
        return {"base": self.base, "asleep": self.asleep, "last_rebase": self._last}

    def obey(self, number: int, goal: int) -> None:
        self._tasks.add(task := asyncio.create_task(self._rebase(number, goal)))
        task.add_done_callback(self._tasks.discard)

    async def _rebase(self, number: int, goal: int) -> None:
        async with self._in_turn:
            error = None
            if goal == ASLEEP:
                await self._change(self._engine.sleep, self.base, asleep=True)
            elif goal == LENT:
                await self._change(self._engine.reset_prefix_cache, LENT, self.asleep)
            elif self._bridge_file and goal == self.base:
                await self._change(cast(SharingBackend, self._engine).wake, goal, asleep=False)
            else:
                error = await self._load(goal)
            self._last = number, error
            self._notify()
            if goal == LENT:
                await self._take_back()

    async def _load(self, base: int) -> str | None:
        try:
            folder = await self._weight_files.fetch(base)
            if self._shards:
                await self._shards.fetch(base)
        except (RollgraphError, OSError) as error:  # the engine has not been touched
            return str(error)
        await self._change(partial(self._engine.load_weights, folder), base, asleep=False)
        self._weight_files.keep_only(base)
        return None

    async def _take_back(self) -> None:
        assert self._bridge_file
        made = await asyncio.to_thread(await_step, self._bridge_file)
        # A router that has not heard of the version yet would order the one before.
        while made and self._engine_loop.newest_base < made:
            await asyncio.sleep(0.002)
        await self._change(lambda: None, made or SPOILED, self.asleep)
        self._notify()

    async def _change(self, change: Callable[[], object], base: int, asleep: bool) -> None:
        async with self.changed:
            await asyncio.wrap_future(self._engine_loop.rebase(ASLEEP if asleep else base, change))
            self.base, self.asleep = base, asleep
            self.changed.notify_all()
