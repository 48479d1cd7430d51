"""A call's timeline: what each replica did for it and when, in a bounded number of bars."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from deployments.router.scheduling.timekeeper import Outage
from deployments.router.stopwatch import Stint, Stopwatch
from rollgraph.protocol.summary import Activity, ActivityKind

MAX_BARS = 512
MIN_BARS_IN_A_ROW = 2  # of one kind on one replica, however many replicas there are

_Row = tuple[str | None, ActivityKind]  # a replica, and what it did
_Bar = tuple[float, float, int]  # a start, an end, and how many rollouts


def timeline(
    stopwatches: Iterable[Stopwatch], outages: Iterable[Outage], origin: float
) -> list[Activity]:
    """In the order of their starts, which count from `origin`."""
    rows: dict[_Row, list[_Bar]] = defaultdict(list)
    for stopwatch in stopwatches:
        if stints := stopwatch.stints:
            rows[None, "queue"].append(_wait(stopwatch))
        for stint in stints:
            for kind, start, end in _phases(stint):
                if end > start:
                    rows[stint.replica, kind].append((start, end, stint.rollouts))
    for replica, outage_kind, start, end in outages:
        rows[replica, outage_kind].append((max(start, origin), end, 0))
    if sum(map(len, rows.values())) > MAX_BARS:
        most = max(MIN_BARS_IN_A_ROW, MAX_BARS // len(rows))
        rows = {row: _merged(bars, most) for row, bars in rows.items()}
    activities = [
        Activity(replica, kind, start - origin, end - origin, rollouts)
        for (replica, kind), bars in rows.items()
        for start, end, rollouts in bars
    ]
    return sorted(activities, key=lambda activity: activity.start_s)


def _wait(stopwatch: Stopwatch) -> _Bar:
    """Until all of a request's samples had first been placed."""
    placed = 0
    for stint in stopwatch.stints:
        placed += stint.rollouts
        if placed >= stopwatch.rollouts:
            break
    return stopwatch.submitted_at, stint.placed_at, stopwatch.rollouts


def _phases(stint: Stint) -> Iterator[tuple[ActivityKind, float, float]]:
    weights_s, prefill_s, _ = stint.start or (0.0, 0.0, None)
    loaded_at = min(stint.placed_at + weights_s, stint.ended_at)
    yield "weights", stint.placed_at, loaded_at
    if (first_token_at := stint.first_token_at) is None:
        yield "queue", loaded_at, stint.ended_at
        return
    began_at = max(loaded_at, first_token_at - prefill_s)
    yield "queue", loaded_at, began_at
    yield "prefill", began_at, first_token_at
    yield "decode", first_token_at, stint.ended_at


def _merged(bars: list[_Bar], most: int) -> list[_Bar]:
    """Joins neighbours, but not across the widest gaps: those show when the replica was idle."""
    bars = sorted(bars)
    reach = list(itertools.accumulate((end for _, end, _ in bars), max))
    cuts = heapq.nlargest(most - 1, range(1, len(bars)), lambda at: bars[at][0] - reach[at - 1])
    runs = [bars[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), len(bars)])]
    return [(run[0][0], max(bar[1] for bar in run), sum(bar[2] for bar in run)) for run in runs]
