"""What `Client.attach` returns: a replica's own parameters, and the steps that change them."""

import asyncio
import contextlib
import uuid
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rollgraph import private_api
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.export import checkpoints
from rollgraph.protocol import wire
from rollgraph.shared_weights import bridge

StepMode = Literal["wait", "abort"]


@dataclass(frozen=True)
class GraphCalls:
    """All that a trainer needs from its client."""

    loan: Callable[[wire.LoanRequest], Coroutine[Any, Any, wire.Loan]]
    begin_step: Callable[[wire.StepRequest], Awaitable[None]]
    publish: Callable[[checkpoints.Checkpoint, Mapping[str, Any] | None], Awaitable[int]]


class _Attached:
    """Owns the opened model. The blocking class and the async one share it."""

    def __init__(self, graph: GraphCalls, loan: wire.Loan) -> None:
        self.model = bridge.open_model(loan.bridge_file, loan.replica)
        """A transformers model. Change its parameters only inside `step`."""
        self.version = loan.version
        """The version that the last step made, or that the weights were when they were attached."""
        self._graph = graph
        self._loan = loan
        self._writes = self._count_writes()

    async def _begin(self, mode: StepMode) -> None:
        await self._graph.begin_step(wire.StepRequest(self._loan.replica, mode, uuid.uuid4().hex))

    async def _publish(self, weights: Any, metadata: Mapping[str, Any] | None) -> int:
        self.version = await self._graph.publish(weights, metadata)
        return self.version

    async def _settle(self) -> None:
        """Wait until the replica has taken the new version, or has put the last one back."""
        self._writes = self._count_writes()
        await self._graph.loan(wire.LoanRequest(self._loan.replica))

    def _check(self, mode: StepMode) -> None:
        if mode not in ("wait", "abort"):
            raise InvalidRequest(f"mode must be 'wait' or 'abort', not {mode!r}", "mode")
        if self._count_writes() != self._writes:
            warnings.warn(
                "the shared weights were changed outside step(): "
                "rollouts since then did not run on the version that they name",
                stacklevel=4,
            )

    def _count_writes(self) -> int:
        return sum(map(private_api.write_count, self.model.parameters()))


class SharedWeights(_Attached):
    """Made by `Client.attach`."""

    def __init__(self, graph: GraphCalls, run: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        super().__init__(graph, run(graph.loan(wire.LoanRequest(None))))
        self._run = run

    @contextlib.contextmanager
    def step(
        self, mode: StepMode = "wait", metadata: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Hold generation while the block changes the weights, then make them the next version.

        If the block raises, or the weights are refused, the last version's are put back.
        """
        self._check(mode)
        try:
            with bridge.locked(self._loan.bridge_file) as outcome:
                outcome.truncate(0)
                self._run(self._begin(mode))
                yield
                weights = checkpoints.read(self.model, None)
                outcome.write(str(self._run(self._publish(weights, metadata))))
        except Exception:
            with contextlib.suppress(RollgraphError):  # the first error says more
                self._run(self._settle())
            raise
        self._run(self._settle())


class AsyncSharedWeights(_Attached):
    """Made by `AsyncClient.attach`."""

    @contextlib.asynccontextmanager
    async def step(
        self, mode: StepMode = "wait", metadata: Mapping[str, Any] | None = None
    ) -> AsyncIterator[None]:
        self._check(mode)
        try:
            with contextlib.ExitStack() as stack:
                lock = bridge.locked(self._loan.bridge_file)
                outcome = await asyncio.to_thread(stack.enter_context, lock)
                outcome.truncate(0)
                await self._begin(mode)
                yield
                weights = checkpoints.read(self.model, None)
                outcome.write(str(await self._publish(weights, metadata)))
        except Exception:
            with contextlib.suppress(RollgraphError):
                await self._settle()
            raise
        await self._settle()
