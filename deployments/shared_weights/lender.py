"""A replica's side of shared weights: it lends them to a trainer, and takes them back.

The trainer holds a file lock through its step. The replica serves again only once it has had that
lock, whatever became of the trainer or the router meanwhile.
"""

import asyncio
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

from deployments.backends.base import Backend, SharingBackend
from deployments.backends.scratch import scratch_folder
from deployments.protocol import (
    Ack,
    Asleep,
    Dirty,
    Lend,
    Lent,
    Load,
    Serving,
    WeightsCommand,
    WeightsState,
)
from deployments.settings import GraphSettings, PoolSettings
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.shared_weights.bridge import locked
from weights.adapter import CONFIGURED
from weights.api import Catalog
from weights.model.info import SetupError


class Loader(Protocol):
    """The replica's `WeightLoader`."""

    @property
    def state(self) -> WeightsState: ...

    async def obey(self, command: WeightsCommand) -> Ack: ...

    async def change(self, change: Callable[[], object], state: WeightsState) -> None: ...


class Lender:
    """Stands in front of the loader. Owns the bridge file, and the wait for a step to end."""

    def __init__(
        self,
        graph: GraphSettings,
        pool: PoolSettings,
        engine: Backend,
        loader: Loader,
        names: dict[str, str],
    ) -> None:
        """`names` go into the bridge file, and tell a trainer whose weights these are."""
        self._engine = cast(SharingBackend, engine)
        self._loader = loader
        self._taking_back: asyncio.Task[None] | None = None
        self._base = CONFIGURED  # the default policy's
        self._highest = 0  # of its version numbers that the router has announced
        self._announced = asyncio.Event()
        self.bridge_file = _write_bridge_file(graph, pool, self._engine.describe_weights() | names)

    def note(self, catalog: Catalog) -> None:
        self._base = catalog.bases[DEFAULT_POLICY]
        self._highest = max(self._highest, catalog.latest[DEFAULT_POLICY])
        self._announced.set()

    async def obey(self, command: WeightsCommand) -> Ack:
        if self._taking_back:  # a router that has restarted may not know of the step yet
            await self._taking_back
        match command, self._loader.state:
            case Lend(), state:
                asleep = isinstance(state, Asleep)
                await self._loader.change(self._engine.reset_prefix_cache, Lent(asleep))
                self._taking_back = asyncio.create_task(self._take_back(asleep))
            case Load(base), Asleep(kept) | Serving(kept) if base == kept:
                await self._loader.change(self._engine.wake, Serving(base))  # a sleep keeps them
            case _:
                return await self._loader.obey(command)
        return Ack()

    async def _take_back(self, asleep: bool) -> None:
        made = await asyncio.to_thread(_version_made, self.bridge_file)
        state: WeightsState = Dirty()
        if made:
            # A router that has not heard of the version yet would order the one before.
            while self._highest < made:
                self._announced.clear()
                await self._announced.wait()
            if self._base.key == (DEFAULT_POLICY, made):  # Otherwise newer weights have come.
                state = Asleep(self._base) if asleep else Serving(self._base)
        await self._loader.change(lambda: None, state)


def _write_bridge_file(graph: GraphSettings, pool: PoolSettings, facts: dict[str, Any]) -> str:
    """Only the unannounced mode puts it where Atropos's trainer looks."""
    if pool.shared_weights == "announced":
        file = scratch_folder() / "bridge.json"
    else:
        usual = Path(os.environ.get("LOGDIR", ".")) / "vllm_bridge_config.json"
        chosen = pool.bridge_file or os.environ.get("VLLM_BRIDGE_CONFIG_PATH")
        file = graph.working_dir / (chosen or usual)
    if _run_of(file) == graph.run:  # it would serve the untrained weights, without a word
        raise SetupError(
            "the replica that shared its weights was lost, and the trainer has the only copy: "
            "save it, and start the graph again from that"
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary = file.with_name(f".{file.name}.{os.getpid()}")
        temporary.touch(0o600)  # its handles let a reader change the weights
        temporary.write_text(json.dumps({**facts, "run": graph.run}))
        temporary.replace(file)
    except OSError as error:
        raise SetupError(f"bridge_file cannot be written: {error}") from error
    return str(file)


def _version_made(bridge_file: str) -> int | None:
    """Blocks until the trainer has finished or died. Returns the version that it made."""
    with locked(bridge_file) as outcome:
        outcome.seek(0)
        return int(text) if (text := outcome.read()).isdigit() else None


def _run_of(file: Path) -> str | None:
    try:
        return str(json.loads(file.read_bytes())["run"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
