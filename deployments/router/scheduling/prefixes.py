"""Which replicas are likely to have a prompt's start in their cache.

A guess from what was sent where. A wrong one costs a prefill, and never a wrong token.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from cachetools import FIFOCache

from deployments.router.request import Request

MAX_PREFIXES = 1 << 16


@dataclass(slots=True)
class Prefix:
    """The start of a prompt."""

    connection_ids: set[str] = field(default_factory=set)  # of the replicas that have it
    uses: int = 0


class PrefixIndex:
    """Owns the prefixes that were most recently sent to replicas, by their hashes."""

    def __init__(self) -> None:
        self._known: FIFOCache[int, Prefix] = FIFOCache(MAX_PREFIXES)

    def note(self, request: Request, tokens: list[int], connection_id: str) -> None:
        for name in _names(request, tokens):
            prefix = self._known.get(name) or Prefix()
            prefix.connection_ids.add(connection_id)
            self._known[name] = prefix  # which makes it the newest

    def longest(self, request: Request) -> Prefix | None:
        """The longest known start of the request's prompt. Asking counts as a use."""
        found = None
        for name in _names(request, request.spec.prompt):
            if name not in self._known:
                break
            found = self._known[name]
            found.uses += 1
        return found


def _names(request: Request, tokens: list[int]) -> Iterator[int]:
    """The hashes of the prefixes of `tokens`. Their lengths grow apart, so that there are few."""
    name = hash((request.version, request.spec.lineage))
    start, end = 0, 16
    while end <= len(tokens):
        yield (name := hash((name, *tokens[start:end])))
        start, end = end, end + max(16, end // 16)
