"""Training on a replica's own parameters."""

import asyncio
import contextlib
import uuid
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.export import checkpoints
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.shared_weights import bridge

if TYPE_CHECKING:
    from rollgraph.client.async_client import AsyncClient

StepMode = Literal["wait", "abort"]


class _Attached:
    def __init__(self, client: "AsyncClient", loan: wire.Loan) -> None:
        self.model = bridge.open_model(loan.bridge_file, loan.replica)
        """A transformers model. Change its parameters only inside `step`."""
        self.version = loan.version
        """The version that the last step made, or that the weights were when they were attached."""
        self._client, self._loan = client, loan
        self._writes = self._count_writes()

    async def _begin(self, mode: StepMode) -> None:
        await self._client._call(
            wire.LEND, wire.LendRequest(self._loan.replica, mode, uuid.uuid4().hex)
        )

    async def _publish(self, weights: Any, metadata: Mapping[str, Any] | None) -> int:
        self.version = await self._client._publish(weights, metadata, None, DEFAULT_POLICY, None)
        return self.version

    async def _settle(self) -> None:
        """Until the replica has taken the new version, or has put the last one back."""
        self._writes = self._count_writes()
        await self._client._call(wire.LEND, wire.LendRequest(self._loan.replica, None))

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
        return sum(parameter._version for parameter in self.model.parameters())


class SharedWeights(_Attached):
    """Made by `Client.attach`."""

    def __init__(
        self,
        client: "AsyncClient",
        loan: wire.Loan,
        run: Callable[[Coroutine[Any, Any, Any]], Any],
    ) -> None:
        super().__init__(client, loan)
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
