"""Many streams over few polls, with no Ray in between."""

import asyncio

import pytest

from rollgraph import InvalidRequest, RollgraphError
from rollgraph.protocol import wire
from rollgraph.transport.streams import Opening, Poller, Streaming


class Source(Streaming):
    polls = 0

    async def poll(self, asks):
        self.polls += 1
        return await super().poll(asks)

    async def _watch(self, liveness_ref):
        """No reader dies here."""

    async def count(self, end, then=None):
        for number in range(end):
            await asyncio.sleep(0.002)
            yield number
        if then:
            raise then


async def read(poller, id, *args):
    got, ended, opening = [], False, Opening("count", args, None)
    while not ended:
        (items, ended), opening = await poller.next(str(id), opening), None
        got += items
    return got


@pytest.mark.parametrize("streams", [1, 64, 600])
def test_busy_streams_share_polls_and_each_gets_its_own_items_in_order(streams):
    async def run():
        poller = Poller((source := Source()).poll)
        results = await asyncio.gather(*(read(poller, i, 5 + i % 7) for i in range(streams)))
        assert results == [list(range(5 + i % 7)) for i in range(streams)]
        assert source.polls <= max(12, streams)
        assert not source._streams

    asyncio.run(run())


def test_one_streams_error_or_cancellation_leaves_its_neighbours_alone():
    async def run():
        poller = Poller(Source().poll)
        scripts = [(2, InvalidRequest("no")), (1, KeyError("bug")), (10**6,), (30,)]
        refused, broken, left, whole = (
            asyncio.create_task(read(poller, id, *script)) for id, script in enumerate(scripts)
        )
        assert [type(item) for item in await refused] == [int, int, InvalidRequest]
        left.cancel()
        assert type((await broken)[-1]) is RollgraphError
        assert await whole == list(range(30))

    asyncio.run(run())


def test_a_lost_poll_ends_each_of_its_streams_with_the_cause():
    async def lost(asks):
        raise wire.Disconnected("injected")

    async def run():
        poller = Poller(lost)
        readers = read(poller, 1, 3), read(poller, 2, 3)
        for error in await asyncio.gather(*readers, return_exceptions=True):
            assert (type(error), str(error)) == (wire.Disconnected, "injected")

    asyncio.run(run())
