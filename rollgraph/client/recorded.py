"""Reads a version's recorded rollouts, a page at a time."""

from collections.abc import Awaitable, Callable

from rollgraph.client.prompts import integer
from rollgraph.protocol.history import MAX_ROLLOUTS, RecordedRollout, RolloutsPage, RolloutsRequest


async def read(
    ask: Callable[[RolloutsRequest], Awaitable[RolloutsPage]],
    policy: str,
    version: int | None,
    limit: int | None,
) -> list[RecordedRollout]:
    """Those that were there when it began, so that it ends even while more are recorded."""
    version = None if version is None else integer(version, "version")
    limit = None if limit is None else integer(limit, "limit")
    first = MAX_ROLLOUTS if limit is None else min(limit, MAX_ROLLOUTS)
    page = await ask(RolloutsRequest(policy, version, 0, first))
    found = page.rollouts
    wanted = page.total if limit is None else min(limit, page.total)
    while page.rollouts and len(found) < wanted:
        count = min(wanted - len(found), MAX_ROLLOUTS)
        page = await ask(RolloutsRequest(policy, page.version, len(found), count))
        found += page.rollouts
    return found
