"""Keeps in an engine the adapters that its work uses, and a few that are likely to be used next."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ray.exceptions import ObjectLostError

from deployments.backends import proof
from deployments.backends.base import Backend
from rollgraph.protocol.wire import Disconnected
from rollgraph.transport.base import retrying
from weights.adapter import Sealed, VersionKey, from_buffer
from weights.api import Catalog, WeightsApi

IDLE_VERSIONS = 4  # kept in the engine, with their prefix caches, while no work uses them


class AdapterCache:
    """Owns which adapters are loaded. The engine's thread calls it; loads run off that thread."""

    def __init__(
        self,
        backend: Future[Backend],
        weights: WeightsApi,
        on_load: Callable[[VersionKey, Future[str]], object],
    ) -> None:
        """When a load ends, `on_load` must have the engine's thread call `finish_load`."""
        # Least recently used first. It is replaced whole, because reports read it.
        self.digests: dict[VersionKey, str] = {}
        self.warm = False  # it has had a catalog, and has loaded the latest versions
        self.load_lock = asyncio.Lock()  # held for each load, and while the engine cannot take one
        self._backend = backend
        self._weights = weights
        self._on_load = on_load
        self._loop = asyncio.get_running_loop()
        # malloc keeps freed memory by thread. With one, each adapter gets the pages of an earlier
        # one, and fresh pages would double the time of its load.
        self._loader = ThreadPoolExecutor(1, "adapters")
        self._loading: set[VersionKey] = set()
        self._catalog: Catalog | None = None

    def prefetch(self, catalog: Catalog) -> None:
        """Begin to load the adapters that are new in `catalog`."""
        known = self._catalog.latest if self._catalog else {}
        self._catalog = catalog
        new = [VersionKey(p, n) for p, n in catalog.latest.items() if n and known.get(p) != n]
        for version in new[-IDLE_VERSIONS:]:
            if version != catalog.bases[version.policy].key:
                self.ensure(version)

    def ensure(self, version: VersionKey) -> bool:
        """Whether the engine has `version`. If not, it is on its way."""
        if version in self.digests:
            self.digests = self._without(version) | {version: self.digests[version]}
        elif version.number and version not in self._loading:
            self._loading.add(version)
            load = retrying(partial(self._load, version))
            done = asyncio.run_coroutine_threadsafe(load, self._loop)
            done.add_done_callback(partial(self._on_load, version))
        return version not in self._loading

    def finish_load(self, version: VersionKey, done: Future[str]) -> str | None:
        """Returns why the load failed, if it did."""
        self._loading.remove(version)
        if error := done.exception():
            if isinstance(error, proof.Unapplied):  # The engine has the rest of it.
                self._backend.result().unload_adapter(version)
            return f"version {version} could not be loaded: {error}"
        self.digests = self.digests | {version: done.result()}
        return None

    def trim(self, used: set[VersionKey]) -> bool:
        """Unload what is not worth keeping. Returns whether the router should hear of a change."""
        if (catalog := self._catalog) is None:
            return False
        idle = [version for version in self.digests if version not in used]
        stored = [version for version in idle if version in catalog.stored]
        stored.sort(key=lambda version: catalog.latest.get(version.policy) == version.number)
        unwanted = set(idle) - set(stored[-IDLE_VERSIONS:])
        for version in unwanted:
            self._backend.result().unload_adapter(version)
            self.digests = self._without(version)
        became_warm = not self.warm and not self._loading
        self.warm |= became_warm
        return became_warm or bool(unwanted)

    def _without(self, version: VersionKey) -> dict[VersionKey, str]:
        return {other: digest for other, digest in self.digests.items() if other != version}

    async def _load(self, version: VersionKey) -> str:
        """Returns the digest of what it loaded."""
        [reference] = await self._weights.fetch(version)
        try:
            sealed = await reference
        except ObjectLostError as error:  # with its owner or its node
            await self._weights.forget_object(version)
            raise Disconnected(f"the object of {version} was lost") from error
        async with self.load_lock:
            return await self._loop.run_in_executor(self._loader, self._apply, version, sealed)

    def _apply(self, version: VersionKey, sealed: Sealed) -> str:
        digest, adapter = sealed.digest(), from_buffer(sealed.buffer)
        proof.require_applied(adapter, self._backend.result().load_adapter(version, adapter))
        return digest
