"""Publishes an earlier version again, under a new number."""

import asyncio

from rollgraph.protocol.wire import RollbackRequest
from weights.disk import uninterrupted
from weights.publishing.full_weights import FullWeightsPublisher
from weights.publishing.publisher import Publisher


@uninterrupted
async def roll_back(
    request: RollbackRequest, publisher: Publisher, full: FullWeightsPublisher
) -> int:
    store = publisher.store
    async with store.transaction():
        if made_before := publisher.check_request(request):
            return made_before
        target = store.find(request.policy, request.version)
        base = store.base_of(target)
        if target.number and target == base.key:
            return await full.add_copy(request, store.holder(base))
        if target.number:
            adapter = await asyncio.to_thread(store.read_adapter, target)
        else:
            adapter = publisher.lora.no_adapter()
        return await publisher.add_adapter(request, adapter, base)
