"""Checks what trainers send, and makes versions of it."""

import asyncio
import contextlib
import hashlib
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from pydantic_core import PydanticSerializationError, to_json

from rollgraph.errors import (
    InvalidAdapter,
    InvalidRequest,
    RollgraphError,
    VersionConflict,
)
from rollgraph.export import adapters, checkpoints
from rollgraph.process import imports
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Buffer, pack, unpack
from rollgraph.transport.runtime import Runtime
from weights.adapter import base_key, to_buffer
from weights.checkpoint import CheckpointWriter
from weights.config import Settings
from weights.disk import with_retries
from weights.model.info import ModelInfo, SetupError
from weights.store.folder import Record
from weights.store.shelf import Shelf, on_disk
from weights.validate.lineage import Lineage

MAX_POLICY_NAME = 200
MAX_METADATA_BYTES = 1 << 20  # as JSON; a trainer's whole config takes some 20 kB
TURN_WAIT_S = 5.0
UNVERSIONED = "there are no versions under shared_weights: unannounced"

T = TypeVar("T")


class Publisher:
    def __init__(
        self, runtime: Runtime, settings: Settings, model: ModelInfo, shelf: Shelf
    ) -> None:
        with imports.for_good():  # here, so that the other deployments need not load torch
            from weights.validate.layout import Layout
            from weights.validate.lora import LoraChecker

        self.checker, self._layout = LoraChecker(model), Layout(model)
        self._lineage = Lineage(model, shelf, bool(settings.own_copies))
        self._runtime = runtime
        self.count, self.seconds = 0, 0.0
        self._adopted: dict[str, int] = {}  # since start-up: the version of each
        self._adopting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._settings, self._model, self._shelf = settings, model, shelf
        self._registry, self._store = shelf.registry, shelf.store
        if settings.unversioned and self._registry.newest():
            raise SetupError(
                f"{UNVERSIONED}, and {self._store.root} has some: use another state_dir"
            )
        starts_anew = settings.resume is False or not self._registry.listed(DEFAULT_POLICY)
        if settings.adapter and shelf.begins_run and starts_anew:
            self._first(settings.adapter)

    async def adapter(self, request: wire.PublishRequest) -> int:
        return await self._new_adapter(request, lambda: (request.config, request.tensors))

    async def offer(self, request: wire.OfferRequest) -> wire.OfferReply:
        """Makes a version of full weights if it has all their tensors, or says which it lacks."""
        return await asyncio.shield(self._for_upload(request.request_id, self._offer(request)))

    async def upload(self, request: wire.UploadRequest) -> None:
        id = request.request_id
        await self._for_upload(
            id, on_disk(self._shelf.uploads.write, id, request.pieces, request.tensors)
        )

    async def rollback(self, request: wire.RollbackRequest) -> int:
        if (number := self._check_new(request)) is not None:
            return number
        wanted = self._registry.find(request.policy, request.version)
        base = self._registry.base_of(wanted)
        if wanted == base_key(base) and (base or self._registry.usual_base(request.run)):
            self._check_full(request.policy)
            return await self._new_version(request, partial(self._write_copy, wanted.number))

        def earlier() -> tuple[dict[str, Any], Buffer]:
            return self._shelf.read(wanted) if wanted.number else self._zero()

        return await self._new_adapter(request, earlier, base)

    async def folder(self, request: wire.NewVersionRequest, folder: Path | None) -> int:
        return await self._new_adapter(
            request, lambda: adapters.export(folder) if folder else self._zero()
        )

    async def adopt(self, policy: str) -> RollgraphError | None:
        """Make one of the config's `adapters` its policy's latest version, once a run."""
        async with self._adopting[policy]:
            if self._adopted.get(policy) == self._registry.latest(policy):
                return None
            source = self._settings.adapter_sources[policy]
            try:
                config, tensors = await asyncio.to_thread(_export, source)
                content = hashlib.sha256(repr(config).encode() + tensors.tobytes()).hexdigest()
                metadata, known = (
                    {"source": source, "content": content},
                    self._registry.listed(policy),
                )
                latest = known[-1] if known else None
                if not latest or (latest.metadata, latest.run) != (
                    metadata,
                    self._registry.run.number,
                ):
                    head = None, policy, uuid.uuid4().hex, metadata, None
                    await self.adapter(wire.PublishRequest(*head, config, tensors))
            except Exception as error:  # the hub's errors have no one base
                return InvalidAdapter(f"adapter {source!r} cannot be used: {error!s:.500}", "model")
            self._adopted[policy] = self._registry.latest(policy)
            return None

    async def _offer(self, request: wire.OfferRequest) -> wire.OfferReply:
        id, uploads = request.request_id, self._shelf.uploads
        if (number := self._check_new(request)) is not None:
            return wire.OfferReply(number)
        self._check_full(request.policy)
        manifest = await asyncio.to_thread(self._layout.check, request.manifest, request.config)
        changed = self._shelf.changed
        draft = await on_disk(uploads.open, id, manifest, self._full_folders())
        if draft is None:  # An empty reply tells the sender to offer again.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), TURN_WAIT_S)
            return wire.OfferReply()
        if missing := draft.missing:
            return wire.OfferReply(missing=[tensor.name for tensor in missing])
        number = await self._new_full(request, draft)
        await asyncio.to_thread(uploads.drop, id)  # An earlier try may have made the version.
        return wire.OfferReply(number)

    async def _for_upload(self, id: str, step: Awaitable[T]) -> T:
        """If a step of an upload fails, the upload gives up its turn and its disk space."""
        try:
            return await step
        except Exception:
            await asyncio.to_thread(self._shelf.uploads.drop, id)
            raise

    def _first(self, source: str) -> None:
        key = self._registry.next_key(DEFAULT_POLICY)
        record = Record(key, metadata={"source": source}, run=self._registry.run.number)
        try:
            self._check_and_write(record, *_export(source))
        except Exception as error:
            raise SetupError(f"adapter {source!r} cannot be used: {error}") from error
        self._registry.add(record)

    def _zero(self) -> tuple[dict[str, Any], Buffer]:
        config, tensors = self.checker.zero()
        return config, pack(tensors)

    def _check_new(self, request: wire.NewVersionRequest) -> int | None:
        """The version that the request has made already, if it was sent before."""
        policy = request.policy
        if self._settings.unversioned:
            raise InvalidRequest(UNVERSIONED)
        if self._model.gguf:
            raise InvalidAdapter("the graph's model is a GGUF file, and takes no weights")
        if not (0 < len(policy) <= MAX_POLICY_NAME and policy.isprintable()) or "@" in policy:
            raise InvalidRequest(
                f"a policy's name is 1 to {MAX_POLICY_NAME} printable characters, without '@'",
                "policy",
            )
        if policy == self._model.name != DEFAULT_POLICY:
            raise InvalidRequest("a policy cannot have the model's name", "policy")
        _check_metadata(request.metadata)
        for record in self._registry.listed(policy):
            if record.request_id == request.request_id:
                return record.key.number
        if request.expect_latest not in (None, latest := self._registry.latest(policy)):
            raise VersionConflict(
                f"the latest version of {policy!r} is {latest}, not {request.expect_latest}",
                "expect_latest",
            )
        return None

    async def _new_version(
        self, request: wire.NewVersionRequest, write: Callable[[Record], Awaitable[None]]
    ) -> int:
        async def change() -> int:
            if (number := self._check_new(request)) is not None:
                return number
            key, began = self._registry.next_key(request.policy), time.monotonic()
            record = Record(key, request_id=request.request_id, metadata=request.metadata)
            record.run = self._registry.run.number
            await write(record)
            self._registry.add(record)
            self.count += 1
            self.seconds += time.monotonic() - began
            return key.number

        return await self._shelf.alter(change)

    async def _new_adapter(
        self,
        request: wire.NewVersionRequest,
        load: Callable[[], tuple[dict[str, Any], Buffer]],
        base: int | None = None,
    ) -> int:
        async def write(record: Record) -> None:
            record.base = self._registry.usual_base(request.run) if base is None else base
            reference = await asyncio.to_thread(lambda: self._check_and_write(record, *load()))
            self._shelf.objects[record.key] = reference

        return await self._new_version(request, write)

    async def _new_full(self, request: wire.NewVersionRequest, draft: CheckpointWriter) -> int:
        async def write(record: Record) -> None:
            self._check_full(request.policy)  # again: a policy may have come during the upload
            await asyncio.to_thread(self._shelf.uploads.take, request.request_id)
            await asyncio.to_thread(self._store.write_full, record, draft)

        return await self._new_version(request, write)

    def _check_full(self, policy: str) -> None:
        self._registry.check_base_may_change(policy)
        if self._model.quantized:
            raise InvalidAdapter("the graph's model is quantized, and takes only adapters")
        if pools := self._settings.own_copies:
            raise InvalidAdapter(f"pool {pools[0]!r} has its own model, and takes only adapters")

    def _full_folders(self) -> list[Path]:
        return [self._store.folder(key) for key in self._registry.full_versions()]

    async def _write_copy(self, base: int, record: Record) -> None:
        self._check_full(record.key.policy)
        folder = self._store.scratch_folder()
        try:
            draft = await asyncio.to_thread(self._copy_of_base, base, folder)
            await asyncio.to_thread(self._store.write_full, record, draft)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _copy_of_base(self, number: int, folder: Path) -> CheckpointWriter:
        """For a rollback. What cannot be linked to is copied."""
        if number:
            key = base_key(number)
            manifest = self._shelf.read_with(self._store.read_manifest, key)
            draft = CheckpointWriter(folder, manifest, self._full_folders())
            self._shelf.read_with(partial(self._store.check_tensors, draft.missing), key)
            gather: Callable[[list[wire.Piece]], Buffer]
            gather = partial(manifest.gather, self._store.folder(key))
        else:
            original = checkpoints.from_folder(self._model.folder())
            draft = CheckpointWriter(
                folder, self._layout.manifest(original.manifest), self._full_folders()
            )
            gather = original.gather
        for pieces in checkpoints.chunks(draft.missing):
            draft.write(pieces, with_retries(gather, pieces))
        return draft

    def _check_and_write(
        self, record: Record, config: dict[str, Any], tensors: Buffer
    ) -> Awaitable[Buffer]:
        """The record comes with the usual base, and gets the one that the adapter was made on."""
        if len(tensors) > self._settings.max_adapter_bytes:
            raise InvalidAdapter(f"the adapter has {len(tensors) >> 20} MB, over max_adapter_mb")
        matrices = unpack(tensors)[0]
        base_layers = {name: matrices.pop(name) for name in list(matrices) if "lora_" not in name}
        stored, adapter = self.checker.check(config, matrices)
        refusals = {
            **self._settings.refusals,
            **(self._shelf.router.refusals if self._shelf.router else {}),
        }
        for pool, refusal in refusals.items():
            if reason := refusal(adapter):
                raise InvalidAdapter(f"pool {pool!r} cannot serve this adapter: {reason}")
        record.base = self._lineage.choose(config, usual=record.base)
        if base_layers:
            self._lineage.check_saved(record.base, base_layers, self._layout.tied)
        buffer = to_buffer(adapter)
        # First: after the write nothing may fail.
        reference = self._runtime.put(buffer)
        record.base_digest = self._model.fingerprint
        if record.base:
            record.base_digest = self._registry.record(base_key(record.base)).digest
            stored[adapters.BASE_NAME] = str(self._store.folder(base_key(record.base)))
        self._store.write(record, stored, buffer)
        return reference


def _check_metadata(metadata: dict[str, Any]) -> None:
    try:
        size = len(to_json(metadata))
    except PydanticSerializationError as error:  # `versions` could not send it over HTTP
        raise InvalidRequest(f"metadata must be a JSON object: {error}", "metadata") from None
    if size > MAX_METADATA_BYTES:
        raise InvalidRequest(
            f"metadata has {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES >> 20} MB",
            "metadata",
        )


def _export(source: str) -> adapters.Export:
    """`source` is an absolute folder or a hub id."""
    if not Path(source).is_absolute():
        patterns = ["adapter_config.json", "adapter*.safetensors"]
        source = hub.snapshot_download(source, allow_patterns=patterns)
    return adapters.export(source)
