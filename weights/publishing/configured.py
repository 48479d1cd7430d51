"""Publishes the adapters that the config names: `adapter` at the start, `adapters` on demand."""

import asyncio
import hashlib
import uuid
from collections import defaultdict
from pathlib import Path

import huggingface_hub as hub

from rollgraph.errors import InvalidAdapter, RollgraphError
from rollgraph.export import adapter_folders, values
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.wire import NewVersionRequest, PublishRequest
from weights.adapter import CONFIGURED
from weights.model.info import SetupError
from weights.publishing.publisher import Publisher


class ConfiguredAdapters:
    """Owns the note of which configured adapters this actor has published or found stored."""

    def __init__(self, publisher: Publisher) -> None:
        self._settings = publisher.settings
        self._store = publisher.store
        self._publisher = publisher
        self._adopted: dict[str, int] = {}  # each policy's version
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def publish_first(self) -> None:
        """Start the default policy on `adapter`, unless this run has earlier versions to go on."""
        source = self._settings.adapter
        starts_anew = self._settings.resume is False or not self._store.versions(DEFAULT_POLICY)
        if not (source and self._store.begins_run and starts_anew):
            return
        request = NewVersionRequest(None, DEFAULT_POLICY, "", {"source": source}, None)
        try:
            adapter = _export(source)
            async with self._store.transaction():
                await self._publisher.add_adapter(request, adapter, CONFIGURED)
        except Exception as error:  # The hub's errors have no one base class.
            raise SetupError(f"adapter {source!r} cannot be used: {error}") from error

    async def adopt(self, policy: str) -> RollgraphError | None:
        """Make one of `adapters` its policy's latest version, once a run."""
        source = self._settings.adapter_sources[policy]
        async with self._locks[policy]:
            if self._adopted.get(policy) != self._store.latest(policy):
                try:
                    await self._publish_if_new(policy, source)
                except Exception as error:  # The hub's errors have no one base class.
                    message = f"adapter {source!r} cannot be used: {error!s:.500}"
                    return InvalidAdapter(message, "model")
                self._adopted[policy] = self._store.latest(policy)
        return None

    async def _publish_if_new(self, policy: str, source: str) -> None:
        config, tensors = await asyncio.to_thread(_export, source)
        content = hashlib.sha256(repr(config).encode() + tensors.tobytes()).hexdigest()
        metadata = {"source": source, "content": content}
        for latest in self._store.versions(policy)[-1:]:
            if latest.metadata == metadata and self._store.is_of_this_run(latest):
                return
        request = PublishRequest(None, policy, uuid.uuid4().hex, metadata, None, config, tensors)
        await self._publisher.publish(request)


def _export(source: str) -> values.Export:
    """`source` is an absolute folder or a hub id."""
    if not Path(source).is_absolute():
        patterns = ["adapter_config.json", "adapter*.safetensors"]
        source = hub.snapshot_download(source, allow_patterns=patterns)
    return adapter_folders.read(Path(source))
