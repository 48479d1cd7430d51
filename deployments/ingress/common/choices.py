"""The parts of a reply that OpenAI's, vLLM's and the other protocols shape alike."""

from collections.abc import Iterator
from typing import NamedTuple

from deployments.ingress.common.call import SamplingCall
from deployments.ingress.responses import Json
from deployments.vocabulary import Vocabulary
from rollgraph.types import Rollout, Score


class Candidate(NamedTuple):
    token_id: int
    logprob: float
    rank: int | None


class Position(NamedTuple):
    """A token, and the likeliest tokens at its place."""

    token: Candidate
    top: list[Candidate]

    @property
    def candidates(self) -> list[Candidate]:
        """The token first, as vLLM's clients rely on."""
        return [self.token, *(one for one in self.top if one.token_id != self.token.token_id)]


def positions(token_ids: list[int], result: Rollout | Score, top: int) -> Iterator[Position]:
    ids, logprobs, ranks = result.top_token_ids, result.top_logprobs, result.ranks
    for i, token_id in enumerate(token_ids):
        pairs = zip(ids[i][:top], logprobs[i], strict=False) if ids and logprobs else ()
        likeliest = [Candidate(*pair, rank) for rank, pair in enumerate(pairs, 1)]
        token = Candidate(token_id, result.logprobs[i], ranks[i] if ranks else None)
        yield Position(token, likeliest)


def prompt_positions(call: SamplingCall, index: int) -> Iterator[Position]:
    """From the prompt's second token on."""
    return positions(call.prompts[index][1:], call.scores[index], call.extras.prompt_logprobs or 0)


def prompt_logprobs(call: SamplingCall, index: int, vocabulary: Vocabulary) -> list[Json | None]:
    def entry(one: Candidate) -> Json:
        text = vocabulary.token_text(one.token_id)
        return {"logprob": one.logprob, "rank": one.rank, "decoded_token": text}

    tables = (position.candidates for position in prompt_positions(call, index))
    return [None, *({str(one.token_id): entry(one) for one in table} for table in tables)]


class ChoiceTotals:
    """Owns a reply's token count and each choice's version spans. A choice may come in parts."""

    def __init__(self, call: SamplingCall) -> None:
        self._call = call
        self._spans: dict[int, list[Json]] = {}
        self._tokens = 0

    def is_new(self, index: int) -> bool:
        return index not in self._spans

    def choice(self, index: int, rollout: Rollout) -> Json:
        spans = self._spans.setdefault(index, [])
        options = self._call.options
        for span in rollout.weight_versions:
            if spans and spans[-1]["version"] == str(span.version):
                spans[-1]["end"] = span.end
            else:
                spans.append({"version": str(span.version), "start": span.start, "end": span.end})
        self._tokens += len(rollout.token_ids)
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
        if rollout.error:
            choice["error"] = rollout.error
        return choice

    def usage(self) -> Json:
        prompt, completion = sum(map(len, self._call.prompts.values())), self._tokens
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}
