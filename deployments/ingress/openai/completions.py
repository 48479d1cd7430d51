"""/v1/completions."""

import functools
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, WithJsonSchema
from starlette.responses import Response

from deployments.ingress.common import routing
from deployments.ingress.common.bodies import split, to_options
from deployments.ingress.common.call import SamplingCall
from deployments.ingress.common.choices import positions, prompt_logprobs, prompt_positions
from deployments.ingress.common.response_builder import ResponseBuilder
from deployments.ingress.gateway import Gateway
from deployments.ingress.openai.body import CommonBody
from deployments.ingress.openai.offsets import Echo, Offsets, echo
from deployments.ingress.responses import Json
from deployments.vocabulary import Speller
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import MAX_TOP_LOGPROBS
from rollgraph.protocol.wire import Input
from rollgraph.types import Rollout

_PROMPT: Json = TypeAdapter(str | list[int] | list[str | list[int]]).json_schema()


class Body(CommonBody):
    prompt: Annotated[Any, WithJsonSchema(_PROMPT)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)


async def answer(gateway: Gateway, fields: Json) -> Response:
    served = await gateway.served()
    body, given = split(Body, fields)
    if "top_logprobs" in given:
        raise InvalidRequest("top_logprobs: on this route, set logprobs", "top_logprobs")
    given = {"max_tokens": 16, **given, "top_logprobs": body.logprobs}
    given = await routing.by_default(gateway, given) | given
    body.apply_format(given)
    if score_only := body.echo and given["max_tokens"] == 0:
        given["max_tokens"] = 1
    extras = body
    if body.echo and body.prompt_logprobs is None and (score_only or body.logprobs is not None):
        extras = body.model_copy(update={"prompt_logprobs": body.logprobs or 0})
    options = to_options(given, body, served.model.name)
    head = body.head("cmpl", given.get("model", served.model.name))
    names = head["id"], body.request_id
    inputs = _inputs(body.prompt)
    call = SamplingCall(gateway, inputs, options, extras, names=names, score_only=score_only)
    head["object"] = "text_completion"
    return await _Builder(call, head, body).response()


def _inputs(prompt: Any) -> list[Input]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (
            isinstance(item, list) and all(type(token) is int for token in item)
        )

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise InvalidRequest("prompt must be text, token ids, or a list of either", "prompt")


class _Builder(ResponseBuilder):
    def __init__(self, call: SamplingCall, head: Json, body: Body) -> None:
        super().__init__(call, head, body.streaming)
        self._body = body
        self._offsets: dict[int, Offsets] = {}  # by choice
        self._echo = functools.cache(self._echoed)

    def _settled(self, index: int, rollout: Rollout) -> Rollout:
        if self._body.logprobs is None:
            return rollout
        if index not in self._offsets:
            options = self._call.options
            prompt = self._call.prompts[index // options.n]
            speller = Speller(self._call.vocabulary, prompt, options.skip_special_tokens)
            self._offsets[index] = Offsets(speller)
        return self._offsets[index].settled(rollout)

    def _content(self, index: int, rollout: Rollout, first: bool) -> Json:
        body, call, prompt = self._body, self._call, index // self._call.options.n
        with_prompt = first and body.echo
        before = self._echo(prompt).text if with_prompt else ""
        content: Json = {"text": before + rollout.text, "logprobs": None}
        if body.logprobs is not None:
            content["logprobs"] = self._logprobs(index, rollout, with_prompt)
        if body.return_token_ids:
            content["token_ids"] = rollout.token_ids
        if first and body.return_token_ids:
            content["prompt_token_ids"] = call.prompts[prompt]
        if first and call.scores:
            content["prompt_logprobs"] = prompt_logprobs(call, prompt)
        return content

    def _echoed(self, prompt: int) -> Echo:
        if not self._body.echo:
            return Echo("", [])
        call, given = self._call, self._call.inputs[prompt]
        text = given if isinstance(given, str) and not self._body.truncate_prompt_tokens else None
        if text is not None and self._body.logprobs is None:
            return Echo(text, [])
        add_special = call.options.add_special_tokens is not False
        return echo(call.vocabulary, call.prompts[prompt], text, add_special)

    def _logprobs(self, index: int, rollout: Rollout, with_prompt: bool) -> Json:
        call, prompt = self._call, index // self._call.options.n
        places = list(positions(rollout.token_ids, rollout, call.options.top_logprobs))
        before = self._echo(prompt)
        offsets = [len(before.text) + at for at in self._offsets[index].take(len(places))]
        head = call.prompts[prompt][:1] if with_prompt else []  # nothing predicts the first token
        if with_prompt:
            places = [*prompt_positions(call, prompt), *places]
            offsets = before.offsets + offsets
        tokens = [self._name(id) for id in (*head, *(place.token.token_id for place in places))]
        tops = []
        for place in places:
            named: dict[str, float] = {}
            for one in place.candidates:  # two tokens may read alike
                named.setdefault(self._name(one.token_id), one.logprob)
            tops.append(named)
        unknown = [None] * len(head)
        return {
            "tokens": tokens,
            "token_logprobs": [*unknown, *(place.token.logprob for place in places)],
            "top_logprobs": [*unknown, *tops],
            "text_offset": offsets,
        }

    def _name(self, token_id: int) -> str:
        return self._body.token_name(self._call.vocabulary, token_id)
