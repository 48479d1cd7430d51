"""Parts of stored files, in Ray's object store. Replicas that load one version share them."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from cachetools import TTLCache

from rollgraph.protocol.tensors import Buffer
from rollgraph.transport.runtime import Runtime

MAX_CHUNKS = 16
KEPT_S = 10.0

_Making = asyncio.Task[Awaitable[Buffer]]


class Chunks:
    """Owns the objects of the chunks that were asked for last."""

    def __init__(self, runtime: Runtime) -> None:
        self.made = 0
        self._runtime = runtime
        self._objects: TTLCache[Hashable, _Making] = TTLCache(MAX_CHUNKS, KEPT_S)

    async def get(self, name: Hashable, read: Callable[[], Buffer]) -> Awaitable[Buffer]:
        if (making := self._objects.get(name)) is None:
            making = asyncio.create_task(asyncio.to_thread(lambda: self._runtime.put(read())))
            self._objects[name] = making
            self.made += 1
        try:
            return await asyncio.shield(making)
        except Exception:
            self._objects.pop(name, None)
            raise

    def expire(self) -> None:
        self._objects.expire()
