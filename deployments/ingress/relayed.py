"""Answers an HTTP request that came over a link, from `rollgraph/transport/proxy.py`."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.types import ASGIApp, Message, Scope

MAX_UNSENT = 1 << 16  # bytes of a stream. Past that it waits, and its news gathers in the router.


async def answer(app: ASGIApp, scope: Scope, body: bytes) -> AsyncGenerator[list[Message], None]:
    """The reply's ASGI messages, as many at a time as are ready. Closing this cancels `app`."""
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": body})
    unsent: list[Message] = []
    unsent_bytes = 0
    news, taken = asyncio.Event(), asyncio.Event()

    async def send(message: Message) -> None:
        nonlocal unsent_bytes
        unsent.append(message)
        unsent_bytes += len(message.get("body", b""))
        news.set()
        if unsent_bytes > MAX_UNSENT and message.get("more_body"):
            taken.clear()
            await taken.wait()

    answering = asyncio.ensure_future(app(scope, incoming.get, send))
    answering.add_done_callback(lambda _: news.set())
    try:
        while unsent or not answering.done():
            await news.wait()
            news.clear()
            messages, unsent, unsent_bytes = unsent, [], 0
            taken.set()
            if messages:
                yield messages
        answering.result()
    finally:
        answering.cancel()
