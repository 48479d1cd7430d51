"""Turns a request's decoder options into token ids and limits, on the router."""

import functools
from dataclasses import replace

from deployments.backends.base import SamplingParams
from deployments.backends.capabilities import Capabilities
from deployments.decoders.base import Plan
from deployments.decoders.cot import Paths
from deployments.decoders.datasets import read_vectors
from deployments.decoders.steering import Steerer, Vectors
from deployments.decoders.thinking import Thinking
from deployments.protocol import TextRules
from deployments.router.admission.prompt_tokenizer import PromptTokenizer
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import Input
from weights.model.info import ModelInfo

PHRASES = ["Wait,", "Alternatively,", "However,", "Additionally,"]
MORE_PHRASES = ["Let's consider,", "On second thought,", "Actually,", "Furthermore,"]
MORE_PHRASES += ["Looking at it differently,", "To be thorough,"]
EFFORTS = {"low": (33, 64), "medium": (66, 256), "high": (90, 512)}  # percent, and thoughts
BUDGETS = {"HIGH": (1024, 4096), "LOW": (256, 1024)}
HARD_WORDS = (
    *("explain", "analyze", "compare", "evaluate", "synthesize", "how", "why", "complex", "detail"),
    *("thorough", "comprehensive", "step by step", "calculate", "prove", "justify", "multiple"),
    *("consequences", "implications", "differentiate", "frameworks"),
)
CLARIFIERS = (" ...", "...", "?")  # the first that is one token
TARGET_LAYER = 19


class Planner:
    def __init__(
        self, model: ModelInfo, prompts: PromptTokenizer, datasets: dict[str, str]
    ) -> None:
        """`datasets` gives the source of each that requests may name."""
        self._model, self._prompts, self._datasets = model, prompts, datasets
        self._vectors = functools.cache(self._read)

    def settled(self, options: Options, given: Input) -> Options:
        """With what the prompt's text decides: a continuation has only its ids."""
        if options.decoding != "autothink" or options.complexity:
            return options
        text = self._prompts.question(given).lower()
        words = sum(word in text for word in HARD_WORDS)
        hard = min(len(text) / 100, 2) * min(words / 3, 1.5) > 1
        return options.model_copy(update={"complexity": "HIGH" if hard else "LOW"})

    def plan(
        self, options: Options, prompt: list[int], sampling: SamplingParams
    ) -> tuple[SamplingParams, Plan | None]:
        match options.decoding:
            case "cot_decoding":
                rules = TextRules(options.stop, options.skip_special_tokens)
                return sampling, Paths(options.k or 10, options.aggregate_paths is not False, rules)
            case "entropy_decoding":
                if sampling.logprobs_mode == "temperature":
                    name = "logprobs_mode"
                    raise InvalidRequest(f"{name}: each draw has a temperature of its own", name)
                return replace(sampling, clarifier=self._clarifier(options)), None
            case "thinkdeeper" | "autothink":
                return sampling, self._thinking(options, prompt, sampling)
        return sampling, None

    def _clarifier(self, options: Options) -> int:
        for text in [options.clarifying_token] if options.clarifying_token else CLARIFIERS:
            if len(ids := self._prompts.piece(text)) == 1:
                return ids[0]
        raise InvalidRequest("clarifying_token: must be one token", "clarifying_token")

    def _thinking(self, options: Options, prompt: list[int], sampling: SamplingParams) -> Thinking:
        phrases, piece = PHRASES, self._prompts.piece
        if options.complexity:
            (least, most), thoughts = BUDGETS[options.complexity], 64
            phrases = PHRASES + MORE_PHRASES
        else:
            percent, thoughts = EFFORTS[options.reasoning_effort or "low"]
            least, most = sampling.max_tokens // 10, sampling.max_tokens * percent // 100
        # A limit that was asked for overrules the other's default.
        asked = options.min_thinking_tokens, options.max_thinking_tokens
        most = max(most, asked[0] or 0) if asked[1] is None else asked[1]
        least = min(least, most) if asked[0] is None else asked[0]
        if least > most:
            name = "min_thinking_tokens"
            raise InvalidRequest(f"{name}: must not exceed max_thinking_tokens", name)
        start = options.start_think_token or "<think>"
        opened = self._prompts.decode(prompt[-len(start) - 8 :]).rstrip().endswith(start)
        return Thinking(
            opening=piece(("" if opened else f"{start}\n") + (options.prefill or "")),
            closing=piece(options.end_think_token or "</think>"),
            phrases=[piece(phrase) for phrase in options.thought_switch_tokens or phrases],
            min_tokens=least,
            max_tokens=most,
            max_thoughts=thoughts if options.max_thoughts is None else options.max_thoughts,
            steerer=self._steerer(options) if options.complexity else None,
        )

    def _steerer(self, options: Options) -> Steerer | None:
        name = options.steering_dataset
        if not (name := next(iter(self._datasets), "") if name is None else name):
            for stray in ("target_layer", "pattern_strengths"):
                if getattr(options, stray) is not None:
                    raise InvalidRequest(f"{stray}: needs a steering_dataset", stray)
            return None
        layer = TARGET_LAYER if options.target_layer is None else options.target_layer
        if layer >= self._model.layers:
            raise InvalidRequest(
                f"target_layer is {layer}, and the model has {self._model.layers} layers",
                "target_layer",
            )
        return Steerer(self._vectors(name), layer, options.pattern_strengths or {})

    def _read(self, name: str) -> Vectors:
        param = "steering_dataset"
        if name not in self._datasets:
            raise InvalidRequest(f"{param}: {name!r:.200} is not in the setting {param}s", param)
        try:
            return read_vectors(self._datasets[name], self._model.width, self._prompts.piece)
        except Exception as error:  # the hub's errors have no one base
            raise InvalidRequest(
                f"{param}: {name!r} cannot be used: {error!s:.300}", param
            ) from None


def check(plan: Plan | None, sampling: SamplingParams, capabilities: Capabilities) -> None:
    """Refuse a backend that lacks what the plan will ask of it."""
    if isinstance(plan, Paths):
        if plan.k > capabilities.max_top_logprobs:
            raise InvalidRequest(f"k is limited to {capabilities.max_top_logprobs}", "k")
        capabilities.check_sampling(plan.probe(sampling))
        capabilities.check_sampling(plan.follow(sampling))
    if isinstance(plan, Thinking) and plan.steerer and not capabilities.steers:
        raise InvalidRequest("it cannot apply a steering_dataset", "steering_dataset")
