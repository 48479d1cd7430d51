"""Dynamic sampling, as in DAPO: sample until so many groups have passed the trainer's test.

`Backlog` has the rules. The two samplers only drive it, so that the trainer's own code, its stream
of prompts and its test, runs where the trainer called.
"""

import asyncio
import inspect
import itertools
import math
from collections import Counter, deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
)
from dataclasses import dataclass, replace
from typing import Any

from rollgraph.client.prompts import continuations, integer, restore_routing
from rollgraph.client.submit import AsyncGroupFuture
from rollgraph.errors import InvalidRequest, RollgraphError
from rollgraph.protocol.wire import PromptRequest
from rollgraph.transport.base import Transport
from rollgraph.types import Group, Prompt, PromptInput

MAX_DROPPED = 1024  # groups in a row, by default
MAX_OVERSAMPLING = 8
VERDICTS_KEPT = 256  # The share of kept groups is measured on these.

Prompts = Iterable[PromptInput | Prompt]
Prepare = Callable[[Any], tuple[Transport, PromptRequest, Any]]
Submit = Callable[[Transport, PromptRequest, Any], AsyncGroupFuture]


@dataclass
class _Work:
    """A prompt of the stream, and its group as far as it has got."""

    place: int
    transport: Transport
    request: PromptRequest
    metadata: Any
    group: Group | None = None

    def next_request(self) -> PromptRequest:
        if self.group is None:
            return replace(
                self.request
            )  # A call notes its version on the request that it is given.
        return continuations([self.group], {"version": self.request.options.version})[0]

    def advance(self, group: Group) -> None:
        group.index = self.place
        if self.group is not None:
            group.options = self.group.options
            for rollout, earlier in zip(group.rollouts, self.group.rollouts, strict=True):
                restore_routing(rollout, earlier)
        if any(rollout.token_ids for rollout in group.rollouts):
            self.group = group


class Backlog:
    """Owns every prompt that was read from the stream, until its group is dropped or handed out."""

    def __init__(
        self, prepare: Prepare, submit: Submit, in_flight: int | None, max_dropped: int
    ) -> None:
        self._prepare = prepare
        self._submit = submit
        self._in_flight = None if in_flight is None else _positive(in_flight, "in_flight")
        self._max_dropped = _positive(max_dropped, "max_dropped")
        self._places = itertools.count()
        self._repeats = Counter[int]()
        self._waiting: list[_Work] = []
        self._running: dict[AsyncGroupFuture, _Work] = {}
        self._finished = deque[Group]()
        self._kept: list[Group] = []
        self._verdicts = deque[bool](maxlen=VERDICTS_KEPT)
        self._dropped_in_a_row = 0
        self.dropped = 0

    def lacks(self, count: int) -> bool:
        return len(self._kept) < _positive(count, "count")

    def room(self, count: int) -> int:
        """How many prompts to add, so that those under way would give about `count` kept groups.

        More would not be needed before the call after the next, and would be that much staler.
        """
        kept_share = (sum(self._verdicts) + 1) / (len(self._verdicts) + 2)
        wanted = self._in_flight or math.ceil(count * min(1 / kept_share, MAX_OVERSAMPLING))
        return max(0, wanted - len(self._waiting) - len(self._running) - len(self._finished))

    def add(self, prompt: Any) -> None:
        place = next(self._places)
        transport, request, metadata = self._prepare(prompt)
        for name in ("deadline_s", "first"):
            if getattr(request.options, name) is not None:
                raise InvalidRequest(f"{name}: a sampler finishes every rollout", name)
        if request.options.seed is not None:  # A prompt that comes again must draw differently.
            key = hash(repr(request.input))
            request.repeat = self._repeats[key]
            self._repeats[key] += 1
        self._waiting.append(_Work(place, transport, request, metadata))

    async def next_group(self) -> Group | None:
        """The group to judge next, or None if no work is left."""
        while True:
            self._collect()
            for work in sorted(self._waiting, key=lambda work: work.place):
                future = self._submit(work.transport, work.next_request(), work.metadata)
                self._running[future] = work
            self._waiting.clear()
            if self._finished or not self._running:
                return self._finished[0] if self._finished else None
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)

    def judge(self, is_kept: bool) -> None:
        group = self._finished.popleft()
        self._verdicts.append(is_kept)
        if is_kept:
            self._kept.append(group)
            self._dropped_in_a_row = 0
            return
        self.dropped += 1
        self._dropped_in_a_row += 1
        if self._dropped_in_a_row == self._max_dropped:
            self._dropped_in_a_row = 0
            failure = next((f": {one.error}" for one in group.rollouts if one.error), "")
            raise RollgraphError(
                f"keep has dropped {self._max_dropped} groups in a row (max_dropped){failure}",
                "keep",
            )

    async def stop(self, wait: bool) -> None:
        """End the running work with its tokens. The next call collects it, and any errors."""
        for future in self._running:
            future._ask_to_abort()
            future.add_done_callback(asyncio.Future.exception)  # There may be no next call.
        if wait and self._running:
            await asyncio.wait(self._running)

    def hand_out(self, count: int) -> list[Group]:
        groups, self._kept = self._kept[:count], self._kept[count:]
        return groups

    def _collect(self) -> None:
        for future in [future for future in self._running if future.done()]:
            work = self._running.pop(future)
            if error := future.exception():
                if not isinstance(error, InvalidRequest):  # It may pass, so the work is not lost.
                    self._waiting.append(work)
                raise error
            work.advance(group := future.result())
            if any(rollout.finish_reason == "abort" for rollout in group.rollouts):
                self._waiting.append(work)
            else:
                self._finished.append(group)


