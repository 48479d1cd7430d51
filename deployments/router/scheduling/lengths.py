"""How long a prompt's rollouts are likely to be, from those of it that have ended."""

from collections import OrderedDict

from deployments.router.request import Request, SampleState

MAX_PROMPTS = 1 << 17
MEMORY = 8  # rollouts, of a prompt's running mean
OUTLIVING = 1.3  # lengths have a long tail: what is still going is taken to reach this multiple


class LengthPredictor:
    """Siblings and earlier calls count alike, under any version."""

    def __init__(self) -> None:
        self._means: OrderedDict[int, tuple[float, int]] = OrderedDict()  # and their counts
        self._overall = 0.0, 0

    def note(self, request: Request, length: int) -> None:
        if request.can_end_early:
            self._means[request.key] = _averaged(
                self._means.pop(request.key, (0, 0)), length, MEMORY
            )
            self._overall = _averaged(self._overall, length, 1000)
            if len(self._means) > MAX_PROMPTS:
                self._means.popitem(last=False)

    def knows(self, request: Request) -> bool:
        return request.key in self._means or not request.can_end_early

    def at_worst(self, request: Request) -> float:
        """For ordering: a prompt of which nothing has ended may be as long as its budget."""
        most = request.sampling.max_tokens if request.sampling else 0
        return (
            min(most, self._means.get(request.key, (most, 0))[0]) if request.can_end_early else most
        )

    def expected(self, request: Request) -> float:
        worst = self.at_worst(request)
        if self.knows(request):
            return worst
        scouted = len(request.samples[0].rollout.token_ids)  # and it is still going
        return min(worst, (self._overall[0] or worst / 4) + scouted * OUTLIVING)

    def left(self, sample: SampleState, caution: float = 0) -> float:
        """The tokens that a sample may yet sample. `caution` widens the forecast."""
        request, done = sample.request, len(sample.rollout.token_ids)
        # The fewer of its siblings have ended, the further off the group's typical length is.
        going = request.unfinished / len(request.samples) if len(request.samples) > 1 else 0
        forecast = max(self.expected(request), done * (OUTLIVING + (2 - OUTLIVING) * going))
        return (
            min(forecast * (1 + caution), request.sampling.max_tokens) - done
            if request.sampling
            else 0
        )


def _averaged(before: tuple[float, int], value: int, memory: int) -> tuple[float, int]:
    count = min(before[1] + 1, memory)
    return before[0] + (value - before[0]) / count, count
