"""A long call, seen through to its end whichever part of the graph restarts."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace

from rollgraph.errors import RollgraphError
from rollgraph.protocol import wire
from rollgraph.protocol.rollouts import extend
from rollgraph.protocol.wire import (
    AbortRequest,
    Disconnected,
    GenerateRequest,
    PromptRequest,
    Update,
)
from rollgraph.transport.base import Resends, Transport, resending
from rollgraph.types import Rollout, Score


class Call:
    """Keeps what is needed to send the unfinished prompts again: same versions, same seeds."""

    def __init__(
        self,
        transport: Transport,
        prompts: list[PromptRequest],
        *,
        stream: bool = False,
        independent: bool = False,
        names: Iterable[str] = (),
    ) -> None:
        self._transport = transport
        self._open = {prompt.index: prompt for prompt in prompts}
        call_id = uuid.uuid4().hex
        self._request = GenerateRequest(call_id, prompts, stream, independent, names=list(names))
        self._aborted: set[int] = set()
        self._abort_due = asyncio.Event()

    async def updates(self) -> AsyncGenerator[Update, None]:
        """Closing the generator cancels what is left."""
        resends = Resends(self._transport)
        began = time.monotonic()
        aborter = asyncio.create_task(self._send_aborts())
        try:
            while self._open:
                stream = self._transport.stream(wire.GENERATE, self._request)
                try:
                    async with contextlib.aclosing(stream):
                        async for update in stream:
                            # Being accepted is no progress: each new router would do that.
                            if update.deltas or update.groups or update.failures:
                                resends.note_progress()
                            self._note(update)
                            yield update
                    if self._open:
                        raise Disconnected("the router ended the call early")
                except Disconnected as cause:
                    if not self._open:
                        return
                    await resends.wait(cause)
                    elapsed_s = time.monotonic() - began
                    prompts = [_later(prompt, elapsed_s) for prompt in self._open.values()]
                    self._request = replace(self._request, prompts=prompts, resent_s=elapsed_s)
        finally:
            aborter.cancel()

    def abort(self, index: int) -> None:
        """End one prompt early. Its partial group comes through `updates`."""
        if index in self._open:
            self._aborted.add(index)
            self._abort_due.set()

    async def _send_aborts(self) -> None:
        while await self._abort_due.wait():
            self._abort_due.clear()
            if indices := sorted(self._aborted & self._open.keys()):
                # A router that has not accepted the call yet is told again once it has.
                with contextlib.suppress(RollgraphError):
                    request = AbortRequest(self._request.call_id, indices)
                    await self._transport.call(wire.ABORT, request)

    def _note(self, update: Update) -> None:
        if update.accepted and self._aborted:
            self._abort_due.set()
        for accepted in update.accepted:
            prompt = self._open[accepted.index]
            prompt.accepted_version, prompt.repeat = accepted.version, accepted.repeat
        for delta in update.deltas:
            prompt = self._open[delta.index]
            prompt.rollouts = prompt.rollouts or [Rollout() for _ in range(prompt.options.n)]
            extend(prompt.rollouts[delta.sample], delta.rollout)
        for index in [group.index for group in update.groups] + list(update.failures):
            del self._open[index]


async def scores(transport: Transport, request: wire.ScoreRequest) -> list[Score]:
    async def attempt() -> list[Score]:
        replies = [reply async for reply in transport.stream(wire.SCORE, request)]
        if not replies:
            raise Disconnected("the router ended the call early")
        return replies[0]

    return await resending(transport, attempt)


def _later(prompt: PromptRequest, elapsed_s: float) -> PromptRequest:
    if prompt.options.deadline_s is None:
        return prompt
    left_s = max(1e-3, prompt.options.deadline_s - elapsed_s)
    return replace(prompt, options=prompt.options.model_copy(update={"deadline_s": left_s}))
