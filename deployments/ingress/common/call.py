"""One HTTP request's call to the graph, whole or streamed, with vLLM's extras."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable

from starlette.responses import Response, StreamingResponse

from deployments.ingress.common.bodies import VllmExtras
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json, error_body, to_json
from deployments.vocabulary import Vocabulary
from rollgraph.client.call import Call, scores
from rollgraph.errors import InvalidRequest, RollgraphError, Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options, ScoreOptions, Selection
from rollgraph.protocol.wire import Accepted, Delta, Input, PromptRequest, Update
from rollgraph.types import Group, Rollout, Score

TOKENIZED_AT_ONCE = 16  # so that others' calls get their turn at the router

Render = Callable[[Update | None], list[Json]]
"""Makes the messages of an update. Given None, it makes those that end the stream."""


class SamplingCall:
    """Owns the call, and what it learns of the prompts: their token ids and their scores."""

    vocabulary: Vocabulary  # known with the first update

    def __init__(
        self,
        gateway: Gateway,
        inputs: list[Input],
        options: Options,
        extras: VllmExtras,
        *,
        names: Iterable[str | None] = (),
        score_only: bool = False,
        shows_one_call: bool = False,
    ) -> None:
        """`names` are those by which /abort_requests finds it."""
        self.inputs = inputs
        self.options = options
        self.extras = extras
        self.prompts: dict[int, list[int]] = {}  # known with the first update
        self.cached_tokens = 0  # of the prompts whose groups have ended
        self.scores: list[Score] = []  # of the prompts, under `prompt_logprobs`
        self._gateway = gateway
        self._score_only = score_only
        self._shows_one_call = shows_one_call
        self._names = [name for name in names if name]

    async def groups(self, *, shows_aborts: bool = False) -> list[Group]:
        """Unless the route's protocol `shows_aborts`, an aborted rollout is a failure too."""
        async with contextlib.aclosing(self._updates(stream=False)) as updates:
            groups = [group async for update in updates for group in update.groups]
        self.prompts = {group.index: group.prompt_token_ids for group in groups}
        _check_whole(groups, shows_aborts)
        return sorted(groups, key=lambda group: group.index)

    async def messages(
        self, render: Render, *, shows_aborts: bool = False
    ) -> AsyncGenerator[list[Json], None]:
        """The messages of each update. If a rollout failed, they end by raising its error."""
        updates = self._updates(stream=True)
        first = await anext(updates)  # a refusal must come before the status line does
        self.prompts = {one.index: one.prompt_token_ids or [] for one in first.accepted}

        async def rendered() -> AsyncGenerator[list[Json], None]:
            groups = list(first.groups)
            async with contextlib.aclosing(updates):
                yield render(first)
                async for update in updates:
                    groups += update.groups
                    yield render(update)
            _check_whole(groups, shows_aborts)
            yield render(None)

        return rendered()

    async def stream(
        self, render: Render, *, events: bool = True, shows_aborts: bool = False
    ) -> Response:
        """Send server-sent events, or else JSON lines. If a rollout failed, an error ends them."""
        batches = await self.messages(render, shows_aborts=shows_aborts)

        def framed(messages: list[Json]) -> bytes:
            frame = b"data: %b\n\n" if events else b"%b\n"
            return b"".join(frame % to_json(message) for message in messages)

        async def chunks() -> AsyncIterator[bytes]:
            try:
                async with contextlib.aclosing(batches):
                    async for messages in batches:
                        yield framed(messages)
            except RollgraphError as error:
                yield framed([error_body(error)])
            if events:
                yield b"data: [DONE]\n\n"

        kind = "text/event-stream" if events else "application/x-ndjson"
        return StreamingResponse(chunks(), media_type=kind)

    async def _updates(self, stream: bool) -> AsyncGenerator[Update, None]:
        self.vocabulary = (await self._gateway.served()).vocabulary
        prompts = [
            PromptRequest(i, input, self.options, shows_one_call=self._shows_one_call)
            for i, input in enumerate(self.inputs)
        ]
        if self.extras.truncate_prompt_tokens or self.extras.prompt_logprobs is not None:
            ids = await self._as_ids(prompts)
            if self.extras.prompt_logprobs is not None:
                await self._score(prompts, ids)
            if self._score_only:
                yield self._nothing_sampled(ids)
                return
        if self.extras.routed_experts_prompt_start:
            await self._check_routing_start(prompts)
        call = Call(self._gateway.transport, prompts, stream=stream, names=self._names)
        async with contextlib.aclosing(call.updates()) as updates:
            async for update in updates:
                for timings in filter(None, (group.timings for group in update.groups)):
                    self.cached_tokens += timings.cached_tokens or 0
                if self.extras.include_stop_str_in_output:
                    whole = (rollout for group in update.groups for rollout in group.rollouts)
                    for rollout in (delta.rollout for delta in update.deltas) if stream else whole:
                        rollout.text += self._stop_text(rollout)
                yield update

    async def _as_ids(self, prompts: list[PromptRequest]) -> list[list[int]]:
        if len(prompts) > (most := self._gateway.settings.max_prompts):
            raise InvalidRequest(f"there are more prompts than max_prompts, {most}", "prompt")
        keep = self.extras.truncate_prompt_tokens or 0
        options = self.options.model_copy(update={"tools": None, "chat_template_kwargs": None})

        async def convert(prompt: PromptRequest) -> list[int]:
            request = wire.TokenizeRequest(prompt.input, self.options)
            ids = (await self._gateway.call(wire.TOKENIZE, request))[-keep:]
            if keep or not options.session:  # A session knows a reply by its messages.
                prompt.input, prompt.options = ids, options
            return ids

        converted: list[list[int]] = []
        for start in range(0, len(prompts), TOKENIZED_AT_ONCE):
            batch = prompts[start : start + TOKENIZED_AT_ONCE]
            converted += await asyncio.gather(*map(convert, batch))
        return converted

    async def _check_routing_start(self, prompts: list[PromptRequest]) -> None:
        name, start = "routed_experts_prompt_start", self.extras.routed_experts_prompt_start
        for prompt in prompts:
            ids = prompt.input
            if not (ids and isinstance(ids[0], int)):
                ids = await self._gateway.call(
                    wire.TOKENIZE, wire.TokenizeRequest(prompt.input, prompt.options)
                )
            if start > len(ids):
                raise InvalidRequest(f"{name} is past the prompt's {len(ids)} tokens", name)

    async def _score(self, prompts: list[PromptRequest], ids: list[list[int]]) -> None:
        selection = {name: getattr(self.options, name) for name in Selection.model_fields}
        top = max(1, self.extras.prompt_logprobs or 0)  # ranks come with the top lists
        options = ScoreOptions(**selection, top_logprobs=top)
        try:
            request = wire.ScoreRequest(ids, [1] * len(ids), options)
            self.scores = await scores(self._gateway.transport, request)
        except InvalidRequest as error:
            if error.param != "sequences":
                raise
            raise InvalidRequest(str(error).replace("sequences[", "prompts["), "prompt") from None
        for prompt, score in zip(prompts, self.scores, strict=True):
            prompt.accepted_version = score.version  # a publish may come between the two

    def _nothing_sampled(self, ids: list[list[int]]) -> Update:
        update = Update()
        options = self.options
        if options.n > (most := self._gateway.settings.max_n):
            raise InvalidRequest(f"n is over max_n, {most}", "n")
        for index, (prompt, score) in enumerate(zip(ids, self.scores, strict=True)):
            rollouts = [Rollout(finish_reason="length") for _ in range(options.n)]
            update.accepted.append(Accepted(index, score.version or 0, 0, "raw", prompt))
            update.deltas += [Delta(index, *sample) for sample in enumerate(rollouts)]
            group = Group(
                index=index,
                prompt_token_ids=prompt,
                rollouts=rollouts,
                policy=options.policy,
                options={},
                logprobs_mode="raw",
            )
            update.groups.append(group)
        return update

    def _stop_text(self, rollout: Rollout) -> str:
        stop = rollout.stop_reason
        if not isinstance(stop, int):
            return stop or ""
        skipped = self.options.skip_special_tokens and stop in self.vocabulary.special
        return "" if skipped else self.vocabulary.token_text(stop)


def _check_whole(groups: list[Group], shows_aborts: bool) -> None:
    """Trainers take each choice of a good reply for a sample, and send a 503's request again."""
    for group in groups:
        for rollout in group.rollouts:
            if rollout.finish_reason == "error":
                raise Unavailable(rollout.error or "a rollout failed")
            if rollout.finish_reason == "abort" and not shows_aborts:
                raise Unavailable("a rollout was aborted, which this route's reply cannot show")
