"""Checks what a caller sent, and makes a request of each prompt."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from deployments.backends.base import ImageInput, SamplingParams
from deployments.backends.capabilities import Capabilities
from deployments.backends.grammar import Grammars
from deployments.decoders.planning import Planner
from deployments.router import response_cache
from deployments.router.admission import routing
from deployments.router.admission.adapter_names import S, as_policy
from deployments.router.admission.images import Images
from deployments.router.admission.places import Places
from deployments.router.admission.prompt_tokenizer import PromptTokenizer
from deployments.router.fleet.pools import Pool
from deployments.router.request import Caller, GenerateSpec, Request, ScoreSpec
from deployments.router.sessions.history import Histories
from deployments.router.sessions.plan import Place, TurnPlan
from deployments.settings import GraphSettings
from rollgraph.errors import InvalidRequest, PromptTooLong, RollgraphError, Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options, Selection
from rollgraph.types import Rollout
from weights.adapter import VersionKey
from weights.api import Wanted
from weights.model.info import ModelInfo


class Admission:
    """Owns the tokenizer and the checks. It only reads shared state, so any thread may run it."""

    def __init__(
        self,
        model: ModelInfo,
        settings: GraphSettings,
        pools: dict[str, Pool],
    ) -> None:
        self.model = model
        self.prompts = PromptTokenizer(model, settings.chat_template, settings.chat_template_kwargs)
        self._settings = settings
        self._pools = pools
        self._places = Places(model, settings, self.prompts)
        self._grammars = Grammars(model)
        self._images = Images(model, settings.images, self.prompts)
        self._planner = Planner(
            model, settings.steering_sources, self.prompts.piece, self.prompts.decode
        )

    @property
    def max_model_len(self) -> int:
        """What every replica has room for, so that any can go on with another's rollouts."""
        known = filter(None, (pool.max_model_len for pool in self._pools.values()))
        return min(known, default=self.model.max_model_len)

    def generation(
        self, message: wire.GenerateRequest, caller: Caller, histories: Histories
    ) -> tuple[list[Request], dict[int, RollgraphError]]:
        """The requests, and the refusals of prompts that count as calls of their own."""
        requests, refusals = [], {}
        seen: Counter[tuple[int, ...]] = Counter()
        for prompt in message.prompts:
            try:
                spec = self._generate_spec(message, prompt, seen, histories)
                requests.append(self._request(spec, caller, prompt.rollouts))
            except RollgraphError as error:
                if not message.independent:
                    raise type(error)(f"prompts[{prompt.index}]: {error}", error.param) from None
                refusals[prompt.index] = error
        return requests, refusals

    def scoring(self, message: wire.ScoreRequest, caller: Caller) -> list[Request]:
        options, most = self._selected(message.options), self.max_model_len
        images = self._images.read(options.images or [])
        fills_context = any(len(ids) == most for ids in message.sequences)
        eligible = self._eligible(options, lambda kind: kind.check_scoring(options, fills_context))
        requests = []
        for index, (ids, start) in enumerate(zip(message.sequences, message.starts, strict=True)):
            name = f"sequences[{index}]"
            if not 1 <= len(ids) <= most:
                raise InvalidRequest(f"{name} has {len(ids)} tokens, not 1 to {most}", "sequences")
            if not 1 <= start <= len(ids):
                raise InvalidRequest(f"{name}: start is {start}, not 1 to {len(ids)}", "start")
            spec = ScoreSpec(
                index=index,
                prompt=self.prompts.check_ids(ids, name),
                options=options,
                wanted_version=Wanted(options.policy, options.version, message.run),
                eligible_tags=frozenset(eligible),
                resumable_tags=frozenset(eligible),
                image_inputs=self._images.locate(images, ids, "sequences"),
                start=start,
            )
            rollout = Rollout(finish_reason="length" if start == len(ids) else None)
            requests.append(Request(spec, caller, [rollout]))
        return requests

    def tokenize(self, message: wire.TokenizeRequest, histories: Histories) -> list[int]:
        options = self._selected(message.options)
        return self._encode(message.input, options, histories, must_fit=False)[0]

    def detokenize(self, message: wire.DetokenizeRequest) -> str:
        options = self._selected(message.options)
        return self.prompts.decode(message.token_ids, options.skip_special_tokens)

    def _selected(self, options: S) -> S:
        return as_policy(options, self.model, self._settings.adapters)

    def _generate_spec(
        self,
        call: wire.GenerateRequest,
        given: wire.PromptRequest,
        seen: Counter[tuple[int, ...]],
        histories: Histories,
    ) -> GenerateSpec:
        """`seen` counts the call's earlier prompts, so that equal ones draw differently."""
        options, most = self._selected(given.options), self.max_model_len
        switches = options.on_update == "switch"
        if options.n > self._settings.max_n:
            raise InvalidRequest(f"n is over max_n, {self._settings.max_n}", "n")
        if switches and options.version is not None:
            raise InvalidRequest("on_update='switch' cannot keep to a named version", "on_update")
        prompt, place, options, image_inputs = self._encode(
            given.input, options, histories, must_fit=True
        )
        if not prompt or not given.input:
            raise InvalidRequest("the prompt is empty", "prompt")
        if len(prompt) >= most:
            name = "messages" if isinstance(given.input[0], dict) else "prompt"
            raise PromptTooLong.of(len(prompt), most, name)
        empty_routing = routing.empty(self.model) if options.routed_experts else None
        sampling = self._sampling(options, most - len(prompt))
        options, sampling, decoder = self._planner.plan(options, given.input, prompt, sampling)
        must_resume = decoder or switches or (given.rollouts and not call.stream)

        def check(kind: Capabilities) -> None:
            kind.check_sampling(sampling)
            if decoder:
                decoder.check(kind, sampling)
            if must_resume and not kind.continues(sampling):
                name = "presence_penalty" if sampling.presence_penalty else "frequency_penalty"
                name = options.constraint or name
                raise InvalidRequest(f"it cannot carry {name} across a continuation", name)

        kinds = self._eligible(options, check)
        eligible = frozenset(kinds)
        resumable = frozenset(tag for tag, kind in kinds.items() if kind.continues(sampling))
        if given.replica:
            eligible = resumable = frozenset([given.replica])
        repeat = given.repeat or 0
        if given.repeat is None and not call.independent:
            repeat = seen[ids := tuple(prompt)]
            seen[ids] += 1
        wanted: Wanted | VersionKey = Wanted(options.policy, options.version, call.run)
        if given.accepted_version is not None and not switches:
            wanted = VersionKey(options.policy, given.accepted_version)
        may_cache = self._settings.reply_cache and not (given.rollouts or given.replica)
        entropy = f"{call.entropy} {given.index}"
        return GenerateSpec(
            index=given.index,
            prompt=prompt,
            options=options,
            wanted_version=wanted,
            eligible_tags=eligible,
            resumable_tags=resumable,
            image_inputs=image_inputs,
            image_layout=self._images.layout(image_inputs),
            sampling=sampling,
            decoder=decoder,
            empty_routing=empty_routing,
            entropy=entropy,
            repeat=repeat,
            continued=given.rollouts is not None,
            cache_key=response_cache.key(prompt, options, repeat) if may_cache else None,
            turn=TurnPlan(place, given, options, repeat, entropy) if place else None,
            preferred_replica=place.parent.replica if place and place.parent else None,
        )

    def _request(self, spec: GenerateSpec, caller: Caller, given: list[Rollout] | None) -> Request:
        """A request whose samples start afresh, or go on from the `given` rollouts."""
        if given is None:
            return Request(spec, caller, [Rollout() for _ in range(spec.options.n)])
        for rollout in given:
            self.prompts.check_ids(rollout.token_ids, "rollouts")
            routing.check_given(rollout, spec)
            if not rollout.finish_reason and len(rollout.token_ids) >= spec.sampling.max_tokens:
                rollout.finish_reason = "length"
        if len(given) != spec.options.n:
            raise InvalidRequest(f"there are {len(given)} rollouts, not n", "n")
        finished = frozenset(number for number, one in enumerate(given) if one.finish_reason)
        request = Request(replace(spec, finished_before=finished), caller, given)
        for sample in request.waiting:
            sample.given = bool(sample.rollout.token_ids)
            if not caller.stream:  # its text was rounded off when it was cut, so derive it anew
                sample.held_text, sample.rollout.text = sample.rollout.text, ""
        return request

    def _encode(
        self, given: wire.Input, options: Options, histories: Histories, must_fit: bool
    ) -> tuple[list[int], Place | None, Options, tuple[ImageInput, ...]]:
        """The ids, and their place in a session. The images go into the options, to go on with."""
        given, urls = self._images.gather(given, options.images)
        images = self._images.read(urls)
        if images:
            options = options.model_copy(update={"images": [image.url for image in images]})
        place = None
        if options.session:
            place = self._places.find(given, options, histories[options.session], images, must_fit)
            ids = place.prompt()
        else:
            spellings = [image.spelling.text for image in images]
            ids = self.prompts.encode(given, options, must_fit, spellings)
        return ids, place, options, self._images.locate(images, ids, "prompt")

    def _sampling(self, options: Options, room: int) -> SamplingParams:
        stops = frozenset(self.prompts.check_ids(options.stop_token_ids, "stop_token_ids"))
        self.prompts.check_ids(options.logit_bias, "logit_bias")
        vocab_size = self.model.vocab_size
        ends = stops | {token for token in self.model.end_token_ids if token < vocab_size}
        max_tokens = min(options.max_tokens or room, room)
        return SamplingParams(
            max_tokens=max_tokens,
            end_token_ids=stops if options.ignore_eos else ends,
            grammar=self._grammars.of(options, self.prompts.vocabulary.markers_in),
            min_tokens=min(options.min_tokens, max_tokens),
            early_token_ids=ends if options.min_tokens else frozenset(),
            logit_bias=options.logit_bias,
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            temperature=options.temperature,
            min_p=options.min_p,
            top_k=options.top_k if 0 < options.top_k < vocab_size else 0,
            top_p=options.top_p,
            logprobs_mode=options.logprobs_mode or self._settings.logprobs_mode,
            top_logprobs=options.top_logprobs,
            mask=options.sampling_mask,
            routed_experts=options.routed_experts,
            seeded=options.seed is not None,
        )

    def _eligible(
        self, options: Selection, check: Callable[[Capabilities], None]
    ) -> dict[str, Capabilities]:
        """The kinds of replica that can honour all of a request, by tag."""
        if options.pool not in (None, *self._pools):
            known = ", ".join(self._pools)
            raise InvalidRequest(f"there is no pool {options.pool!r} (there are: {known})", "pool")
        eligible: dict[str, Capabilities] = {}
        refusal: RollgraphError | None = None
        for name, pool in self._pools.items():
            for tag, capabilities in pool.kinds.items() if options.pool in (None, name) else ():
                try:
                    check(capabilities)
                except InvalidRequest as error:
                    refusal = refusal or InvalidRequest(f"pool {name!r}: {error}", error.param)
                    continue
                if pool.failure:
                    refusal = Unavailable(pool.failure)
                else:
                    eligible[tag] = capabilities
        if refusal and not eligible:
            raise refusal
        return eligible
