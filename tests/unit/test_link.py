"""A replica's link, with a router that dies."""

import asyncio
import contextlib
import gc
from unittest.mock import Mock

from deployments.protocol import Commands, ReplicaInfo
from deployments.replica.link import RouterLink
from rollgraph.protocol.wire import Disconnected


class DyingRouter:
    """Its stream ends during a report, and that call fails while it is being cancelled."""

    def __init__(self):
        self.dead, self.attachments = asyncio.Event(), 0

    async def attach(self, connection_id, info):
        self.attachments += 1
        yield Commands()
        await self.dead.wait()
        raise Disconnected("the router died")

    async def report(self, report):
        self.dead.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        raise Disconnected("the router died")


def test_a_routers_death_leaves_no_error_for_asyncio_to_log():
    async def run():
        logged, router = [], DyingRouter()
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))

        def info():
            state = "draining" if router.dead.is_set() else "ready"
            return ReplicaInfo(id="a", pool="p", backend="torch", node="n", pid=1, state=state)

        link = RouterLink(router, info, hang_timeout_s=60)
        link.serve(Mock(), Mock())
        await link.run()
        gc.collect()
        return logged, router.attachments

    assert asyncio.run(run()) == ([], 1)
