"""An HTTP request's way from the proxy's middleware to the ingress, when something goes wrong."""

import asyncio

import pytest
import ray

from deployments.ingress import relayed
from rollgraph.transport import proxy
from rollgraph.transport.links import Link
from rollgraph.transport.streams import Streaming

START = {"type": "http.response.start", "status": 200, "headers": []}
CHUNK = {"type": "http.response.body", "body": bytes(relayed.MAX_UNSENT), "more_body": True}


class Ingress(Streaming):
    """Its application sends the messages that a request's scope has, and then waits or fails."""

    def __init__(self):
        super().__init__()
        self.sent, self.begun, self.ended = 0, asyncio.Event(), asyncio.Event()

    async def _watch(self, liveness_ref):
        """The proxy does not die here."""

    def answer_http(self, scope, body):
        return relayed.answer(self._app, scope, body)

    async def link(self):
        return await Link.open(await self.open_link([None]), None, "ingress")

    async def _app(self, scope, receive, send):
        self.begun.set()
        try:
            for message in scope["messages"]:
                await send(message)
                self.sent += 1
            if scope["fails"]:
                raise KeyError("injected")
            await asyncio.Future()
        finally:
            self.ended.set()


class Caller:
    def __init__(self, remote, messages, fails=False, reads=True):
        self.says, self.got, self._reads = asyncio.Queue(), [], reads
        self.says.put_nowait({"type": "http.request"})
        scope = {"type": "http", "messages": messages, "fails": fails}
        self.relaying = asyncio.create_task(remote.relay(scope, self.says.get, self._send))

    async def _send(self, message):
        self.got.append(message)
        if not self._reads:
            await asyncio.Future()


@pytest.fixture
def relay(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")

    async def run(test):
        ingress = Ingress()
        remote = proxy._Ingress(await ingress.link(), None)
        await test(ingress, remote)
        assert not (ingress._streams or remote.open_requests)

    return lambda test: asyncio.run(run(test))


def test_a_stream_waits_for_a_caller_who_does_not_read_and_ends_when_it_leaves(relay):
    async def test(ingress, remote):
        caller = Caller(remote, [START, *[CHUNK] * 1000], reads=False)
        await ingress.begun.wait()
        await asyncio.sleep(0.1)
        caller.says.put_nowait({"type": "http.disconnect"})
        await asyncio.gather(caller.relaying, ingress.ended.wait())
        assert ingress.sent < 10

    relay(test)


def test_a_reply_that_fails_halfway_is_not_made_to_look_whole(relay):
    async def test(ingress, remote):
        caller = Caller(remote, [START, CHUNK], fails=True)
        await caller.relaying
        assert caller.got == [START, CHUNK]

    relay(test)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_retired_link_closes_after_its_last_request(relay, is_busy):
    async def test(ingress, remote):
        if is_busy:
            caller = Caller(remote, [START])
            await ingress.begun.wait()
        await remote.retire()
        assert remote.link.is_open == is_busy
        if is_busy:
            caller.says.put_nowait({"type": "http.disconnect"})
            await asyncio.gather(caller.relaying, ingress.ended.wait())
        assert not remote.link.is_open

    relay(test)


def test_a_broken_link_gives_an_error_and_the_next_link_ends_the_work(relay):
    async def test(ingress, remote):
        caller = Caller(remote, [])
        await ingress.begun.wait()
        await remote.link.close()
        await caller.relaying
        assert caller.got[0]["status"] == 500
        remote.relink(await ingress.link())
        await ingress.ended.wait()

    relay(test)