class Sampler:
    """Made by `Client.sampler`. It is for one thread at a time."""

    def __init__(
        self,
        backlog: Backlog,
        prompts: Prompts,
        keep: Callable[[Group], object],
        run: Callable[[Coroutine[Any, Any, Any]], Any],
    ) -> None:
        _check(prompts, keep, Iterable)
        if inspect.iscoroutinefunction(keep):
            raise InvalidRequest("keep: a coroutine needs the client of connect_async", "keep")
        self._backlog = backlog
        self._prompts = iter(prompts)
        self._keep = keep
        self._run = run

    @property
    def dropped(self) -> int:
        """How many groups `keep` has refused so far."""
        return self._backlog.dropped

    def take(self, count: int) -> list[Group]:
        """The next `count` groups that `keep` accepts. There are fewer only at the stream's end.

        Unfinished rollouts stop, and the next call continues them under the latest version.
        """
        backlog = self._backlog
        try:
            while backlog.lacks(count):
                for prompt in itertools.islice(self._prompts, backlog.room(count)):
                    backlog.add(prompt)
                if (group := self._run(backlog.next_group())) is None:
                    break
                backlog.judge(bool(self._keep(group)))
        except BaseException:
            self._run(backlog.stop(wait=False))
            raise
        self._run(backlog.stop(wait=True))
        return backlog.hand_out(count)


class AsyncSampler:
    """Made by `AsyncClient.sampler`. Its prompts and its test may be asynchronous too."""

    def __init__(
        self,
        backlog: Backlog,
        prompts: Prompts | AsyncIterable[PromptInput | Prompt],
        keep: Callable[[Group], object | Awaitable[object]],
    ) -> None:
        _check(prompts, keep, Iterable, AsyncIterable)
        self._backlog = backlog
        self._prompts = aiter(prompts) if isinstance(prompts, AsyncIterable) else _each(prompts)
        self._keep = keep
        self._turn = asyncio.Lock()

    @property
    def dropped(self) -> int:
        return self._backlog.dropped

    async def take(self, count: int) -> list[Group]:
        backlog = self._backlog
        async with self._turn:
            try:
                while backlog.lacks(count):
                    await self._add(backlog.room(count))
                    if (group := await backlog.next_group()) is None:
                        break
                    verdict = self._keep(group)
                    backlog.judge(bool(await verdict if inspect.isawaitable(verdict) else verdict))
            except BaseException:
                await backlog.stop(wait=False)
                raise
            await backlog.stop(wait=True)
            return backlog.hand_out(count)

    async def _add(self, count: int) -> None:
        for _ in range(count):
            try:
                self._backlog.add(await anext(self._prompts))
            except StopAsyncIteration:
                return


async def _each(prompts: Prompts) -> AsyncIterator[PromptInput | Prompt]:
    for prompt in prompts:
        yield prompt


def _check(prompts: object, keep: object, *kinds: type) -> None:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, kinds):
        raise InvalidRequest("prompts must be a list or a stream of prompts", "prompts")
    if not callable(keep):
        raise InvalidRequest(f"keep must be a function of a group, not {keep!r:.80}", "keep")


def _positive(value: Any, name: str) -> int:
    if (number := integer(value, name)) < 1:
        raise InvalidRequest(f"{name} must be at least 1, not {number}", name)
    return number
