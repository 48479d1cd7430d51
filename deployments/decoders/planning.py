"""Turns a request's decoder options into token ids and limits, on the router."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from deployments.backends.base import SamplingParams
from deployments.decoders.cot import CotDecoder
from deployments.decoders.datasets import read_vectors
from deployments.decoders.steering import Steerer, Vectors
from deployments.decoders.thinking import ThinkingDecoder
from deployments.protocol import Decoder, TextRules
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.decoding import DecoderOptions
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
    """Owns the steering data sets of one model, which it reads when a request first names them."""

    def __init__(
        self,
        model: ModelInfo,
        datasets: dict[str, str],
        encode: Callable[[str], list[int]],
        decode: Callable[[list[int]], str],
    ) -> None:
        """`datasets` gives each name's source. `encode` is for text that follows other tokens."""
        self._model = model
        self._datasets = datasets
        self._encode = encode
        self._decode = decode
        self._vectors = functools.cache(self._read)

    def plan(
        self, options: Options, given: Input, prompt: list[int], sampling: SamplingParams
    ) -> tuple[Options, SamplingParams, Decoder | None]:
        """The options that it returns hold what the prompt decided, for a continuation."""
        if options.dynamic_temperature:
            temperature = _dynamic_temperature(options.temperature, prompt)
            settled = {"temperature": temperature, "dynamic_temperature": False}
            options = options.model_copy(update=settled)
            sampling = replace(sampling, temperature=temperature)
        if not options.decoding:
            return options, sampling, None
        own = DecoderOptions.model_validate(options.model_extra)
        if options.decoding == "cot_decoding":
            rules = TextRules(options.stop, options.skip_special_tokens)
            aggregate = own.aggregate_paths is not False
            return options, sampling, CotDecoder(own.k or 10, aggregate, rules)
        if options.decoding == "entropy_decoding":
            if sampling.logprobs_mode == "temperature":
                name = "logprobs_mode"
                raise InvalidRequest(f"{name}: each draw has a temperature of its own", name)
            return options, replace(sampling, clarifier=self._clarifier(own)), None
        if options.decoding == "autothink" and not own.complexity:
            own.complexity = "HIGH" if _is_hard(self._question(given)) else "LOW"
            options = options.model_copy(update={"complexity": own.complexity})
        return options, sampling, self._thinking(own, prompt, sampling)

    def _question(self, given: Any) -> str:
        """A chat's last user message, or all of another prompt."""
        if isinstance(given, str):
            return given
        if not isinstance(given[0], dict):
            return self._decode(given)
        content = next((m["content"] for m in given[::-1] if m["role"] == "user"), "")
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        return "\n".join(text for text in texts if text and isinstance(text, str))

    def _clarifier(self, options: DecoderOptions) -> int:
        for text in [options.clarifying_token] if options.clarifying_token else CLARIFIERS:
            if len(ids := self._encode(text)) == 1:
                return ids[0]
        raise InvalidRequest("clarifying_token: must be one token", "clarifying_token")

    def _thinking(
        self, options: DecoderOptions, prompt: list[int], sampling: SamplingParams
    ) -> ThinkingDecoder:
        phrases = PHRASES
        if options.complexity:
            least, most = BUDGETS[options.complexity]
            thoughts = 64
            phrases = PHRASES + MORE_PHRASES
        else:
            percent, thoughts = EFFORTS[options.reasoning_effort or "low"]
            least = sampling.max_tokens // 10
            most = sampling.max_tokens * percent // 100
        # A limit that was asked for overrules the other's default.
        asked_least = options.min_thinking_tokens
        asked_most = options.max_thinking_tokens
        most = max(most, asked_least or 0) if asked_most is None else asked_most
        least = min(least, most) if asked_least is None else asked_least
        if least > most:
            name = "min_thinking_tokens"
            raise InvalidRequest(f"{name}: must not exceed max_thinking_tokens", name)
        start = options.start_think_token or "<think>"
        opened = self._decode(prompt[-len(start) - 8 :]).rstrip().endswith(start)
        return ThinkingDecoder(
            opening=self._encode(("" if opened else f"{start}\n") + (options.prefill or "")),
            closing=self._encode(options.end_think_token or "</think>"),
            phrases=[self._encode(phrase) for phrase in options.thought_switch_tokens or phrases],
            min_tokens=least,
            max_tokens=most,
            max_thoughts=thoughts if options.max_thoughts is None else options.max_thoughts,
            steerer=self._steerer(options) if options.complexity else None,
        )

    def _steerer(self, options: DecoderOptions) -> Steerer | None:
        name = options.steering_dataset
        if name is None:
            name = next(iter(self._datasets), "")
        if not name:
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
            return read_vectors(self._datasets[name], self._model.width, self._encode)
        except Exception as error:  # the hub's errors have no one base
            raise InvalidRequest(
                f"{param}: {name!r} cannot be used: {error!s:.300}", param
            ) from None


def _is_hard(question: str) -> bool:
    text = question.lower()
    words = sum(word in text for word in HARD_WORDS)
    return min(len(text) / 100, 2) * min(words / 3, 1.5) > 1


def _dynamic_temperature(temperature: float, prompt: list[int]) -> float:
    """Warmer for a long and varied prompt."""
    shares = [count / len(prompt) for count in Counter(prompt).values()]
    variety = -sum(share * math.log(share) for share in shares)
    factor = min(max(len(prompt) / 100, 0.5), 2) * min(max(variety / 4, 0.5), 1.5)
    return min(max(temperature * factor, 0.1), 2)
