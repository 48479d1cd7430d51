"""`cot_decoding`: follow each of the k likeliest first tokens, and keep the surest path."""

import math
import random
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace

from deployments.backends.base import SamplingParams, Token
from deployments.backends.capabilities import Capabilities
from deployments.decoders.driver import DecoderState, DrivenDecoder, Feed
from deployments.detokenizer import Detokenizer
from deployments.protocol import TextRules
from rollgraph.errors import InvalidRequest


@dataclass(frozen=True)
class CotDecoder(DrivenDecoder):
    """With `aggregate`, paths that have the same text add up their confidence."""

    k: int
    aggregate: bool
    rules: TextRules

    def check(self, capabilities: Capabilities, sampling: SamplingParams) -> None:
        if self.k > capabilities.max_top_logprobs:
            raise InvalidRequest(f"k is limited to {capabilities.max_top_logprobs}", "k")
        capabilities.check_sampling(self.probe(sampling))
        capabilities.check_sampling(self.follow(sampling))

    def probe(self, sampling: SamplingParams) -> SamplingParams:
        """How to ask for the k likeliest first tokens."""
        return replace(
            sampling,
            max_tokens=1,
            min_tokens=min(1, sampling.min_tokens),
            temperature=0,
            top_logprobs=self.k,
            mask=False,
        )

    def follow(self, sampling: SamplingParams) -> SamplingParams:
        """How to sample a path. Its confidence needs the two likeliest tokens at each place."""
        return replace(sampling, top_logprobs=max(2, sampling.top_logprobs))

    def begin(self, state: DecoderState) -> Feed:
        """Nothing is delivered before the end, so a sample that is moved starts again."""
        return _Search(self, state).feed


@dataclass
class _Path:
    text: Detokenizer
    tokens: list[Token] = field(default_factory=list)
    ended: bool = False

    def add(self, token: Token, min_tokens: int) -> None:
        self.tokens.append(token)
        may_stop = len(self.tokens) > min_tokens
        stopped = token.finish == "stop" or self.text.add(token.token_id, may_stop) is not None
        self.ended = stopped or bool(token.finish)

    @property
    def confidence(self) -> float:
        tops = ([*(token.top_logprobs or ()), -math.inf] for token in self.tokens[1:])
        return statistics.fmean([math.exp(top[0]) - math.exp(top[1]) for top in tops] or [0])


class _Search:
    """Owns the paths of one sample, until it chooses one."""

    def __init__(self, decoder: CotDecoder, state: DecoderState) -> None:
        self._decoder = decoder
        self._state = state
        self._sampling = state.task.sampling
        self._paths: list[_Path] = []
        self._by_branch: dict[int, _Path] = {}
        state.go_on([(state.sample.seed, [])], decoder.probe(self._sampling))

    def feed(self, token: Token) -> None:
        if not self._paths:
            self._branch(token.top_token_ids or [])
        else:
            path = self._by_branch[token.id]
            path.add(token, self._sampling.min_tokens)
            if path.ended:
                self._state.cancel({token.id})
        if not self._state.branches:
            self._choose()

    def _branch(self, firsts: list[int]) -> None:
        state = self._state
        seeds = random.Random(state.sample.seed)
        for token_id in firsts:
            path = _Path(Detokenizer(state.tokenizer, state.task.prompt, self._decoder.rules))
            path.add(state.forced(token_id, 1), self._sampling.min_tokens)
            self._paths.append(path)
        going = [path for path in self._paths if not path.ended]
        starts = [(seeds.getrandbits(64), [path.tokens[0].token_id]) for path in going]
        branches = state.go_on(starts, self._decoder.follow(self._sampling))
        self._by_branch = dict(zip(branches, going, strict=True))

    def _choose(self) -> None:
        alike: dict[object, list[_Path]] = defaultdict(list)
        for number, path in enumerate(self._paths):
            alike["".join(path.text.take()) if self._decoder.aggregate else number].append(path)
        best = max(alike.values(), key=lambda paths: sum(path.confidence for path in paths))
        tokens = max(best, key=lambda path: path.confidence).tokens
        tokens[0].confidence = sum(path.confidence for path in best)
        for token in tokens:
            if (top := self._sampling.top_logprobs) and token.top_token_ids and token.top_logprobs:
                del token.top_token_ids[top:], token.top_logprobs[top:]
            else:
                token.top_token_ids = token.top_logprobs = token.rank = None
            self._state.emit(token)
