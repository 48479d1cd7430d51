"""The router's and the client's answers to failures. tests/faults has those that need processes."""

import asyncio
import contextlib
import itertools
import time

import pytest

from deployments.protocol import Ack, ReplicaInfo, Report
from rollgraph import Prompt, Unavailable
from rollgraph.protocol import wire
from tests.support import memory
from tests.support.faults import RAISES, FaultyReplica
from tests.support.graphs import eventually, pool
from tests.support.models import assert_true_to, ids

LONG = {"max_tokens": 8, "ignore_eos": True, "seed": 0}


def test_a_router_that_was_frozen_blames_no_replica(graph):
    fleet, loop = graph.instance("router")._fleet, graph.ready_process("router").loop

    async def review_after(silence_s, frozen):
        for link in fleet._links.values():
            link.heard_at -= silence_s
        fleet._reviewed_at = time.monotonic() - silence_s * frozen
        await fleet.review()
        return len(fleet.ready_replicas())

    for frozen, left in [(True, 2), (False, 0)]:
        assert asyncio.run_coroutine_threadsafe(review_after(1000, frozen), loop).result() == left


def test_a_replica_that_attaches_again_with_no_goodbye_has_one_seat(graph):
    async def seats_after_attaching_twice():
        info = ReplicaInfo(id="twice", pool="cpu", backend="torch", node="", pid=0)
        router = memory.Runtime(graph).remote(wire.ROUTER)
        async with contextlib.AsyncExitStack() as stack:
            for session in ("old", "new"):
                orders = router.stream("attach", session, info)
                await anext(await stack.enter_async_context(contextlib.aclosing(orders)))
            return await asyncio.to_thread(graph.client.status)

    status = asyncio.run(seats_after_attaching_twice())
    assert [replica["id"] for replica in status["replicas"]].count("twice") == 1


def test_a_call_that_was_never_acknowledged_is_new_and_names_its_version(
    graph, tiny, policy, monkeypatch
):
    graph.client.publish(tiny.adapter(1), policy=policy)
    with graph.connect("http") as over_http:
        transport = over_http._async._transport
        stream = transport.stream

        async def lose_the_first_update(route, request):
            monkeypatch.undo()
            async with contextlib.aclosing(stream(route, request)) as updates:
                assert [prompt.version for prompt in (await anext(updates)).accepted] == [1]
            await asyncio.to_thread(graph.client.publish, tiny.adapter(2), policy=policy)
            raise wire.Disconnected("injected")
            yield

        monkeypatch.setattr(transport, "stream", lose_the_first_update)
        [group] = over_http.generate([ids(5)], **LONG, policy=policy)
    assert [span.version for span in group.rollouts[0].weight_versions] == [2]
    assert_true_to(tiny.adapter(2), group, unlike=tiny.adapter(1))


def test_a_publish_whose_reply_was_lost_makes_one_version(graph, tiny, policy, monkeypatch):
    with graph.connect(policy=policy) as client:
        transport = client._async._transport
        call, sends = transport.call, itertools.count()

        async def lose_the_reply(route, request):
            reply = await call(route, request)
            if next(sends):
                return reply
            await asyncio.to_thread(graph.kill, "weights")
            raise wire.Disconnected("injected")

        monkeypatch.setattr(transport, "call", lose_the_reply)
        assert client.publish(tiny.adapter(1), expect_latest=0) == 1
        assert [version.number for version in client.versions()] == [1]
        assert_true_to(tiny.adapter(1), client.generate([ids(5)], n=2, max_tokens=3)[0])


def test_a_pause_outlasts_the_router_and_binds_a_new_replica(graph):
    client, victims = graph.client, [graph.replicas()[0], "router"]
    client.pause("keep")
    future = client.submit(ids(5), n=2, max_tokens=2)
    for victim in victims:
        graph.kill(victim)
    eventually(lambda: client.status()["queued"] == 2)
    graph.wait_for_replicas(2)
    assert (graph.running(), future.done()) == (0, False)
    client.resume()
    assert len(future.result(60).rollouts) == 2


def test_work_that_no_pool_can_run_fails_with_the_cause(micro):
    pools = [pool("far", min_replicas=0, max_replicas=1, resources={"moon": 1})]
    with memory.deploy(model=micro.source, pools=pools, queue_timeout_s=0.3) as graph:
        for call in (
            lambda: graph.client.generate(["a"]),
            lambda: graph.client.score([[5, 6]]),
            graph.client.submit("a").result,
        ):
            with pytest.raises(Unavailable, match=r"queue_timeout_s.*'far' has no node.*1 moon"):
                call()


def test_a_request_that_keeps_killing_replicas_fails_by_name(micro):
    prompts = [*"abcdef", Prompt([RAISES], n=1)]
    with memory.deploy(FaultyReplica, model=micro.source, pools=[pool("cpu", replicas=2)]) as graph:
        graph.wait_for_replicas(2)
        *neighbours, poison = graph.client.generate(prompts, n=2, max_tokens=5, ignore_eos=True)
    assert poison.rollouts[0].finish_reason == "error"
    assert "4 replicas were lost running it" in poison.rollouts[0].error
    for group in neighbours:
        assert {rollout.finish_reason for rollout in group.rollouts} == {"length"}
        assert_true_to(micro.base, group)


def test_a_command_waits_for_its_acknowledgement_or_for_the_loss_of_the_replica(graph):
    async def main():
        info = ReplicaInfo(id="mute", pool="cpu", backend="torch", node="", pid=0, state="ready")
        router = memory.Runtime(graph).remote(wire.ROUTER)

        async def reset():
            resetting = asyncio.create_task(router.call("reset_prefix_caches"))
            while not (commands := await anext(stream)).acknowledged:
                pass
            [command_id] = commands.acknowledged
            await router.call("report", Report("mute", info, []))
            assert not resetting.done()
            return resetting, command_id

        async with contextlib.aclosing(router.stream("attach", "mute", info)) as stream:
            await anext(stream)
            for ack, emptied in [(Ack(), True), (Ack("it is busy"), False)]:
                resetting, command_id = await reset()
                await router.call("report", Report("mute", info, [], {command_id: ack}))
                assert await resetting is emptied
            resetting, _ = await reset()
        assert await resetting is True

    asyncio.run(main())
