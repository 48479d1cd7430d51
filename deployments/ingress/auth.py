"""Who may call: API keys, and no web page from another origin."""

import base64
import contextlib
import hashlib
import hmac
import ipaddress
import os
import re
import socket
from contextvars import ContextVar
from urllib.parse import urlsplit

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.responses import error_response
from rollgraph.errors import Unauthorized
from rollgraph.transport.http import ADMIN_KEY, API_KEY

# The dashboard's own files hold no data, and the page must load before it can ask for a key.
_PUBLIC = re.compile(r"/dashboard(/|/static/[\w.-]+)?")

_restricted = ContextVar("restricted", default=True)


def key_digests() -> dict[str, bytes]:
    """Digests of the keys in the environment. Serve stores its arguments, so they hold no key."""
    keys = {name: os.environ.get(name, "").strip() for name in (API_KEY, ADMIN_KEY)}
    return {name: hashlib.sha256(os.fsencode(key)).digest() for name, key in keys.items() if key}


def is_restricted() -> bool:
    """Whether the caller of the present request lacks an admin key that the server has."""
    return _restricted.get()


def require_admin() -> None:
    if is_restricted():
        raise Unauthorized(f"this route changes the graph, and needs the key in {ADMIN_KEY}")


ADMIN = [Depends(require_admin)]


def route_path(scope: Scope) -> str:
    """The path without Serve's route prefix."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def is_known(request: Request) -> bool:
    """Whether the caller may use the server. Only on /health can this be false."""
    return bool(request.scope["rollgraph.known"])


class AuthMiddleware:
    """Middleware, so that a route is guarded without having to ask for it."""

    def __init__(self, app: ASGIApp, digests: dict[str, bytes], allowed_hosts: list[str]) -> None:
        self._app = app
        self._digests = digests
        hosts = ("localhost", socket.gethostname(), *allowed_hosts)
        self._hosts = {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _PUBLIC.fullmatch(route_path(scope)):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        explicit, basic = self._held_keys(headers)
        held = explicit | basic
        known = bool(held) or API_KEY not in self._digests
        admin = ADMIN_KEY in held or (known and ADMIN_KEY not in self._digests)
        answer = self._app
        path = route_path(scope)
        # A key is proof enough, except a Basic one: a browser sends that by itself, for any page.
        if not explicit and (reason := self._foreign(scope, headers)):
            answer = error_response(Unauthorized(reason), 403, path)
        elif not known and path != "/health":
            reason = f"send the key in {API_KEY} as 'Authorization: Bearer <key>', or x-api-key"
            answer = error_response(Unauthorized(reason), 401, path)
        _restricted.set(not admin)
        await answer({**scope, "rollgraph.known": known}, receive, send)

    def _held_keys(self, headers: Headers) -> tuple[set[str], set[str]]:
        """The names of the keys that the caller sent: explicitly, and as a Basic password."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        secret = key.strip().encode("latin-1")
        explicit = self._matching(headers.get("x-api-key", "").encode("latin-1"))
        basic: set[str] = set()
        if scheme.lower() == "bearer":
            explicit |= self._matching(secret)
        elif scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                basic = self._matching(base64.b64decode(secret).partition(b":")[2])
        return explicit, basic

    def _matching(self, secret: bytes) -> set[str]:
        digest = hashlib.sha256(secret).digest()
        return {name for name, own in self._digests.items() if hmac.compare_digest(digest, own)}

    def _foreign(self, scope: Scope, headers: Headers) -> str | None:
        """Why the request may come from somebody else's web page."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host:
            return f"a page from {origin!r:.100} may not call this server"
        # An <img> sends no origin.
        if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return "a page from another site may not call this server"
        # A page can point its own name at 127.0.0.1, and so seem to be of our origin.
        bound = _address((scope.get("server") or [""])[0])
        if origin is None and not (bound and bound.is_loopback):
            return None
        try:
            name = urlsplit(f"//{host}").hostname or "localhost"
        except ValueError:
            name = host
        if _address(name) or not self._hosts.isdisjoint((name, "*")):
            return None
        return f"the host {name!r:.100} is not in allowed_hosts"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
