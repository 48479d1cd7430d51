"""The parts of a reply that OpenAI's, vLLM's and the other protocols shape alike."""

from collections.abc import Iterator
from typing import NamedTuple

from deployments.ingress.common.call import SamplingCall
from deployments.ingress.responses import Json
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


def prompt_logprobs(call: SamplingCall, index: int) -> list[Json | None]:
    def entry(one: Candidate) -> Json:
        text = call.vocabulary.token_text(one.token_id)
        return {"logprob": one.logprob, "rank": one.rank, "decoded_token": text}

    tables = (position.candidates for position in prompt_positions(call, index))
    return [None, *({str(one.token_id): entry(one) for one in table} for table in tables)]


def version_spans(rollout: Rollout, earlier: list[Json] | None = None) -> list[Json]:
    """Which version sampled which tokens. `earlier` has the spans of a choice's parts so far."""
    spans = earlier or []
    for span in rollout.weight_versions:
        if spans and spans[-1]["version"] == str(span.version):
            spans[-1]["end"] = span.end
        else:
            spans.append({"version": str(span.version), "start": span.start, "end": span.end})
    return spans
