"""Sends full weights: it offers them, uploads what the graph lacks, and offers them again."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rollgraph.errors import Unavailable
from rollgraph.export import checkpoints
from rollgraph.export.checkpoints import Checkpoint, chunks
from rollgraph.export.shadow import Shadow
from rollgraph.protocol import wire
from rollgraph.protocol.patches import hasher
from rollgraph.protocol.tensors import Buffer

MAX_ROUNDS = 5  # of uploads: a restart of the weights actor loses a round
MAX_SHADOWS = 4

Call = Callable[..., Awaitable[Any]]
"""Takes a route and its request."""

_Chunk = tuple[list[wire.Piece], Buffer]


class Sender:
    """Owns a shadow of the last weights that it sent to each policy."""

    def __init__(self) -> None:
        from cachetools import LRUCache  # An engine imports this package, and may not have it.

        self._shadows = LRUCache[tuple[str | None, str], Shadow](MAX_SHADOWS)

    async def send(self, weights: Checkpoint, call: Call, head: wire.NewVersionRequest) -> int:
        """Returns the version's number."""
        shadow = self._shadows.setdefault((head.model, head.policy), Shadow())
        offer = wire.OfferRequest(
            **vars(head),
            manifest=weights.manifest,
            config=weights.config,
            earlier=shadow.earlier(weights.manifest),
        )
        for _ in range(MAX_ROUNDS):
            reply: wire.OfferReply = await call(wire.OFFER, offer)
            if reply.recipes:
                remade = await asyncio.to_thread(weights.remade, reply.recipes)
                return await self.send(remade, call, head)
            while reply.version is None and not (reply.missing or reply.patchable):
                reply = await call(wire.OFFER, offer)  # It was not this upload's turn yet.
            if reply.version is not None:
                await asyncio.to_thread(_fill, shadow, weights)
                return reply.version
            if reply.patchable:
                changes = wire.Changes()
                wanted = {name: offer.earlier[name] for name in reply.patchable}
                await _upload(_patches(weights, shadow, wanted, changes), call, head)
                offer = replace(offer, changes=changes)
            await _upload(_wholes(weights, shadow, set(reply.missing)), call, head)
        raise Unavailable("nothing was stored: the weights actor kept losing the upload")


async def _upload(parts: Iterator[_Chunk], call: Call, head: wire.NewVersionRequest) -> None:
    """The next chunk is made while one travels."""
    chunk = await asyncio.to_thread(next, parts, None)
    while chunk:
        making = asyncio.create_task(asyncio.to_thread(next, parts, None))
        try:
            await call(wire.UPLOAD, wire.UploadRequest(head.request_id, *chunk))
        finally:  # The trainer may change its weights as soon as this has returned or raised.
            chunk = await making


def _wholes(weights: Checkpoint, shadow: Shadow, names: set[str]) -> Iterator[_Chunk]:
    tensors = {tensor.name: tensor for tensor in weights.manifest if tensor.name in names}

    def read(name: str, start: int, end: int) -> Buffer:
        if not start:
            shadow.take(tensors[name], weights.read(name))
        return weights.read(name)[start:end]

    for pieces in chunks({name: tensor.size for name, tensor in tensors.items()}):
        yield pieces, np.concatenate([read(*piece) for piece in pieces])


def _patches(
    weights: Checkpoint, shadow: Shadow, earlier: dict[str, str], changes: wire.Changes
) -> Iterator[_Chunk]:
    """The patches, end to end. It lists them in `changes` as it goes."""
    digest, waiting, sent = hasher(), list[Buffer](), 0
    tensors = [tensor for tensor in weights.manifest if tensor.name in earlier]
    for tensor in tensors:
        before = earlier[tensor.name]
        if (patch := shadow.take(tensor, weights.read(tensor.name), before)) is not None:
            changes.patches[tensor.name] = wire.Patch(
                before, tensor.digest, changes.size, changes.size + len(patch)
            )
            changes.size += len(patch)
            digest.update(patch.data)
            waiting.append(patch)
        is_due = changes.size - sent >= checkpoints.CHUNK_BYTES or tensor is tensors[-1]
        if waiting and is_due:
            data = np.concatenate(waiting)
            for [(_, start, end)] in chunks({wire.PATCHES: len(data)}):
                yield [(wire.PATCHES, sent + start, sent + end)], data[start:end]
            waiting, sent = [], changes.size
    changes.digest = digest.hexdigest()


def _fill(shadow: Shadow, weights: Checkpoint) -> None:
    """The graph may have had some tensors already, and the next step will change those too."""
    for tensor in filter(shadow.lacks, weights.manifest):
        shadow.take(tensor, weights.read(tensor.name))
