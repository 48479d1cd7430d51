"""Publishes LoRA adapters: checks them against the model and the pools, and stores them."""

import asyncio
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from rollgraph.errors import InvalidAdapter, InvalidRequest, VersionConflict
from rollgraph.export.values import Export
from rollgraph.process import imports
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Buffer, unpack
from rollgraph.protocol.wire import NewVersionRequest, PublishRequest
from weights.adapter import Base, to_buffer
from weights.api import UNVERSIONED, Refusal
from weights.config import Settings
from weights.disk import uninterrupted
from weights.model.info import ModelInfo, SetupError
from weights.store.versions import VersionStore
from weights.validate.lineage import Lineage

MAX_POLICY_NAME = 200
MAX_METADATA_BYTES = 1 << 20  # as JSON; a trainer's whole config takes some 20 kB


class _Checked(NamedTuple):
    """An adapter in the form that is stored."""

    config: dict[str, Any]
    buffer: Buffer
    base: Base  # the weights that it was made on


class Publisher:
    """Owns the checks on the way into the store. The other ways to publish build on it."""

    def __init__(self, settings: Settings, model: ModelInfo, store: VersionStore) -> None:
        with imports.for_good():  # These load torch, which the other deployments do not need.
            from weights.validate.layout import Layout
            from weights.validate.lora import LoraChecker

        if settings.unversioned and store.latest_of_each():
            raise SetupError(f"{UNVERSIONED}, and {store.root} has some: use another state_dir")
        self.settings = settings
        self.model = model
        self.store = store
        self.lora = LoraChecker(model)
        self.layout = Layout(model)
        self.router_refusals: dict[str, Refusal] = {}  # of the pools whose backend is `auto`
        self._lineage = Lineage(model, store, bool(settings.own_copies))

    @uninterrupted
    async def publish(self, request: PublishRequest) -> int:
        async with self.store.transaction():
            if made_before := self.check_request(request):
                return made_before
            base = self.store.current_base(request.policy, request.run)
            return await self.add_adapter(request, (request.config, request.tensors), base)

    async def add_adapter(self, request: NewVersionRequest, adapter: Export, base: Base) -> int:
        """Check and store, in the caller's transaction. The adapter itself may overrule `base`."""
        checked = await asyncio.to_thread(self._check_adapter, *adapter, base)
        return await self.store.add_adapter(request, *checked)

    def check_request(self, request: NewVersionRequest) -> int | None:
        """Raises if the request is refused. If it was sent before, returns the version it made."""
        policy = request.policy
        if self.settings.unversioned:
            raise InvalidRequest(UNVERSIONED)
        if self.model.gguf:
            raise InvalidAdapter("the graph's model is a GGUF file, and takes no weights")
        if not (0 < len(policy) <= MAX_POLICY_NAME and policy.isprintable()) or "@" in policy:
            raise InvalidRequest(
                f"a policy's name is 1 to {MAX_POLICY_NAME} printable characters, without '@'",
                "policy",
            )
        if policy == self.model.name != DEFAULT_POLICY:
            raise InvalidRequest("a policy cannot have the model's name", "policy")
        _check_metadata(request.metadata)
        for record in self.store.versions(policy):
            if record.request_id == request.request_id:
                return record.key.number
        if request.expect_latest not in (None, latest := self.store.latest(policy)):
            raise VersionConflict(
                f"the latest version of {policy!r} is {latest}, not {request.expect_latest}",
                "expect_latest",
            )
        return None

    def _check_adapter(self, config: dict[str, Any], tensors: Buffer, usual_base: Base) -> _Checked:
        if len(tensors) > self.settings.max_adapter_bytes:
            raise InvalidAdapter(f"the adapter has {len(tensors) >> 20} MB, over max_adapter_mb")
        matrices, _ = unpack(tensors)
        base_layers = {name: matrices.pop(name) for name in self.lora.base_layers(config, matrices)}
        stored_config, adapter = self.lora.check(config, matrices)
        for pool, refusal in (self.settings.refusals | self.router_refusals).items():
            if reason := refusal(adapter):
                raise InvalidAdapter(f"pool {pool!r} cannot serve this adapter: {reason}")
        base = self._lineage.choose(config, usual_base)
        if base_layers:
            self._lineage.check_saved(base, base_layers, self.layout.tied)
        return _Checked(stored_config, to_buffer(adapter), base)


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
