"""Throughput and queue over time. Samples touch, except where no router ran."""

from dataclasses import replace

from deployments.router.history.shelves import Shelf, Shelves
from rollgraph.protocol.history import LoadSample

FINE_S, FINE_SAMPLES = 2.0, 900
COARSE_S, COARSE_SAMPLES = 60.0, 3 * 24 * 60
GAP_S = 30.0  # A router that looked at nothing for this long was as good as down.


class LoadSeries:
    """Owns the recent samples, and the coarse ones into which they are merged as they fall off."""

    def __init__(self, shelves: Shelves) -> None:
        self._fine = shelves.add("load", LoadSample, FINE_SAMPLES)
        self._coarse = shelves.add("earlier load", LoadSample, COARSE_SAMPLES)
        self._open: LoadSample | None = None  # the one that is still growing
        self._open_coarse: LoadSample | None = None
        self._noted_at: float | None = None
        self._tokens = 0

    def note(self, now: float, tokens: int, queued: int, running: int) -> bool:
        """Called regularly, with the count of all tokens so far. Returns whether there is work."""
        began, self._noted_at = self._noted_at, now
        gained, self._tokens = tokens - self._tokens, tokens
        if began is None or not 0 < now - began < GAP_S:
            return False
        part = LoadSample(
            at=began, seconds=now - began, tokens=gained, queued=queued, running=running
        )
        self._open = _joined(self._open, part, FINE_S)
        if fallen := _put(self._fine, self._open):
            self._open_coarse = _joined(self._open_coarse, fallen, COARSE_S)
            _put(self._coarse, self._open_coarse)
        return not _is_idle(part)

    def since(self, since: float) -> list[LoadSample]:
        return self._coarse.changed_since(since) + self._fine.changed_since(since)


def _joined(last: LoadSample | None, part: LoadSample, period_s: float) -> LoadSample:
    """`last` with `part` added to it, or else `part`. An idle time of any length is one sample."""
    if last is None or abs(last.at + last.seconds - part.at) > 1e-3:
        return part
    seconds = part.at + part.seconds - last.at
    is_full = last.seconds + part.seconds / 2 > period_s  # Parts are never exactly even.
    if is_full and not (_is_idle(last) and _is_idle(part)):
        return part
    return replace(
        last,
        seconds=seconds,
        tokens=last.tokens + part.tokens,
        queued=max(last.queued, part.queued),
        running=max(last.running, part.running),
    )


def _put(shelf: Shelf[LoadSample], sample: LoadSample) -> LoadSample | None:
    return shelf.put(repr(sample.at), sample, changed_at=sample.at + sample.seconds)


def _is_idle(sample: LoadSample) -> bool:
    return not (sample.tokens or sample.queued or sample.running)
