"""The client, as coroutines. `Client` is the same for callers with no event loop."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any, Self, get_args

from rollgraph.client import recorded, scoring
from rollgraph.client.call import Call
from rollgraph.client.dynamic import MAX_DROPPED, AsyncSampler, Backlog
from rollgraph.client.prompts import (
    checked_ids,
    continuations,
    integer,
    plain_input,
    prompt_requests,
    restore_routing,
)
from rollgraph.client.submit import AsyncGroupFuture, Submitter
from rollgraph.errors import InvalidRequest, Unavailable
from rollgraph.export import adapters, checkpoints
from rollgraph.export.ranks import Exported, Ranks
from rollgraph.export.sender import Sender
from rollgraph.process.forks import PerProcess
from rollgraph.protocol import wire
from rollgraph.protocol.history import History, HistoryRequest, RecordedRollout
from rollgraph.protocol.options import DEFAULT_POLICY, Options, ScoreOptions, Selection, parse
from rollgraph.protocol.wire import PromptRequest, Rep, Req, Route
from rollgraph.shared_weights.trainer import AsyncSharedWeights, GraphCalls
from rollgraph.training.judge import judge
from rollgraph.transport.base import Transport, resending, retrying
from rollgraph.types import (
    Group,
    PauseMode,
    Prompt,
    PromptInput,
    Score,
    Trajectory,
    Verification,
    Version,
)


class AsyncClient:
    """Made by `connect_async`. Its methods are those of `Client`, which documents them."""

    def __init__(
        self, transports: Mapping[str, Transport], defaults: Mapping[str, Any], context: int
    ) -> None:
        """There is a transport for each model, the graph's default first."""
        self._transports = transports
        self._transport = next(iter(transports.values()))
        self._sender = Sender()
        self.url = self._transport.url
        self.max_model_len = context
        self._defaults = defaults
        self._submitter = PerProcess(Submitter)
        self._closed = False

    async def generate(
        self, prompts: Iterable[PromptInput | Prompt], **options: Any
    ) -> list[Group]:
        return await _in_order(self.as_completed(prompts, **options))

    def as_completed(
        self, prompts: Iterable[PromptInput | Prompt], **options: Any
    ) -> AsyncGenerator[Group, None]:
        return self._groups(*prompt_requests(prompts, self._with_defaults(options)))

    def submit(self, prompt: PromptInput | Prompt, **options: Any) -> AsyncGroupFuture:
        return self._submitter.get().submit(*self._one_request(prompt, options))

    async def continue_rollouts(self, groups: Iterable[Group], **options: Any) -> list[Group]:
        self._check_open()
        if isinstance(groups, Group):
            raise InvalidRequest("groups must be a list; for one group, pass [group]", "groups")
        given = list(groups)
        requests = continuations(given, options)
        result = await _in_order(self._groups(requests, [group.metadata for group in given]))
        for group, before in zip(result, given, strict=True):
            group.index = before.index
            for rollout, earlier in zip(group.rollouts, before.rollouts, strict=True):
                restore_routing(rollout, earlier)
        return result

    def sampler(
        self,
        prompts: Iterable[PromptInput | Prompt] | AsyncIterable[PromptInput | Prompt],
        keep: Callable[[Group], object],
        *,
        in_flight: int | None = None,
        max_dropped: int = MAX_DROPPED,
        **options: Any,
    ) -> AsyncSampler:
        return AsyncSampler(self._backlog(in_flight, max_dropped, options), prompts, keep)

    async def score(
        self,
        sequences: Iterable[Sequence[int] | Group | Trajectory],
        *,
        start: int | Iterable[int] | None = None,
        **options: Any,
    ) -> list[Score]:
        parsed = parse(ScoreOptions, self._with_defaults(options))
        return await scoring.score(self._transport_for(parsed.model), sequences, start, parsed)

    async def trajectory(self, session: str, *, model: str | None = None) -> list[Trajectory]:
        return await self._call(wire.TRAJECTORY, _session(session), model)

    async def close_session(self, session: str, *, model: str | None = None) -> None:
        await self._call(wire.CLOSE_SESSION, _session(session), model)

    async def publish(
        self,
        adapter: Any,
        *,
        config: Any = None,
        metadata: Mapping[str, Any] | None = None,
        expect_latest: int | None = None,
        all_ranks: bool = False,
        policy: str | None = None,
        model: str | None = None,
    ) -> int:
        def send(exported: Exported) -> Coroutine[Any, Any, int]:
            return self._publish(exported, metadata, expect_latest, policy, model)

        if not all_ranks:
            # Read on this thread, before the first await lets a training step change the tensors.
            return await send(checkpoints.read(adapter, config) or adapters.export(adapter, config))
        loop = asyncio.get_running_loop()
        part = loop.run_in_executor(
            None,
            Ranks(adapter, config).run,
            lambda exported: asyncio.run_coroutine_threadsafe(send(exported), loop).result(),
        )
        try:
            return await asyncio.shield(part)
        finally:  # A rank that was cancelled must not leave the others waiting.
            await asyncio.wait([part])

    async def attach(self) -> AsyncSharedWeights:
        graph = self._trainer_calls()
        return AsyncSharedWeights(graph, await graph.loan(wire.LoanRequest(None)))

    async def versions(
        self, *, policy: str | None = None, model: str | None = None
    ) -> list[Version]:
        return await self._call(
            wire.VERSIONS, wire.PolicyRequest(*self._model_and_policy(model, policy)), model
        )

    async def pin(
        self, version: int, *, policy: str | None = None, model: str | None = None
    ) -> None:
        request = wire.PinRequest(
            *self._model_and_policy(model, policy), integer(version, "version"), True
        )
        await self._call(wire.PIN, request, model)

    async def unpin(
        self, version: int, *, policy: str | None = None, model: str | None = None
    ) -> None:
        request = wire.PinRequest(
            *self._model_and_policy(model, policy), integer(version, "version"), False
        )
        await self._call(wire.PIN, request, model)

    async def rollback(
        self, version: int, *, policy: str | None = None, model: str | None = None
    ) -> int:
        number = integer(version, "version")
        request = wire.RollbackRequest(
            *self._model_and_policy(model, policy),
            uuid.uuid4().hex,
            {"rollback_of": number},
            None,
            number,
        )
        return await self._call(wire.ROLLBACK, request, model)

    async def delete_policy(self, name: str, *, model: str | None = None) -> None:
        if not isinstance(name, str):  # None must not fall back to the default policy
            raise InvalidRequest(f"name must be a policy's name, not {name!r}", "name")
        await self._call(
            wire.DELETE_POLICY, wire.PolicyRequest(*self._model_and_policy(model, name)), model
        )

    async def pause(
        self, mode: PauseMode = "abort", policy: str | None = None, *, model: str | None = None
    ) -> None:
        await self._call(wire.PAUSE, wire.PauseRequest(policy, _mode(mode)), model)

    async def resume(self, policy: str | None = None, *, model: str | None = None) -> None:
        await self._call(wire.RESUME, wire.ResumeRequest(policy), model)

    async def sleep(self, mode: PauseMode = "keep", *, model: str | None = None) -> None:
        await self._call(wire.SLEEP, wire.SleepRequest(_mode(mode)), model)

    async def wake(self, *, model: str | None = None) -> None:
        await self._call(wire.WAKE, None, model)

    async def tokenize(self, prompt: PromptInput, **options: Any) -> list[int]:
        _only(
            options,
            "tools",
            "chat_template_kwargs",
            "add_special_tokens",
            "session",
            "keep_reasoning",
            "model",
            "images",
        )
        parsed = parse(Options, self._with_defaults(options))
        request = wire.TokenizeRequest(plain_input(prompt), parsed)
        return await self._call(wire.TOKENIZE, request, parsed.model)

    async def detokenize(self, token_ids: Sequence[int], **options: Any) -> str:
        _only(options, "skip_special_tokens", "model")
        parsed = parse(Options, self._with_defaults({"skip_special_tokens": False, **options}))
        request = wire.DetokenizeRequest(checked_ids(token_ids, "token_ids"), parsed)
        return await self._call(wire.DETOKENIZE, request, parsed.model)

    async def verify(
        self,
        version: int | None = None,
        *,
        against: Any = None,
        policy: str | None = None,
        model: str | None = None,
    ) -> list[Verification]:
        request = self._verify_request(version, policy, model)
        if against is None:
            return await self._call(wire.VERIFY, request, model)
        return judge(against, await self._call(wire.EVIDENCE, request, model))

    async def status(self, *, model: str | None = None) -> dict[str, Any]:
        return dict(await self._call(wire.STATUS, None, model))

    async def history(self, *, model: str | None = None) -> History:
        return await self._call(wire.HISTORY, HistoryRequest(), model)

    async def rollouts(
        self,
        version: int | None = None,
        *,
        limit: int | None = None,
        policy: str | None = None,
        model: str | None = None,
    ) -> list[RecordedRollout]:
        _, policy = self._model_and_policy(model, policy)
        ask = partial(self._call, wire.ROLLOUTS, model=model)
        return await recorded.read(ask, policy, version, limit)

    async def close(self) -> None:
        self._closed = True
        await self._submitter.get().close()
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _groups(
        self, requests: list[PromptRequest], metadata: list[Any]
    ) -> AsyncGenerator[Group, None]:
        transports = {
            self._transport_for(model) for model in {request.options.model for request in requests}
        }
        if len(transports) > 1:
            raise InvalidRequest("model: a call is for one model; `submit` can mix them", "model")
        call = Call(transports.pop() if transports else self._transport, requests)
        async with contextlib.aclosing(call.updates()) as updates:
            async for update in updates:
                for group in update.groups:
                    group.metadata = metadata[group.index]
                    yield group

    async def _publish(
        self,
        exported: Exported,
        metadata: Mapping[str, Any] | None,
        expect_latest: int | None,
        policy: str | None,
        model: str | None,
    ) -> int:
        try:
            plain = json.loads(json.dumps(dict(metadata or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"metadata must be a JSON object: {error}", "metadata") from None
        expected = None if expect_latest is None else integer(expect_latest, "expect_latest")
        head = *self._model_and_policy(model, policy), uuid.uuid4().hex, plain, expected
        if isinstance(exported, checkpoints.Checkpoint):
            return await self._sender.send(
                exported, partial(self._call, model=model), wire.NewVersionRequest(*head)
            )
        return await self._call(wire.PUBLISH, wire.PublishRequest(*head, *exported), model)

    async def _latest(self) -> int:
        """The version that a call gets now if it names none."""
        return await self._call(
            wire.LATEST, wire.PolicyRequest(*self._model_and_policy(None, None))
        )

    def _verify_request(
        self, version: int | None, policy: str | None, model: str | None
    ) -> wire.VerifyRequest:
        given = self._with_defaults({"version": version, "policy": policy, "model": model})
        return wire.VerifyRequest(parse(Selection, given))

    def _trainer_calls(self) -> GraphCalls:
        return GraphCalls(
            loan=partial(self._call, wire.LOAN),
            begin_step=partial(self._call, wire.BEGIN_STEP),
            publish=partial(self._publish, expect_latest=None, policy=DEFAULT_POLICY, model=None),
        )

    async def _call(self, route: Route[Req, Rep], request: Req, model: str | None = None) -> Rep:
        transport = self._transport_for(self._with_defaults({"model": model})["model"])
        attempt = partial(transport.call, route, request)
        if route.deployment == wire.ROUTER:
            return await resending(transport, attempt)
        return await retrying(attempt)

    def _transport_for(self, model: str | None) -> Transport:
        if model is None:
            return self._transport
        if (name := wire.named_model(model, self._transports)) is None:
            raise wire.unknown_model(model, self._transports)
        return self._transports[name]

    def _backlog(
        self, in_flight: int | None, max_dropped: int, options: Mapping[str, Any]
    ) -> Backlog:
        return Backlog(
            prepare=lambda prompt: self._one_request(prompt, options),
            submit=lambda *request: self._submitter.get().submit(*request),
            in_flight=in_flight,
            max_dropped=max_dropped,
        )

    def _one_request(
        self, prompt: Any, options: Mapping[str, Any]
    ) -> tuple[Transport, PromptRequest, Any]:
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        parsed = parse(Options, {**self._with_defaults(options), **prompt.options})
        request = PromptRequest(0, plain_input(prompt.input), parsed)
        return self._transport_for(parsed.model), request, prompt.metadata

    def _model_and_policy(self, model: str | None, policy: str | None) -> tuple[str | None, str]:
        selection = parse(Selection, self._with_defaults({"model": model, "policy": policy}))
        return selection.model, selection.policy

    def _with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        self._check_open()
        return {**self._defaults, **{k: v for k, v in options.items() if v is not None}}

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("the client was closed")


async def _in_order(groups: AsyncGenerator[Group, None]) -> list[Group]:
    async with contextlib.aclosing(groups):
        return sorted([group async for group in groups], key=lambda group: group.index)


def _mode(mode: PauseMode) -> PauseMode:
    if mode not in get_args(PauseMode):
        raise InvalidRequest(f"mode must be one of {get_args(PauseMode)}, not {mode!r}", "mode")
    return mode


def _session(name: Any) -> wire.SessionRequest:
    if not isinstance(name, str):
        raise InvalidRequest(f"session must be a string, not {name!r:.80}", "session")
    return wire.SessionRequest(name)


def _only(options: Mapping[str, Any], *allowed: str) -> None:
    for name in options:
        if name not in allowed:
            raise InvalidRequest(f"{name}: only {', '.join(allowed)} apply here", name)
