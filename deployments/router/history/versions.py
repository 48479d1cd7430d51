"""What each version's rollouts were like."""

import math
import time
from collections.abc import Mapping

from deployments.router.history.shelves import Shelves
from rollgraph.protocol.history import VersionStats
from rollgraph.types import Rollout
from weights.adapter import VersionKey
from weights.api import Origin

VERSIONS = 10_000
BASES = 100  # Any caller may sample version 0 of any name, so these have a shelf of their own.


class VersionTable:
    """Owns the figures of each version, which outlive its weights."""

    def __init__(self, shelves: Shelves) -> None:
        self._published = shelves.add("versions", VersionStats, VERSIONS)
        self._bases = shelves.add("bases", VersionStats, BASES)
        self._known: Mapping[VersionKey, Origin] = {}

    def since(self, since: float) -> list[VersionStats]:
        found = self._bases.changed_since(since) + self._published.changed_since(since)
        return sorted(found, key=lambda stats: stats.at)

    def announce(self, origins: Mapping[VersionKey, Origin]) -> list[VersionStats]:
        """Returns those of the stored versions that are new to the history."""
        unknown = origins.keys() - self._known.keys()
        self._known = origins
        new = []
        for key in sorted(unknown, key=lambda key: origins[key].created):
            origin = origins[key]
            stats = self._published.get(str(key))
            if stats and stats.at == origin.created:
                continue
            # Later figures are of rollouts that overtook this news. Earlier ones are of other
            # weights, whose folder was removed so that their number came again.
            if stats is None or stats.at < origin.created:
                stats = _blank(key)
            stats.at = origin.created
            stats.kind = "full" if origin.is_full else "adapter"
            stats.rollback_of = origin.rollback_of
            self._published.put(str(key), stats)
            new.append(stats)
        return new

    def count(self, key: VersionKey, rollouts: list[Rollout]) -> None:
        shelf = self._published if key.number else self._bases
        name = str(key)
        stats = shelf.get(name) or _blank(key)
        for rollout in rollouts:
            _count(stats, rollout)
        shelf.put(name, stats)


def _blank(key: VersionKey) -> VersionStats:
    return VersionStats(
        policy=key.policy,
        version=key.number,
        at=time.time(),
        kind="adapter" if key.number else "base",
    )


def _count(stats: VersionStats, rollout: Rollout) -> None:
    length = len(rollout.token_ids)
    stats.rollouts += 1
    stats.tokens += length
    stats.max_length = max(stats.max_length, length)
    if length and math.isfinite(total := sum(rollout.logprobs)):
        mean = stats.mean_logprob or 0.0
        stats.mean_logprob = mean + (total - mean * length) / stats.tokens
    if rollout.finish_reason == "error":
        stats.failed += 1
    elif rollout.finish_reason in ("abort", "deadline"):
        stats.aborted += 1
    else:
        stats.cut_off += rollout.finish_reason == "length"
        mean = stats.mean_length or 0.0
        stats.mean_length = mean + (length - mean) / (stats.rollouts - stats.failed - stats.aborted)
