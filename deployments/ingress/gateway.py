"""What every protocol needs: the way to the graph, and request bodies."""

import asyncio
import importlib
import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVarTuple

from starlette.requests import Request

from deployments.ingress.auth import is_restricted
from deployments.ingress.responses import Json
from deployments.protocol import ReplyStyle, RouterApi
from deployments.settings import GraphSettings
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidAdapter, InvalidRequest, UnknownVersion
from rollgraph.export.sender import Sender
from rollgraph.protocol import wire
from rollgraph.protocol.limits import MAX_DEPTH
from rollgraph.protocol.wire import Rep, Req, Route
from rollgraph.transport.base import retrying
from rollgraph.transport.runtime import HandleTransport, Runtime
from weights.api import CurrentVersion, WeightsApi
from weights.model.info import ModelInfo

MB = 1 << 20

Args = TypeVarTuple("Args")


@dataclass(frozen=True)
class ServedModel:
    model: ModelInfo
    chat_template: str
    reply_style: ReplyStyle
    vocabulary: Vocabulary


class _CallerTransport(HandleTransport):
    """Tells the graph whether the HTTP caller has the admin key, whatever its request claims."""

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep:
        return await super().call(route, self._stamped(request))

    def stream(self, route: Route[Req, Rep], request: Req) -> AsyncGenerator[Rep, None]:
        return super().stream(route, self._stamped(request))

    def _stamped(self, request: Req) -> Req:
        if isinstance(request, wire.WithOrigin):
            request.restricted = is_restricted()
        return request


class Gateway:
    """Owns the connection to one model's deployments. The default model's has the others'."""

    def __init__(
        self, runtime: Runtime, settings: GraphSettings, listed: Sequence[GraphSettings] = ()
    ) -> None:
        self.transport = _CallerTransport(runtime, settings.listed)
        self.router = self.transport.remote(wire.ROUTER).typed(RouterApi)
        self.weights = self.transport.remote(wire.WEIGHTS).typed(WeightsApi)
        self.listed = {own.model: Gateway(runtime, own) for own in listed}
        self.settings = settings
        self.sender = Sender()
        self._served: ServedModel | None = None
        self._describing = asyncio.Lock()

    def for_model(self, model: object) -> "Gateway":
        """The gateway for a request's `model`: one of the config's `models`, or else this one."""
        name = wire.named_model(model, self.listed)
        return self.listed[name] if name else self

    def for_listed(self, listed: str | None) -> "Gateway":
        """The same for a name that must be in `models`, if it is given."""
        if listed is not None and listed not in self.listed:
            raise UnknownVersion(f"the setting models has no {listed!r:.200}", "model")
        return self.for_model(listed)

    async def served(self) -> ServedModel:
        """Raises the cause if the graph could not start."""
        async with self._describing:
            if self._served is None:
                model, template, style = await retrying(self.router.describe)
                # Or the first reply with tools would stop all others while it imports this.
                await asyncio.to_thread(importlib.import_module, "transformers.utils.chat_parsing")
                vocabulary = await asyncio.to_thread(Vocabulary.from_json, model.tokenizer_json)
                self._served = ServedModel(model, template, style, vocabulary)
        return self._served

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep:
        return await self.ask(self.transport.call, route, request)

    async def ask(self, method: Callable[[*Args], Awaitable[Rep]], *args: *Args) -> Rep:
        """Call a method of `router` or `weights`, again if its deployment restarts."""
        await self.served()
        return await retrying(lambda: method(*args))

    async def active(self, *, or_named: bool = False) -> CurrentVersion:
        return await self.ask(self.weights.current_version, or_named)

    async def max_model_len(self) -> int:
        """Unless the config sets it, it depends on the replicas' memory."""
        return self.settings.max_model_len or (await self.call(wire.HEALTH, None))["max_model_len"]

    async def is_paused(self) -> bool:
        status = await self.call(wire.STATUS, None)
        return any(pause["policy"] is None for pause in status["paused"])

    async def is_asleep(self) -> bool:
        return bool((await self.call(wire.STATUS, None))["asleep"])

    async def dtype(self) -> str:
        """As torch names it. Of pools that differ, the least exact."""
        replicas = (await self.call(wire.STATUS, None))["replicas"]
        found = {replica["dtype"] for replica in replicas} | {self.settings.dtype}
        names = [f"torch.{name}" for name in ("bfloat16", "float16", "float32") if name in found]
        return names[0] if names else "auto"

    async def body(self, request: Request, limit: str = "max_body_mb") -> bytearray:
        most = getattr(self.settings, limit)
        body = bytearray()
        kind = InvalidAdapter if limit == "max_adapter_mb" else InvalidRequest
        too_large = kind(f"the request's body is over {limit}, {most:g}", limit)
        if int(request.headers.get("content-length", 0)) > most * MB:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > most * MB:
                raise too_large
        return body

    async def json_object(self, request: Request) -> Json:
        """The body, without its nulls. No body is an empty object."""
        try:
            text = (await self.body(request)).decode("utf-8-sig")
            body = json.loads(text or "{}")
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise InvalidRequest("the body must be a JSON object")
        if text.count("{") + text.count("[") > MAX_DEPTH:
            _check_depth(body)
        if re.search(r"\\u[dD][89a-fA-F]", text):
            _check_unicode(body)
        return without_nulls(body)


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _check_depth(body: Json) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if type(item) is dict else item for item in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
    if level:
        raise InvalidRequest(f"the body is nested more than {MAX_DEPTH} deep")


def _check_unicode(body: Json) -> None:
    """JSON can spell half of a surrogate pair, which is no text."""
    for key, value in body.items():
        try:
            json.dumps([key, value], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            name = key.encode(errors="replace").decode()
            raise InvalidRequest(f"{name} is not valid Unicode", name) from None
