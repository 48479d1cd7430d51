"""Reaches the graph over HTTP."""

import contextlib
import copy
import json
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic_core import PydanticSerializationError

from rollgraph.errors import InvalidRequest, RollgraphError, Unavailable
from rollgraph.process.forks import PerProcess
from rollgraph.protocol.wire import (
    Disconnected,
    Failure,
    PublishRequest,
    Rep,
    Req,
    Route,
    UploadRequest,
)

if TYPE_CHECKING:  # An engine's process imports this package, and may not have httpx.
    import httpx

API_KEY, ADMIN_KEY = "ROLLGRAPH_API_KEY", "ROLLGRAPH_ADMIN_KEY"  # environment variables
ERROR_LINE = b'{"error"'
UPLOAD_CHUNK_BYTES = 1 << 20
HEARTBEAT_S = 5.0  # the server sends a space when it has had nothing to say for this long
SILENCE_S = 30.0  # with not even that, the connection is taken to be dead


class HttpTransport:
    """Posts to `/rpc/<method>`. A stream is JSON lines, and a blank line marks its end."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        import httpx

        self.url: str | None = url.rstrip("/").removesuffix("/v1")
        self._query: dict[str, str] = {}
        connect = partial(
            httpx.AsyncClient,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(SILENCE_S, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            verify=httpx.create_ssl_context(),  # SSL_CERT_FILE counts on loopback too
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),
        )
        self._http = PerProcess(connect)

    async def call(self, route: Route[Req, Rep], request: Req) -> Rep:
        async with self._post(route, request) as response:
            body = (await response.aread()).lstrip()
            if body.startswith(ERROR_LINE):  # a heartbeat had sent the status already
                raise _error(body, response)
            if not body:
                raise Disconnected(f"the reply from {self.url} broke off")
            return route.reply_json.validate_json(body)

    async def stream(self, route: Route[Req, Rep], request: Req) -> AsyncGenerator[Rep, None]:
        async with self._post(route, request) as response:
            complete = False
            async for line in _lines(response):
                if line.startswith(ERROR_LINE):
                    raise _error(line, response)
                if line:
                    yield route.reply_json.validate_json(line)
                complete = not line
            if not complete:
                raise Disconnected(f"the reply from {self.url} broke off")

    def to(self, listed: str) -> "HttpTransport":
        other = copy.copy(self)
        other._query = {"model": listed}
        return other

    async def close(self) -> None:
        await self._http.get().aclose()

    @contextlib.asynccontextmanager
    async def _post(self, route: Route[Req, Rep], request: Req) -> AsyncIterator["httpx.Response"]:
        import httpx

        content: bytes | AsyncIterator[bytes]
        if isinstance(request, PublishRequest | UploadRequest):
            head = _dump(route, replace(request, tensors=None))
            content, kind = _upload(head, memoryview(request.tensors)), "application/octet-stream"
        else:
            content, kind = _dump(route, request), "application/json"
        url, headers = f"{self.url}/rpc/{route.method}", {"content-type": kind}
        try:
            async with self._http.get().stream(
                "POST", url, content=content, headers=headers, params=self._query
            ) as response:
                if response.status_code != 200:
                    raise _error(await response.aread(), response)
                yield response
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            silence = Disconnected(f"rollgraph at {self.url} was silent for {SILENCE_S:g} s")
            silence.silent_s = SILENCE_S
            raise silence from None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):  # waiting will not mend that
                raise Unavailable(f"{self.url} is not trusted: {error}") from None
            raise Disconnected(f"cannot reach rollgraph at {self.url}: {error!r}") from None


def _dump(route: Route[Req, Rep], request: Req) -> bytes:
    try:
        return route.request_json.dump_json(request, exclude_unset=True)
    except PydanticSerializationError as error:
        raise InvalidRequest(f"the request cannot be sent as JSON: {error}") from None


async def _upload(head: bytes, tensors: memoryview) -> AsyncIterator[bytes]:
    yield head + b"\n"
    for start in range(0, len(tensors), UPLOAD_CHUNK_BYTES):
        yield bytes(tensors[start : start + UPLOAD_CHUNK_BYTES])


async def _lines(response: "httpx.Response") -> AsyncIterator[bytes]:
    # httpx's own line reader also splits at U+2028 and its like, which sampled text may hold.
    parts: list[bytes] = []
    async for chunk in response.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*parts, end]).lstrip()  # without the heartbeats
            parts.clear()
        parts.append(rest)


def _error(body: bytes, response: "httpx.Response") -> RollgraphError:
    try:
        error = json.loads(body)["error"]
        return Failure(error["code"], error["message"], error["param"]).error()
    except (ValueError, KeyError, TypeError):
        # Not ours: Serve's proxy answers like this while the ingress is not there.
        text = f"{response.url} answered {response.status_code}: {body[:200]!r}"
        passing = response.status_code == 404 or response.status_code >= 500
        return Disconnected(text) if passing else Unavailable(text)
