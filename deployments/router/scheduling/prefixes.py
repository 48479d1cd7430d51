"""Which replicas are likely to have a prompt's start in their cache.

A guess from what was sent where. A wrong one costs a prefill, and never a wrong token.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from deployments.router.request import Request

MAX_PREFIXES = 1 << 16


@dataclass(slots=True)
class Prefix:
    connection_ids: set[str] = field(default_factory=set)  # of the replicas that have it
    uses: int = 0


class PrefixIndex:
    def __init__(self) -> None:
        self._known: OrderedDict[int, Prefix] = OrderedDict()  # oldest first

    def note(self, request: Request, tokens: list[int], connection_id: str) -> None:
        for name in _names(request, tokens):
            self._known[name] = prefix = self._known.pop(name, None) or Prefix()
            prefix.connection_ids.add(connection_id)
        while len(self._known) > MAX_PREFIXES:
            self._known.popitem(last=False)

    def longest(self, request: Request) -> Prefix | None:
        """The longest known start of the request's prompt. Asking counts as a use."""
        found = None
        for name in _names(request, request.prompt):
            if name not in self._known:
                break
            found = self._known[name]
            found.uses += 1
        return found


def _names(request: Request, tokens: list[int]) -> Iterator[int]:
    """At marks that grow apart, so that a long prompt has few."""
    name, start, end = hash((request.version, request.salt)), 0, 16
    while end <= len(tokens):
        yield (name := hash((name, *tokens[start:end])))
        start, end = end, end + max(16, end // 16)
