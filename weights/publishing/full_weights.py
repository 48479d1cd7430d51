"""Publishes full weights. A sender offers them, uploads the missing tensors, and offers again."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from rollgraph.errors import InvalidAdapter
from rollgraph.export import checkpoints
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Buffer
from weights.checkpoint import CheckpointWriter
from weights.disk import as_unavailable, uninterrupted, with_retries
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
            self._check_policy(request.policy)
            offered = request.manifest
            recipes = await asyncio.to_thread(self._layout.recipes, offered, request.config)
            if {(r.name, r.shape) for r in recipes} != {(t.name, t.shape) for t in offered}:
                return wire.OfferReply(recipes=recipes)
            manifest = await asyncio.to_thread(self._layout.complete, offered)
            changed = self._store.changed
            earlier = self._stored_folders()
            writer = await asyncio.to_thread(self._uploads.open, upload_id, manifest, earlier)
            if writer is None:  # It is not its turn. An empty reply has the sender offer again.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), TURN_WAIT_S)
                return wire.OfferReply()
            await asyncio.to_thread(self._layout.fill, writer)
            if missing := writer.missing:
                return wire.OfferReply(missing=[tensor.name for tensor in missing])
            return wire.OfferReply(await self._complete(request, writer))

    async def upload(self, request: wire.UploadRequest) -> None:
        upload_id = request.request_id
        async with self._step_of(upload_id):
            await asyncio.to_thread(self._uploads.write, upload_id, request.pieces, request.tensors)

    async def drop_abandoned(self) -> None:
        if self._uploads:
            await asyncio.to_thread(self._uploads.drop_idle, ABANDONED_S)

    async def add_copy(self, request: wire.NewVersionRequest, base: int) -> int:
        """Store earlier full weights, or the base model, again, in the caller's transaction."""
        self._check_policy(request.policy)
        folder = self._store.scratch_path()
        try:
            writer = await asyncio.to_thread(self._copy, base, folder)
            return await self._store.add_full_weights(request, writer)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _complete(self, request: wire.OfferRequest, writer: CheckpointWriter) -> int:
        async with self._store.transaction():
            # The rules are checked again, since other requests went on during the upload.
            if made_before := self._publisher.check_request(request):
                await asyncio.to_thread(self._uploads.drop, request.request_id)
                return made_before
            self._check_policy(request.policy)
            await asyncio.to_thread(self._uploads.take, request.request_id)
            return await self._store.add_full_weights(request, writer)

    def _check_policy(self, policy: str) -> None:
        if policy != DEFAULT_POLICY:
            raise InvalidAdapter(
                f"full weights under {policy!r} would break the policy {DEFAULT_POLICY!r}: "
                "publish them to that one",
                "policy",
            )
        self._store.check_base_may_change()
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

    def _stored_folders(self) -> list[Path]:
        return [self._store.path(record.key) for record in self._store.full_versions()]

    def _copy(self, base: int, folder: Path) -> CheckpointWriter:
        """It links to the tensors that are stored, and copies the others."""
        gather: Callable[[list[wire.Piece]], Buffer]
        if base:
            manifest = self._store.read_manifest(base)
            gather = partial(self._store.read_pieces, base, manifest)
        else:
            original = checkpoints.from_folder(self._publisher.model.folder())
            manifest = self._layout.manifest(original.manifest)
            gather = partial(with_retries, original.gather)
        writer = CheckpointWriter(folder, manifest, self._stored_folders())
        if base:  # A tensor that could not be linked to may be a damaged one.
            self._store.check_tensors(base, writer.missing)
        for pieces in checkpoints.chunks(writer.missing):
            writer.write(pieces, gather(pieces))
        return writer
