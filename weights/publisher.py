"""Checks what trainers send, and makes versions of it."""

import asyncio
import hashlib
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from rollgraph import _adapters, _checkpoints, _tensors, _wire
from rollgraph._options import DEFAULT_POLICY
from rollgraph._runtime import Runtime
from rollgraph._tensors import Buffer
from rollgraph.errors import (
    InvalidAdapter,
    InvalidRequest,
    RollgraphError,
    VersionConflict,
)
from weights import imports
from weights.adapter import base_key, to_buffer
from weights.checkpoint import Draft
from weights.interface import Settings
from weights.model_info import ModelInfo, SetupError
from weights.shelf import Shelf, on_disk
from weights.store import Record

MAX_POLICY_NAME = 200
UNVERSIONED = "there are no versions under shared_weights: unannounced"


class Publisher:
    def __init__(
        self, runtime: Runtime, settings: Settings, model: ModelInfo, shelf: Shelf
    ) -> None:
        with imports.for_good():  # here, so that the other deployments need not load torch
            from weights.layout import Layout
            from weights.lora import LoraChecker

        self.checker, self._layout = LoraChecker(model), Layout(model)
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
        if settings.first_adapter and not self._registry.listed(DEFAULT_POLICY):
            self._first(settings.first_adapter)

    async def adapter(self, request: _wire.PublishRequest) -> int:
        return await self._new_adapter(request, lambda: (request.config, request.tensors))

    async def offer(self, request: _wire.OfferRequest) -> _wire.OfferReply:
        """Makes a version of full weights if it has all their tensors, or says which it lacks."""
        if (number := self._check_new(request)) is not None:
            return _wire.OfferReply(number)
        self._check_full(request.policy)
        manifest = await asyncio.to_thread(self._layout.check, request.manifest, request.config)
        draft = await on_disk(
            self._shelf.uploads.open, request.request_id, manifest, self._full_folders()
        )
        if missing := draft.missing:
            return _wire.OfferReply(missing=[tensor.name for tensor in missing])
        return _wire.OfferReply(await self._new_full(request, draft))

    async def upload(self, request: _wire.UploadRequest) -> None:
        await on_disk(
            self._shelf.uploads.write, request.request_id, request.pieces, request.tensors
        )

    async def rollback(self, request: _wire.RollbackRequest) -> int:
        if (number := self._check_new(request)) is not None:
            return number
        wanted = self._registry.find(request.policy, request.version)
        if wanted == base_key(self._registry.base_of(wanted)) and (
            wanted.number or self._registry.base
        ):
            self._check_full(request.policy)
            draft = await on_disk(self._copy_of_base, wanted.number, request.request_id)
            return await self._new_full(request, draft)

        def earlier() -> tuple[dict[str, Any], Buffer]:
            key = self._registry.resolve(request.policy, request.version)
            return self._shelf.read(key) if key.number else self._zero()

        return await self._new_adapter(request, earlier)

    async def folder(self, request: _wire.NewVersionRequest, folder: Path | None) -> int:
        return await self._new_adapter(
            request, lambda: _adapters.export(folder) if folder else self._zero()
        )

    async def adopt(self, policy: str) -> RollgraphError | None:
        """Make one of the config's `adapters` its policy's latest version, once a run."""
        async with self._adopting[policy]:
            if self._adopted.get(policy) == self._registry.latest(policy):
                return None
            source = self._settings.adapters[policy]
            try:
                config, tensors = await asyncio.to_thread(_export, source)
                content = hashlib.sha256(repr(config).encode() + tensors.tobytes()).hexdigest()
                metadata, known = (
                    {"source": source, "content": content},
                    self._registry.listed(policy),
                )
                if not known or known[-1].metadata != metadata:
                    head = None, policy, uuid.uuid4().hex, metadata, None
                    await self.adapter(_wire.PublishRequest(*head, config, tensors))
            except Exception as error:  # the hub's errors have no one base
                return InvalidAdapter(f"adapter {source!r} cannot be used: {error!s:.500}", "model")
            self._adopted[policy] = self._registry.latest(policy)
            return None

    def _first(self, source: str) -> None:
        record = Record(self._registry.next_key(DEFAULT_POLICY), metadata={"source": source})
        try:
            self._check_and_write(record, *_export(source))
        except Exception as error:
            raise SetupError(f"adapter {source!r} cannot be used: {error}") from error
        self._registry.add(record)

    def _zero(self) -> tuple[dict[str, Any], Buffer]:
        config, tensors = self.checker.zero()
        return config, _tensors.pack(tensors)

    def _check_new(self, request: _wire.NewVersionRequest) -> int | None:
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
        self, request: _wire.NewVersionRequest, write: Callable[[Record], Awaitable[None]]
    ) -> int:
        async def change() -> int:
            if (number := self._check_new(request)) is not None:
                return number
            key, began = self._registry.next_key(request.policy), time.monotonic()
            await write(
                record := Record(key, request_id=request.request_id, metadata=request.metadata)
            )
            self._registry.add(record)
            self.count += 1
            self.seconds += time.monotonic() - began
            return key.number

        return await self._shelf.alter(change)

    async def _new_adapter(
        self, request: _wire.NewVersionRequest, load: Callable[[], tuple[dict[str, Any], Buffer]]
    ) -> int:
        async def write(record: Record) -> None:
            reference = await asyncio.to_thread(lambda: self._check_and_write(record, *load()))
            self._shelf.objects[record.key] = reference

        return await self._new_version(request, write)

    async def _new_full(self, request: _wire.NewVersionRequest, draft: Draft) -> int:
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

    def _copy_of_base(self, number: int, id: str) -> Draft:
        """For a rollback. What cannot be linked to is copied."""
        if number:
            folder = self._store.folder(base_key(number))
            manifest = self._shelf.read_with(self._store.read_manifest, base_key(number))
            gather: Callable[[list[_wire.Piece]], Buffer] = partial(manifest.gather, folder)
        else:
            original = _checkpoints.from_folder(self._model.folder())
            manifest, gather = self._layout.manifest(original.manifest), original.gather
        draft = self._shelf.uploads.open(id, manifest, self._full_folders())
        for pieces in _checkpoints.chunks(draft.missing):
            self._shelf.uploads.write(id, pieces, gather(pieces))
        return draft

    def _check_and_write(
        self, record: Record, config: dict[str, Any], tensors: Buffer
    ) -> Awaitable[Buffer]:
        if len(tensors) > self._settings.max_adapter_bytes:
            raise InvalidAdapter(f"the adapter has {len(tensors) >> 20} MB, over max_adapter_mb")
        config, adapter = self.checker.check(config, _tensors.unpack(tensors)[0])
        refusals = {
            **self._settings.refusals,
            **(self._shelf.router.refusals if self._shelf.router else {}),
        }
        for pool, refusal in refusals.items():
            if reason := refusal(adapter):
                raise InvalidAdapter(f"pool {pool!r} cannot serve this adapter: {reason}")
        buffer = to_buffer(adapter)
        # First: after the write nothing may fail.
        reference = self._runtime.put(buffer)
        record.base, record.base_digest = self._registry.base, self._model.fingerprint
        if record.base:
            record.base_digest = self._registry.record(base_key(record.base)).digest
        self._store.write(record, config, buffer)
        return reference


def _export(source: str) -> _adapters.Export:
    """`source` is an absolute folder or a hub id."""
    if not Path(source).is_absolute():
        patterns = ["adapter_config.json", "adapter*.safetensors"]
        source = hub.snapshot_download(source, allow_patterns=patterns)
    return _adapters.export(source)
