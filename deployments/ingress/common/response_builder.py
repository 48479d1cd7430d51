"""A reply with `choices`, whole or in chunks: what OpenAI's routes and vLLM's share."""

import time
from abc import ABC, abstractmethod
from dataclasses import asdict

from starlette.responses import Response

from deployments.ingress.common import routing
from deployments.ingress.common.bodies import StreamOptions
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import version_spans
from deployments.ingress.common.translation import Translation
from deployments.ingress.responses import Json, json_response
from rollgraph.arrays import Array, appended
from rollgraph.protocol.wire import Delta, Update
from rollgraph.types import Rollout


class ResponseBuilder(ABC):
    """Owns a reply's envelope and its totals. A route's subclass fills in its own fields."""

    announces_choices = False  # whether a stream starts with an empty chunk for each choice

    def __init__(self, call: SamplingCall, head: Json, stream: StreamOptions | None) -> None:
        """`head` is in every chunk. With no `stream`, the reply is whole."""
        self._call = call
        self._stream = stream
        self._head = {**head, "created": int(time.time())}
        self._spans: dict[int, list[Json]] = {}  # by choice
        self._routing: dict[int, Array] = {}  # by choice, until it ends
        self._sampled = 0
        self._began = False
        self._is_translated = False

    async def response(self, translation: Translation | None = None) -> Response:
        """A `translation` puts the reply in another API's form, which cannot show an abort."""
        self._is_translated = translation is not None
        if self._stream and translation:
            return translation.stream(await self._call.messages(self._chunks))
        if self._stream:
            return await self._call.stream(self._chunks, shows_aborts=True)
        groups = await self._call.groups(shows_aborts=not translation)
        self._head["logprobs_mode"] = groups[0].logprobs_mode
        if self._call.options.dynamic_temperature:
            self._head["temperatures"] = [group.options.get("temperature") for group in groups]
        choices = [
            self._choice(group.index, sample, rollout)
            for group in groups
            for sample, rollout in enumerate(group.rollouts)
        ]
        reply = self._envelope(choices, with_usage=True)
        return json_response(translation.whole(reply) if translation else reply)

    @abstractmethod
    def _content(self, index: int, rollout: Rollout, first: bool) -> Json:
        """The route's own fields of a choice, or of its next part."""

    def _opening(self) -> Json:
        """The route's own fields of the reply, or of its first chunk."""
        return {}

    def _settled(self, index: int, rollout: Rollout) -> Rollout:
        """What can be sent of a choice, now that `rollout` has come. A route may hold some back."""
        return rollout

    def _routed_experts(self, whole: Array, start: int) -> Json | str:
        """A choice's routing from the position `start` on, in the route's form."""
        return routing.as_npy(whole, start)

    def _chunks(self, update: Update | None) -> list[Json]:
        assert self._stream is not None
        if update is None:
            return [self._envelope([], with_usage=True)] if self._stream.include_usage else []
        for accepted in update.accepted:
            self._head["logprobs_mode"] = accepted.logprobs_mode
        always = bool(self._stream.include_usage and self._stream.continuous_usage_stats)
        deltas = update.deltas
        if self.announces_choices and not self._began:
            deltas = [Delta(0, n, Rollout()) for n in range(self._call.options.n)] + deltas
        choices = (self._choice(delta.index, delta.sample, delta.rollout) for delta in deltas)
        return [self._envelope([choice], always) for choice in choices]

    def _choice(self, prompt: int, sample: int, rollout: Rollout) -> Json:
        options = self._call.options
        index = prompt * options.n + sample
        rollout = self._settled(index, rollout)
        content = self._content(index, rollout, first=index not in self._spans)
        spans = self._spans[index] = version_spans(rollout, self._spans.get(index))
        self._sampled += len(rollout.token_ids)
        # As in vLLM, the model's own end token is no stop reason.
        asked_for = rollout.stop_reason in (*options.stop, *options.stop_token_ids)
        choice: Json = {
            "index": index,
            "finish_reason": rollout.finish_reason,
            "stop_reason": rollout.stop_reason if asked_for else None,
        }
        if options.sampling_mask:
            choice["sampling_mask"] = rollout.sampling_mask or []
        if options.decoding:
            choice["forced"] = rollout.forced or []
        if rollout.confidence is not None:
            choice["confidence_score"] = rollout.confidence
        if rollout.finish_reason:
            choice["weight_versions"] = spans
        if rollout.turn:
            choice["turn"] = asdict(rollout.turn)
        if rollout.routed_experts is not None:
            self._routing[index] = appended(self._routing.get(index), rollout.routed_experts)
        if rollout.finish_reason and options.routed_experts:
            choice["routed_experts"] = self._take_routing(index)
        if rollout.error:
            choice["error"] = rollout.error
        return choice | content

    def _take_routing(self, index: int) -> Json | str | None:
        """As in vLLM, a choice with no tokens has none."""
        whole = self._routing.pop(index, None)
        if whole is None or not len(whole):
            return None
        return self._routed_experts(whole, self._call.extras.routed_experts_prompt_start)

    def _envelope(self, choices: list[Json], with_usage: bool) -> Json:
        opening = {} if self._began else self._opening()
        self._began = True
        usage = {"usage": self._usage()} if with_usage else {}
        return {**self._head, **opening, "choices": choices, **usage}

    def _usage(self) -> Json:
        prompt = sum(map(len, self._call.prompts.values()))
        total = prompt + self._sampled
        usage = {"prompt_tokens": prompt, "completion_tokens": self._sampled, "total_tokens": total}
        # As in vLLM, chat and completions leave this out. The Responses API requires it.
        return usage | {"cached_tokens": self._call.cached_tokens} if self._is_translated else usage
