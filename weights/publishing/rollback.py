"""Publishes an earlier version again, under a new number."""

import asyncio

from rollgraph.protocol.wire import RollbackRequest
from weights.adapter import base_key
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
        # The base model needs a copy only while other full weights are in use.
        if target == base_key(base) and (base or store.current_base(request.run)):
            return await full.add_copy(request, base)
        if target.number:
            adapter = await asyncio.to_thread(store.read_adapter, target)
        else:
            adapter = publisher.lora.no_adapter()
        return await publisher.add_adapter(request, adapter, base)
