"""Obeys the router's commands about a replica's base weights: load another set, or sleep."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from functools import partial

from deployments.protocol import Ack, Asleep, Load, Serving, Sleep, WeightsCommand, WeightsState
from deployments.replica.engine_loop import EngineLoop
from deployments.replica.shards import RayShards
from deployments.replica.weight_files import WeightFiles
from rollgraph.errors import RollgraphError
from weights.adapter import CONFIGURED, Base
from weights.api import Catalog
from weights.model.info import ModelInfo
from weights.text_weights import loadable


class WeightLoader:
    """Owns the changes from one `WeightsState` to the next. It takes one command at a time."""

    def __init__(
        self,
        engine_loop: EngineLoop,
        weight_files: WeightFiles,
        shards: RayShards | None,
        model: ModelInfo,
    ) -> None:
        self._engine_loop = engine_loop
        self._engine = engine_loop.backend.result()
        self._weight_files = weight_files
        self._shards = shards
        self._model = model
        self._bases: dict[str, Base] = {}
        self._background: set[asyncio.Task[object]] = set()

    @property
    def state(self) -> WeightsState:
        return self._engine_loop.weights

    def note(self, catalog: Catalog) -> None:
        """If its weights have been succeeded, fetch the next while the old work ends."""
        before, self._bases = self._bases, catalog.bases
        newest = catalog.newest_base
        is_due = self.state == Serving(before.get(newest.key.policy, CONFIGURED)) != Serving(newest)
        if is_due and not self._background:
            self._in_background(self._weight_files.fetch(newest))

    async def obey(self, command: WeightsCommand) -> Ack:
        match command, self.state:
            case Load(base), _:
                return await self._load(base)
            case Sleep(), Serving(base) | Asleep(base):
                await self.change(self._engine.sleep, Asleep(base))
                return Ack()
        return Ack(f"{command} cannot be obeyed in the state {self.state}")

    async def change(self, change: Callable[[], object], state: WeightsState) -> None:
        """Have the engine's thread call `change`. Adapters load only while the engine serves."""
        load_lock = self._engine_loop.adapters.load_lock
        if isinstance(self.state, Serving):
            await load_lock.acquire()
        await asyncio.wrap_future(self._engine_loop.change_weights(change, state))
        if isinstance(state, Serving):
            load_lock.release()

    async def _load(self, base: Base) -> Ack:
        try:
            folder = await self._weight_files.fetch(base)
            if folder:
                folder = await asyncio.to_thread(loadable, self._model, folder, folder / "whole")
            if self._shards:
                await self._shards.fetch(base)
        except (RollgraphError, OSError) as error:  # the engine has not been touched
            return Ack(str(error))
        await self.change(partial(self._engine.load_weights, folder), Serving(base))
        self._in_background(self._weight_files.trim())
        return Ack()

    def _in_background(self, work: Coroutine[None, None, object]) -> None:
        """A fetch that fails here fails again in the `Load` that needs it, which reports that."""

        async def run() -> None:
            with contextlib.suppress(RollgraphError, OSError):
                await work

        self._background.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._background.discard)
