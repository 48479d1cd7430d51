"""`entropy_decoding`: each draw is set by the model's doubt, and by its last layer's attention."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from deployments.backends.base import SamplingParams
from deployments.backends.pytorch.step import Queries

FLOOR = 1e-10  # inside logarithms
ROWS = 64  # of attention at a time, which bounds the memory
CANDIDATES = 5


@dataclass
class Attention:
    """Sums over the rows of attention that one draw looks at: a prompt's, or the last token's."""

    keys: int  # in the end. Each row counts as this long, with zeros for the keys that it can't see
    entropies: list[Tensor] = field(default_factory=list)  # [heads, rows]
    spread: float = 0
    strength: float = 0

    def add(self, queries: Queries, rows: slice, keys: Tensor) -> None:
        """`keys` is [positions, heads, width], and `rows` are the queries of its last positions."""
        query = queries.values[rows].float().transpose(0, 1) * queries.scale
        keys = keys.float().repeat_interleave(len(query) // keys.shape[1], 1).permute(1, 2, 0)
        places = torch.arange(keys.shape[2], device=keys.device)
        parts = zip(query.split(ROWS, 1), places[-query.shape[1] :].split(ROWS), strict=True)
        for some, at in parts:
            behind = at[:, None] - places
            hidden = (behind < 0) | (behind >= (queries.window or self.keys))
            weights = (some @ keys).masked_fill_(hidden, -math.inf).softmax(-1)
            logs = weights.clamp_min(FLOOR).log()
            self.entropies.append(-(weights * logs).sum(-1) / math.log(2))
            self.spread += float((weights - weights.mean(0)).abs().sum())
            unseen = len(query) * len(at) * (self.keys - len(places))
            self.strength -= float(logs.sum()) + unseen * math.log(FLOOR)

    def statistics(self) -> tuple[float, float, float, float]:
        """The rows' mean entropy and its variance, the heads' agreement, and the interaction."""
        entropies = torch.cat(self.entropies, 1)
        cells, variance = entropies.numel() * self.keys, entropies.var(1, correction=0).mean()
        return float(entropies.mean()), float(variance), self.spread / cells, self.strength / cells


@dataclass(frozen=True)
class Choice:
    sampling: SamplingParams
    only: int | None = None  # the one token that can come
    forced: bool = False
    keeps_likeliest: bool = False  # of CANDIDATES draws


def choose(logits: Tensor, attention: Attention, s: SamplingParams, previous: int) -> Choice:
    probs = logits.softmax(-1)
    bits = -probs.clamp_min(1e-38).log2()
    h = float((probs * bits).sum())
    v = float((probs * (bits - h) ** 2).sum())
    ha, va, agreement, interaction = attention.statistics()
    t, k = s.temperature, s.top_k or len(logits)
    plain = replace(s, temperature=1, top_k=0, top_p=1, min_p=0)
    if not math.isfinite(h + v + ha + va):
        return Choice(plain)  # the draw reports the error
    if h < 0.1 and v < 0.1:
        return Choice(plain, int(logits.argmax()))
    if h > 3 and v < 0.1:
        if previous != s.clarifier:
            return Choice(replace(plain, logprobs_mode="processed"), s.clarifier, forced=True)
        return Choice(replace(s, temperature=min(1.5, t * (1.3 + 0.2 * ha))))
    if h < 5 and v > 5:
        wider = max(5, int(k * (1 + 0.5 * (1 - agreement))))
        return Choice(replace(s, temperature=min(1.5, t * (1.2 + 0.3 * interaction)), top_k=wider))
    if h > 5 and v > 5:
        top_p = max(0.5, s.top_p - 0.2 * ha)
        return Choice(replace(s, temperature=max(2, t * (2 + 0.5 * va)), top_p=top_p))
    adapted = replace(
        s,
        temperature=t * (1 + 0.3 * (h + v) + 0.2 * (ha + va) - 0.2 * agreement),
        top_p=min(max(s.top_p * (1 + 0.1 * va), 0.1), 1),
        top_k=min(max(round(k * (1 + 0.3 * interaction - 0.2 * agreement)), 1), 100),
        min_p=min(max(s.min_p * (1 - 0.5 * (h + v)), 0.01), 0.5),
    )
    return Choice(adapted, keeps_likeliest=True)


def likeliest_of_draws(logprobs: Tensor) -> Tensor:
    """The distribution of the best of CANDIDATES draws. One draw from it has a true logprob."""
    possible = logprobs.isfinite().nonzero()[:, 0]
    probs, order = logprobs[possible].cpu().double().exp().sort(stable=True)
    at_most = probs.cumsum(0) ** CANDIDATES
    own = at_most.diff(prepend=at_most.new_zeros(1)).log().to(logprobs)
    return logprobs.index_put((possible[order.to(possible.device)],), own)
