"""Checks a request, and makes requests of it."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from deployments.backends.base import ImageInput, SamplingParams
from deployments.backends.capabilities import Capabilities
from deployments.backends.grammar import Grammars
from deployments.decoders.planning import Planner
from deployments.router import response_cache
from deployments.router.admission.images import Images
from deployments.router.admission.prompt_tokenizer import PromptTokenizer
from deployments.router.fleet.pools import Pool
from deployments.router.request import Caller, Request
from deployments.router.sessions.sessions import Sessions
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, RollgraphError, Unavailable
from rollgraph.protocol.options import DEFAULT_POLICY, Options, ScoreOptions, Selection
from rollgraph.protocol.wire import (
    GenerateRequest,
    Input,
    PromptRequest,
    ScoreRequest,
    TokenizeRequest,
)
from rollgraph.types import Rollout
from weights.adapter import VersionKey
from weights.api import adapter_policy
from weights.model.info import ModelInfo

UNRESOLVED = -1  # a request's version number, until the weights actor has leased one

S = TypeVar("S", bound=Selection)


class Admission:
    """Its methods only read shared state, so that they can run off the event loop."""

    def __init__(
        self, model: ModelInfo, settings: GraphSettings, pools: dict[str, Pool], sessions: Sessions
    ) -> None:
        self.model, self._sessions = model, sessions
        self.prompts = PromptTokenizer(model, settings.chat_template, settings.chat_template_kwargs)
        self._grammars = Grammars(model)
        self._images = Images(model, settings.images, self.prompts)
        self._planner = Planner(
            model, settings.steering_sources, self.prompts.piece, self.prompts.decode
        )
        self._settings, self._pools = settings, pools
        self.adapter_policies = {adapter_policy(name) for name in settings.adapters}

    def selected(self, options: S) -> S:
        """With optillm's `base+adapter` and `active_adapter` turned into a policy."""
        name, active = options.model or "", options.active_adapter
        if not name.startswith(f"{self.model.name}+"):
            self.model.check_name(options.model)
            if active is not None:
                raise InvalidRequest(
                    "active_adapter: needs a model such as base+adapter", "active_adapter"
                )
            return options
        named = name[len(self.model.name) + 1 :].split("+")
        if strays := [one for one in named if one not in self._settings.adapters]:
            raise InvalidRequest(
                f"model: {strays[0]!r:.200} is not in the setting adapters", "model"
            )
        if active not in (None, *named):
            raise InvalidRequest(
                f"active_adapter: model names no {active!r:.200}", "active_adapter"
            )
        if options.policy != DEFAULT_POLICY:
            raise InvalidRequest("policy: model names an adapter already", "policy")
        policy = adapter_policy(active or named[-1])
        return options.model_copy(
            update={"model": self.model.name, "policy": policy, "active_adapter": None}
        )

    def tokenize(self, message: TokenizeRequest) -> list[int]:
        return self._encode(message.input, self.selected(message.options), must_fit=False)[0]

    def generation(
        self, message: GenerateRequest, caller: Caller
    ) -> tuple[list[Request], dict[int, RollgraphError]]:
        """The requests, and the refusals of prompts that count as calls of their own."""
        requests, refusals = [], {}
        repeats: Counter[tuple[int, ...]] = Counter()
        for prompt in message.prompts:
            try:
                request = self._generation_job(prompt, caller)
            except RollgraphError as error:
                if not message.independent:
                    raise type(error)(f"prompts[{prompt.index}]: {error}", error.param) from None
                refusals[prompt.index] = error
                continue
            if prompt.repeat is not None:
                request.repeat = prompt.repeat
            elif not message.independent:
                request.repeat = repeats[ids := tuple(request.prompt)]
                repeats[ids] += 1
            self._add_units(request, prompt)
            requests.append(request)
        return requests, refusals

    def scoring(self, message: ScoreRequest, caller: Caller) -> list[Request]:
        options, most = self.selected(message.options), self.model.max_model_len
        images = self._images.read(options.images or [])
        fills_context = any(len(ids) == most for ids in message.sequences)
        targets = self._targets(options, lambda a: a.check_scoring(options, fills_context))
        requests = []
        for index, (ids, start) in enumerate(zip(message.sequences, message.starts, strict=True)):
            name = f"sequences[{index}]"
            if not 1 <= len(ids) <= most:
                raise InvalidRequest(f"{name} has {len(ids)} tokens, not 1 to {most}", "sequences")
            if not 1 <= start <= len(ids):
                raise InvalidRequest(f"{name}: start is {start}, not 1 to {len(ids)}", "start")
            request = self._job(caller, index, self.prompts.check_ids(ids, name), options, targets)
            request.start, request.image_inputs = (
                start,
                self._images.locate(images, ids, "sequences"),
            )
            request.add_samples([Rollout(finish_reason="length" if start == len(ids) else None)])
            requests.append(request)
        return requests

    def _generation_job(self, message: PromptRequest, caller: Caller) -> Request:
        options, most = self.selected(message.options), self.model.max_model_len
        if options.n > self._settings.max_n:
            raise InvalidRequest(f"n is over max_n, {self._settings.max_n}", "n")
        if options.on_update == "switch" and options.version is not None:
            raise InvalidRequest("on_update='switch' cannot keep to a named version", "on_update")
        prompt, text, options, image_inputs = self._encode(message.input, options, must_fit=True)
        chat = any(isinstance(part, dict) for part in message.input[:1])
        if not prompt or not message.input:
            raise InvalidRequest("the prompt is empty", "prompt")
        if len(prompt) >= most:
            raise InvalidRequest(
                f"the prompt has {len(prompt)} tokens, which leaves none of max_model_len, {most}",
                "messages" if chat else "prompt",
            )
        sampling = self._sampling(options, most - len(prompt))
        options, sampling, decoder = self._planner.plan(options, message.input, prompt, sampling)

        def check(capabilities: Capabilities) -> None:
            capabilities.check_sampling(sampling)
            if decoder:
                decoder.check(capabilities, sampling)
            continued = (
                decoder or options.on_update == "switch" or (message.rollouts and not caller.stream)
            )
            if continued and not capabilities.continues(sampling):
                name = "presence_penalty" if sampling.presence_penalty else "frequency_penalty"
                name = options.constraint or name
                raise InvalidRequest(f"it cannot carry {name} across a continuation", name)

        targets = self._targets(options, check)
        request = self._job(caller, message.index, prompt, options, targets)
        request.sampling, request.text = sampling, text if options.session else None
        request.decoder, request.image_inputs = decoder, image_inputs
        if self._settings.reply_cache and not (message.rollouts or message.replica):
            request.reply_key = response_cache.key(prompt, options)
        history = self._sessions.history(options.session)
        if history and (turn := history.begun_by_ids(prompt)):
            request.prefers = turn.replica
        request.resume_targets = frozenset(t for t, a in targets.items() if a.continues(sampling))
        if message.replica:
            request.targets = request.resume_targets = frozenset([message.replica])
        for rollout in message.rollouts or []:
            self.prompts.check_ids(rollout.token_ids, "rollouts")
        if message.rollouts is not None and len(message.rollouts) != options.n:
            raise InvalidRequest(f"there are {len(message.rollouts)} rollouts, not n", "n")
        return request

    def _encode(
        self, given: Input, options: Options, must_fit: bool
    ) -> tuple[list[int], str | None, Options, tuple[ImageInput, ...]]:
        """The ids and their text. The images go into the options, for a continuation."""
        given, urls = self._images.gather(given, options.images)
        images, history = self._images.read(urls), self._sessions.history(options.session)
        if images:
            options = options.model_copy(update={"images": [image.url for image in images]})
        spellings = [image.spelling for image in images]
        ids, text = self.prompts.encode(given, options, history, must_fit, spellings)
        return ids, text, options, self._images.locate(images, ids, "prompt")

    def _job(
        self,
        caller: Caller,
        index: int,
        prompt: list[int],
        options: Options | ScoreOptions,
        targets: dict[str, Capabilities],
    ) -> Request:
        tags, version = frozenset(targets), VersionKey(options.policy, UNRESOLVED)
        return Request(
            caller=caller,
            index=index,
            prompt=prompt,
            options=options,
            version=version,
            targets=tags,
            resume_targets=tags,
        )

    def _add_units(self, request: Request, message: PromptRequest) -> None:
        assert request.sampling is not None
        rollouts = message.rollouts or [Rollout() for _ in range(message.options.n)]
        for rollout in rollouts:
            if not rollout.finish_reason and len(rollout.token_ids) >= request.sampling.max_tokens:
                rollout.finish_reason = "length"
        request.continued = message.rollouts is not None
        request.add_samples(rollouts)
        for sample in request.waiting:
            sample.given = bool(sample.rollout.token_ids)
            if (
                not request.caller.stream
            ):  # its text was rounded off when it was cut: derive it anew
                sample.held_text, sample.rollout.text = sample.rollout.text, ""

    def _sampling(self, options: Options, room: int) -> SamplingParams:
        stops = frozenset(self.prompts.check_ids(options.stop_token_ids, "stop_token_ids"))
        self.prompts.check_ids(options.logit_bias, "logit_bias")
        ends = stops | {
            token for token in self.model.end_token_ids if token < self.model.vocab_size
        }
        max_tokens = min(options.max_tokens or room, room)
        return SamplingParams(
            max_tokens=max_tokens,
            end_token_ids=stops if options.ignore_eos else ends,
            grammar=self._grammars.of(options),
            min_tokens=min(options.min_tokens, max_tokens),
            early_token_ids=ends if options.min_tokens else frozenset(),
            logit_bias=options.logit_bias,
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            temperature=options.temperature,
            min_p=options.min_p,
            top_k=options.top_k if 0 < options.top_k < self.model.vocab_size else 0,
            top_p=options.top_p,
            logprobs_mode=options.logprobs_mode or self._settings.logprobs_mode,
            top_logprobs=options.top_logprobs,
            mask=options.sampling_mask,
            seeded=options.seed is not None,
        )

    def _targets(
        self, options: Selection, check: Callable[[Capabilities], None]
    ) -> dict[str, Capabilities]:
        """The kinds of replica that can honour all of a request, by tag."""
        if options.pool not in (None, *self._pools):
            known = ", ".join(self._pools)
            raise InvalidRequest(f"there is no pool {options.pool!r} (there are: {known})", "pool")
        targets: dict[str, Capabilities] = {}
        refusal: RollgraphError | None = None
        for name, pool in self._pools.items():
            for tag, capabilities in pool.kinds().items() if options.pool in (None, name) else ():
                try:
                    check(capabilities)
                except InvalidRequest as error:
                    refusal = refusal or InvalidRequest(f"pool {name!r}: {error}", error.param)
                    continue
                if pool.failure:
                    refusal = Unavailable(pool.failure)
                else:
                    targets[tag] = capabilities
        if refusal and not targets:
            raise refusal
        return targets
