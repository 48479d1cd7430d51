"""Translates our sampling options into vLLM's, and its tables of logprobs into our tokens."""

import hashlib
import math

import numpy as np
from vllm import SamplingParams as VllmSamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from deployments.backends.base import (
    NOT_FINITE,
    Generation,
    Prefill,
    Result,
    Sample,
    SampleError,
    SamplingParams,
    Scoring,
    Token,
)
from deployments.backends.vllm.private_api.outputs import Routes, Table
from deployments.backends.vllm.private_api.worker import TEMPERED, WANTS_MASK


def sampling_params(task: Generation, sample: Sample) -> VllmSamplingParams:
    sampling = task.sampling
    count = len(sample.token_ids)
    grammar = sampling.grammar
    return VllmSamplingParams(
        max_tokens=sampling.max_tokens - count,
        min_tokens=max(0, sampling.min_tokens - count),
        ignore_eos=True,
        stop_token_ids=sorted(sampling.end_token_ids),
        logit_bias=dict(sampling.logit_bias) or None,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        temperature=sampling.temperature,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=_seed(sample.seed, count) if sampling.seeded else None,
        structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
        logprobs=_entries_asked(sampling),
        extra_args={WANTS_MASK: True} if sampling.mask and sampling.temperature else None,
        routed_experts_prompt_start=0 if sampling.routed_experts else len(task.prompt) + count,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,  # The tokens come through a `Reader`.
    )


def scoring_params(task: Scoring) -> VllmSamplingParams:
    return VllmSamplingParams(
        max_tokens=1, temperature=0, prompt_logprobs=task.top_logprobs, detokenize=False
    )


def _seed(seed: int, offset: int) -> int:
    """A continuation needs a seed of its own, or it would replay the noise that was used."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=7).digest())


class Reader:
    """Owns how far one request has come. See `outputs.Reader`."""

    def __init__(self, id: int, prompt_length: int, stats: dict[str, int]) -> None:
        self.routes: list[Routes] = []
        self.masks: list[list[int]] = []
        self.ended = False
        self._id = id
        self._prompt_length = prompt_length
        self._stats = stats
        self._prefill: Prefill | None = None  # until the first token carries it

    def begin(self, prefill: Prefill) -> None:
        self._prefill = prefill
        self._stats["prompt_tokens"] += self._prompt_length
        self._stats["cached_tokens"] += prefill.cached_tokens
        self._stats["computed_tokens"] += self._prompt_length - prefill.cached_tokens

    def read_prompt(self, table: Table) -> list[Result]:
        return []

    def read(self, token_ids: list[int], table: Table, row: int) -> list[Result]:
        return []

    def _failure(self, message: str) -> SampleError:
        self.ended = True
        return SampleError(self._id, message)


class ScoreReader(Reader):
    def __init__(self, task: Scoring, stats: dict[str, int]) -> None:
        super().__init__(task.id, len(task.token_ids), stats)
        self._task = task

    def read_prompt(self, table: Table) -> list[Result]:
        task = self._task
        results: list[Result] = []
        for at in range(task.start, len(task.token_ids)):
            token = Token(task.id, task.token_ids[at], table.chosen[at - 1])
            if not math.isfinite(token.logprob):
                return [*results, self._failure(NOT_FINITE)]
            if task.top_logprobs:
                entries = _entries(table, at - 1, task.top_logprobs)
                _add_top(token, entries, task.top_logprobs, int(table.ranks[at - 1]))
            if at == len(task.token_ids) - 1:
                token.finish = "length"
            results.append(token)
        self.ended = True
        return results


class SampleReader(Reader):
    def __init__(
        self, task: Generation, sample: Sample, processed: bool, stats: dict[str, int]
    ) -> None:
        """`processed` says whether vLLM's logprobs are those of the distribution it draws from."""
        super().__init__(sample.id, len(task.prompt) + len(sample.token_ids), stats)
        self._sampling = task.sampling
        self._processed = processed
        self._temperature = task.sampling.divisor
        self._entries = _entries_asked(task.sampling)
        self._count = len(sample.token_ids)
        self._routes_due = self._prompt_length

    def read(self, token_ids: list[int], table: Table, row: int) -> list[Result]:
        sampling = self._sampling
        if not self._prefill:  # The first token comes from the prompt's computation.
            self._stats["computed_tokens"] += len(token_ids)
        results: list[Result] = []
        for at, token_id in enumerate(token_ids):
            if self.ended:
                break
            token = Token(self._id, token_id, table.chosen[row + at])
            if not math.isfinite(token.logprob):
                return [*results, self._failure(NOT_FINITE)]
            self._count += 1
            token.finish = sampling.finish(token_id, self._count)
            token.temperature = self._temperature
            if self._prefill:
                token.prefill = self._prefill
                self._prefill = None
            if self._entries:
                self._add_entries(token, table, row + at)
            if sampling.mask:
                token.mask = self.masks[at] if sampling.temperature else [token_id]
            if sampling.routed_experts:
                if sum(map(len, self.routes)) < self._routes_due:
                    return [*results, self._failure("vLLM gave a token without its routed experts")]
                token.routed_experts = self._take_routes()
            self.ended = token.finish is not None
            results.append(token)
        if not sampling.routed_experts:  # vLLM records them for every request.
            self.routes.clear()
        return results

    def _add_entries(self, token: Token, table: Table, row: int) -> None:
        entries = _entries(table, row, self._entries)
        tempered = entries.pop(TEMPERED, None)
        if self._sampling.top_logprobs:
            _add_top(token, entries, self._sampling.top_logprobs, int(table.ranks[row]))
        if not self._sampling.is_tempered:
            token.note_tempered(tempered, certain=self._processed and token.logprob == 0)

    def _take_routes(self) -> Routes:
        rows: Routes = np.concatenate(self.routes)
        taken = rows[: self._routes_due]
        self.routes = [rows[self._routes_due :]]
        self._routes_due = 1
        return taken


def _entries_asked(sampling: SamplingParams) -> int:
    """How many logprobs a token needs besides its own. One of them is `TEMPERED`."""
    return sampling.top_logprobs + 1 if sampling.top_logprobs or not sampling.is_tempered else 0


def _entries(table: Table, row: int, count: int) -> dict[int, float]:
    """A row is as wide as the step's widest request has asked for."""
    token_ids = table.token_ids[row, : count + 1].tolist()
    return dict(zip(token_ids, table.logprobs[row, : count + 1].tolist(), strict=True))


def _add_top(token: Token, entries: dict[int, float], top: int, rank: int) -> None:
    possible = [entry for entry in entries.items() if entry[1] > -math.inf]
    possible = sorted(possible, key=lambda entry: -entry[1])[:top]
    token.top_token_ids = [token_id for token_id, _ in possible]
    token.top_logprobs = [logprob for _, logprob in possible]
    # vLLM's rank counts the tokens that tie with this one, which would not fit the list.
    ahead = sum(logprob > token.logprob for logprob in token.top_logprobs)
    token.rank = ahead + 1 if ahead < top else rank
