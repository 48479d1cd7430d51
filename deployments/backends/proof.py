"""What an engine must show before its results are used. No list of families could be as current."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass

from tokenizers import Tokenizer

from deployments.backends.base import (
    Backend,
    EngineSpec,
    Generation,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
    Stepper,
    Task,
    Token,
)
from rollgraph.process import progress
from rollgraph.protocol.options import DEFAULT_POLICY
from weights.adapter import Adapter, VersionKey
from weights.model.info import ModelInfo, SetupError

BASE = VersionKey(DEFAULT_POLICY, 0)
FIRST_ID = 1 << 60  # above any id that the router gives
PROMPT_TOKENS = 40  # more than a block of any engine's prefix cache
NEW_TOKENS = 4
FLOAT32_GAP = 2e-3  # the mean difference of logprobs that rounding can explain
ROUNDED_GAP = 0.3  # the same in 16 bits, or with quantized weights
# A near tie between two experts can go either way, even in float32. So there is a second try.
TEXTS = (
    "The river runs past the old mill, and then it turns east toward the sea. In spring, when the "
    "snow melts in the hills, the water rises and covers the lower fields. The farmers know this "
    "well, and so they wait until May before they plant anything there.",
    "To add two fractions, first give them the same denominator. Then add the numerators, and keep "
    "the denominator as it is. For example, one half plus one third is three sixths plus two "
    "sixths, and that makes five sixths. Always check whether the result can be reduced.",
)

Plain = Callable[[list[int], int], list[float]]
"""The logprobs of a sequence's tokens from a position on, by one forward pass with no cache."""


class Unproven(SetupError):
    """An engine has not shown that it computes what it was given."""


class Unapplied(Exception):
    """An engine has loaded only a part of an adapter."""


@dataclass(frozen=True)
class _Sampled:
    token_ids: list[int]  # the prompt's, and then the sampled ones
    logprobs: list[float]


def start(
    create: Callable[[EngineSpec], Backend], spec: EngineSpec, name: str, exact: bool
) -> Backend:
    """A new engine that has passed the probe. `exact` is false for a quantized one and its like."""
    backend = create(spec)
    try:
        probe(backend, spec.model, exact and backend.dtype == "float32")
    except Exception as error:
        backend.close()
        raise refusal(name, spec.model, str(error) or repr(error)) from error
    return backend


def refusal(name: str, model: ModelInfo, cause: str) -> Unproven:
    """For a backend that cannot serve a model. It names the one that would."""
    other = "vllm" if name == "torch" or model.remote_model else "torch"
    advice = "" if other == name else f". Try backend: {other}"
    return Unproven(
        f"the {name} backend cannot serve this {model.family} model: {cause.rstrip('.')}{advice}"
    )


def probe(engine: Stepper, model: ModelInfo, exact: bool, plain: Plain | None = None) -> None:
    """Raise unless the engine's batched, cached path agrees with a plain forward pass.

    By default that is the engine's own pass over a whole sequence, alone and with no cached prefix.
    """
    progress.say("checking the logprobs of its first steps")
    run = _Probe(engine, model)
    for text in TEXTS:
        gaps = []
        for one in run.sample(text):
            start = len(one.token_ids) - len(one.logprobs)
            expected = (plain or run.score)(one.token_ids, start)
            gaps += [abs(a - b) for a, b in zip(one.logprobs, expected, strict=True)]
        if (gap := statistics.fmean(gaps)) <= (FLOAT32_GAP if exact else ROUNDED_GAP):
            return
    raise Unproven(f"its logprobs are {gap:.3g} from those of a plain forward pass")


def require_applied(adapter: Adapter, applied: Set[str]) -> None:
    """Raise unless an engine's `load_adapter` has answered with every module of the adapter."""
    if dropped := sorted(adapter.keys() - applied):
        raise Unapplied(
            f"the engine did not apply {len(dropped)} of the adapter's {len(adapter)} modules, "
            f"such as {dropped[0]}. The torch backend adapts every kind of module"
        )


class _Probe:
    """Runs a few short tasks through an engine that has no others."""

    def __init__(self, engine: Stepper, model: ModelInfo) -> None:
        self._engine = engine
        self._model = model
        self._next_id = FIRST_ID

    def sample(self, text: str) -> list[_Sampled]:
        """Prompts of unlike lengths in one batch, and then a turn that goes on from one of them."""
        tokenizer = Tokenizer.from_str(self._model.tokenizer_json)
        count = max(1, min(NEW_TOKENS, self._model.max_model_len // 4))
        room = max(1, min(PROMPT_TOKENS, self._model.max_model_len - 2 * count - 1))
        encoded = tokenizer.encode(text).ids[:room]
        prompt = [token % self._model.vocab_size for token in encoded]
        first = self._generate([prompt, prompt[: len(prompt) // 3 + 1]], count)
        return first + self._generate([first[0].token_ids], count)

    def score(self, token_ids: list[int], start: int) -> list[float]:
        id = self._new_id()
        tokens = self._run([Scoring(BASE, token_ids, id, start, salt=f"probe {id}")])
        return [token.logprob for token in tokens[id]]

    def _generate(self, prompts: list[list[int]], count: int) -> list[_Sampled]:
        sampling = SamplingParams(max_tokens=count, seeded=True)
        tasks = [
            Generation(BASE, prompt, sampling, [Sample(self._new_id(), seed)], salt="probe")
            for seed, prompt in enumerate(prompts)
        ]
        tokens = self._run([*tasks])
        return [
            _Sampled(
                task.prompt + [token.token_id for token in tokens[id]],
                [token.logprob for token in tokens[id]],
            )
            for task in tasks
            for id in task.ids
        ]

    def _run(self, tasks: list[Task]) -> dict[int, list[Token]]:
        tokens: dict[int, list[Token]] = defaultdict(list)
        unfinished = {id for task in tasks for id in task.ids}
        for task in tasks:
            self._engine.add(task)
        while unfinished:
            for result in self._engine.step():
                if isinstance(result, SampleError):
                    raise Unproven(f"it failed to sample: {result.message}")
                tokens[result.id].append(result)
                if result.finish:
                    unfinished.discard(result.id)
        return tokens

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id
