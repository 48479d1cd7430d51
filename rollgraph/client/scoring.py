"""Turns what `score` was given into requests: lists of ids, groups or trajectories."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rollgraph.client.call import scores
from rollgraph.client.prompts import checked_ids, integer
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import ScoreOptions
from rollgraph.protocol.wire import ScoreRequest
from rollgraph.transport.base import Transport
from rollgraph.types import Group, Score, Trajectory


class _Row(NamedTuple):
    token_ids: list[int]
    start: int
    images: tuple[str, ...]


async def score(transport: Transport, given: Any, start: Any, options: ScoreOptions) -> list[Score]:
    """A request has one list of images, so rows with other images go in other requests."""
    rows = _rows(given, start, options)
    places = defaultdict[tuple[str, ...], list[int]](list)
    for place, row in enumerate(rows):
        places[row.images].append(place)
    found: dict[int, Score] = {}

    async def send(images: tuple[str, ...], own: list[int]) -> None:
        request = ScoreRequest(
            [rows[place].token_ids for place in own],
            [rows[place].start for place in own],
            options.model_copy(update={"images": list(images) or None}),
        )
        found.update(zip(own, await scores(transport, request), strict=True))

    tasks = [asyncio.create_task(send(images, own)) for images, own in places.items()]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [found[place] for place in range(len(rows))]


def _rows(given: Any, start: Any, options: ScoreOptions) -> list[_Row]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidRequest(
            "sequences must be a list of groups, of trajectories or of lists of token ids",
            "sequences",
        )
    items = list(given)
    if any(isinstance(item, Group | Trajectory) for item in items):
        for name, value in (("start", start), ("images", options.images)):
            if value is not None:
                raise InvalidRequest(f"{name}: a group or a trajectory has its own", name)
        return [row for place, item in enumerate(items) for row in _sampled_rows(item, place)]
    start = 1 if start is None else start
    starts = list(start) if isinstance(start, Iterable) else [start] * len(items)
    if len(starts) != len(items):
        raise InvalidRequest(f"start has {len(starts)} items for {len(items)} sequences", "start")
    images = tuple(options.images or ())
    return [
        _Row(checked_ids(ids, f"sequences[{place}]"), integer(starts[place], "start"), images)
        for place, ids in enumerate(items)
    ]


def _sampled_rows(item: object, place: int) -> Iterator[_Row]:
    """In the order of the rows of `to_tensors`."""
    if isinstance(item, Group):
        prompt, images = item.prompt_token_ids, tuple(item.options.get("images") or ())
        for rollout in item.rollouts:
            yield _Row(prompt + rollout.token_ids, len(prompt), images)
    elif isinstance(item, Trajectory):
        first = item.mask.index(True) if any(item.mask) else len(item.token_ids)
        yield _Row(item.token_ids, first, tuple(item.images))
    else:
        raise InvalidRequest(f"sequences[{place}] is neither a Group nor a Trajectory", "sequences")
