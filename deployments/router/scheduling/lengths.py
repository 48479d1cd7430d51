"""How long a prompt's rollouts are likely to be, from those of it that have ended."""

import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from cachetools import FIFOCache

from deployments.router.request import GenerateSpec, Request, SampleState

MAX_PROMPTS = 1 << 17
MEMORY = 8  # rollouts, of a prompt's running mean
OUTLIVING = 1.3  # lengths have a long tail: what is still going is taken to reach this multiple


class _Mean(NamedTuple):
    length: float = 0
    rollouts: int = 0

    def including(self, length: int, memory: int) -> "_Mean":
        rollouts = min(self.rollouts + 1, memory)
        return _Mean(self.length + (length - self.length) / rollouts, rollouts)


class LengthPredictor:
    """Owns a mean length for each prompt. Siblings and earlier calls count, under any version."""

    def __init__(self) -> None:
        self._means: FIFOCache[int, _Mean] = FIFOCache(MAX_PROMPTS)
        self._overall = _Mean()

    def note(self, request: Request, length: int) -> None:
        if _can_end_early(request):
            key = request.spec.prompt_key
            self._means[key] = self._means.get(key, _Mean()).including(length, MEMORY)
            self._overall = self._overall.including(length, 1000)

    def knows(self, request: Request) -> bool:
        return self._known(request) is not None

    def at_worst(self, request: Request) -> float:
        """For ordering: a prompt of which nothing has ended may be as long as its budget."""
        known = self._known(request)
        return _budget(request) if known is None else known

    def expected(self, request: Request) -> float:
        if (known := self._known(request)) is not None:
            return known
        worst = _budget(request)
        probed = len(request.samples[0].rollout.token_ids)  # and the probe is still going
        return min(worst, (self._overall.length or worst / 4) + probed * OUTLIVING)

    def left(self, samples: Iterable[SampleState], caution: float = 0) -> dict[SampleState, float]:
        """The tokens that each sample may yet sample. `caution` widens the forecast."""
        left = {}
        for request, siblings in itertools.groupby(samples, attrgetter("request")):
            # The fewer of its samples have ended, the further off the group's typical length is.
            going = request.unfinished / len(request.samples) if len(request.samples) > 1 else 0
            growth = (OUTLIVING + (2 - OUTLIVING) * going) * (1 + caution)
            expected, budget = self.expected(request) * (1 + caution), _budget(request)
            for sample in siblings:
                done = len(sample.rollout.token_ids)
                left[sample] = max(0, min(max(expected, done * growth), budget) - done)
        return left

    def _known(self, request: Request) -> float | None:
        if not _can_end_early(request):
            return _budget(request)
        mean = self._means.get(request.spec.prompt_key)
        return min(_budget(request), mean.length) if mean else None


def _budget(request: Request) -> int:
    return request.spec.sampling.max_tokens if isinstance(request.spec, GenerateSpec) else 0


def _can_end_early(request: Request) -> bool:
    spec = request.spec
    return isinstance(spec, GenerateSpec) and bool(spec.sampling.end_token_ids or spec.options.stop)
