"""Publishes full weights. A sender offers them, uploads the missing tensors, and offers again."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from rollgraph.errors import InvalidAdapter, Unavailable, UnknownVersion
from rollgraph.export import checkpoints
from rollgraph.protocol import wire
from weights.adapter import VersionKey
from weights.checkpoint.manifest import Manifest
from weights.checkpoint.writer import CheckpointWriter, Parent
from weights.disk import as_unavailable, uninterrupted
from weights.publishing.publisher import Publisher
from weights.publishing.uploads import Uploads

TURN_WAIT_S = 5.0
ABANDONED_S = 600.0


class FullWeightsPublisher:
    """Owns the uploads of full weights, and makes a version of each one that is complete."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._store = publisher.store
        self._layout = publisher.layout
        self._uploads = Uploads(publisher.store)

    @uninterrupted
    async def offer(self, request: wire.OfferRequest) -> wire.OfferReply:
        """Makes a version if all the tensors are here, or says which are missing."""
        upload_id = request.request_id
        async with self._step_of(upload_id):
            if made_before := self._publisher.check_request(request):
                return wire.OfferReply(made_before)
            self._check_model()
            offered = request.manifest
            recipes = await asyncio.to_thread(self._layout.recipes, offered, request.config)
            if {(r.name, r.shape) for r in recipes} != {(t.name, t.shape) for t in offered}:
                return wire.OfferReply(recipes=recipes)
            manifest = await asyncio.to_thread(self._layout.complete, offered)
            changed = self._store.changed
            start = partial(self._start, self._stored_keys(), request.earlier)
            opening = upload_id, manifest, request.changes, start
            writer = await asyncio.to_thread(self._uploads.open, *opening)
            if writer is None:  # It is not its turn. An empty reply has the sender offer again.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), TURN_WAIT_S)
                return wire.OfferReply()
            await asyncio.to_thread(self._layout.fill, writer)
            missing = [tensor.name for tensor in writer.missing]
            if missing or writer.patchable:
                return wire.OfferReply(missing=missing, patchable=list(writer.patchable))
            return wire.OfferReply(await self._complete(request, writer))

    async def upload(self, request: wire.UploadRequest) -> None:
        upload_id = request.request_id
        async with self._step_of(upload_id):
            await asyncio.to_thread(self._uploads.write, upload_id, request.pieces, request.tensors)

    async def drop_abandoned(self) -> None:
        if self._uploads:
            await asyncio.to_thread(self._uploads.drop_idle, ABANDONED_S)

    async def add_copy(self, request: wire.NewVersionRequest, key: VersionKey) -> int:
        """Store a version's full weights again, in the caller's transaction."""
        self._check_model()
        folder = self._store.scratch_path()
        try:
            writer = await asyncio.to_thread(self._copy, self._stored_keys(), key, folder)
            return await self._store.add_full_weights(request, writer)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _complete(self, request: wire.OfferRequest, writer: CheckpointWriter) -> int:
        async with self._store.transaction():
            # The rules are checked again, since other requests went on during the upload.
            if made_before := self._publisher.check_request(request):
                await asyncio.to_thread(self._uploads.drop, request.request_id)
                return made_before
            self._check_model()
            await asyncio.to_thread(self._uploads.take, request.request_id)
            return await self._store.add_full_weights(request, writer)

    def _check_model(self) -> None:
        if self._publisher.model.quantized:
            raise InvalidAdapter("the graph's model is quantized, and takes only adapters")
        if pools := self._publisher.settings.own_copies:
            raise InvalidAdapter(f"pool {pools[0]!r} has its own model, and takes only adapters")

    @contextlib.asynccontextmanager
    async def _step_of(self, upload_id: str) -> AsyncIterator[None]:
        """If a step of an upload fails, the upload gives up its turn and its disk space."""
        try:
            with as_unavailable("nothing was stored"):
                yield
        except Exception:
            await asyncio.to_thread(self._uploads.drop, upload_id)
            raise

    def _stored_keys(self) -> list[VersionKey]:
        return [record.key for record in self._store.full_versions()]

    def _start(
        self, keys: list[VersionKey], before: dict[str, str], folder: Path, manifest: Manifest
    ) -> CheckpointWriter:
        folders = [self._store.path(key) for key in keys]
        return CheckpointWriter(folder, manifest, folders, self._parent(keys, before, manifest))

    def _parent(
        self, keys: list[VersionKey], before: dict[str, str], manifest: Manifest
    ) -> Parent | None:
        """The newest version that has what the sender had before, unless a whole copy is due."""
        # A sender keeps no earlier form of float32 tensors, and some 16-bit models have a few.
        narrow = [one for one in manifest.tensors if one.dtype != "F32"]
        wanted = {(one.name, before.get(one.name, one.digest)) for one in narrow}
        for key in keys if wanted else ():
            with contextlib.suppress(UnknownVersion, Unavailable):  # It is gone, or damaged.
                stored = self._store.read_checkpoint(key)
                if not wanted <= {(one.name, one.digest) for one in stored.manifest.tensors}:
                    continue
                # Both limits bound what a new replica has to fetch and apply.
                is_due = len(stored.steps) + 1 >= self._publisher.settings.whole_copy_every
                patched = sum(changes.size for changes in stored.steps.values())
                if is_due or patched > sum(one.size for one in manifest.tensors) / 2:
                    return None
                return Parent(self._store.path(key), stored, before)
        return None

    def _copy(self, keys: list[VersionKey], key: VersionKey, folder: Path) -> CheckpointWriter:
        """It links to the files that are stored, and copies the tensors that it cannot link to."""
        writer = self._start(keys, {}, folder, self._store.read_checkpoint(key).manifest)
        self._store.check_tensors(key, writer.missing)  # Damage may be the reason.
        for pieces in checkpoints.chunks({one.name: one.size for one in writer.missing}):
            writer.write(pieces, self._store.read_tensors(key, pieces))
        return writer
