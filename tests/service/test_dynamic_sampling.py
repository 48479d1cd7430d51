"""A sampler gives exactly so many kept groups, and loses none of the work that it has begun."""

import asyncio
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollgraph import InvalidRequest, Prompt, PromptTooLong, RollgraphError
from tests.support.graphs import eventually
from tests.support.models import CONTEXT, assert_spans_true, assert_true_to, ids, sampled


def numbered(count=None):
    return (Prompt(ids(3, i), i) for i in itertools.islice(itertools.count(), count))


def test_every_prompt_is_judged_once_and_every_kept_group_is_handed_out(client, tiny):
    judged = []

    def keep(group):
        assert threading.current_thread() is threading.main_thread()
        judged.append(group.metadata)
        return group.metadata % 3 == 0

    sampler = client.sampler(numbered(20), keep, n=2, max_tokens=3)
    batches = [sampler.take(3) for _ in range(4)]
    assert [len(batch) for batch in batches] == [3, 3, 1, 0]
    groups = sampled([group for batch in batches for group in batch])
    assert sorted(group.index for group in groups) == list(range(0, 20, 3))
    assert (sorted(judged), sampler.dropped) == (list(range(20)), 13)
    for group in groups:
        assert group.prompt_token_ids == ids(3, group.metadata)
        assert_true_to(tiny.base, group)


@pytest.mark.parametrize("version", [None, 1])
def test_a_long_rollout_is_carried_into_the_next_call(graph, tiny, policy, version):
    client = graph.client
    client.publish(tiny.adapter(1), policy=policy)
    before = client.status()["totals"]["tokens"]

    def keep(group):
        return eventually(lambda: client.status()["totals"]["tokens"] > before + 1)  # Both began.

    def one_more_step():
        graph.steps_left = 1
        return taking.done()

    graph.steps_left = 0
    prompts = [Prompt(ids(5), "long", max_tokens=100), Prompt(ids(4), "short", max_tokens=1)]
    sampler = client.sampler(prompts, keep, policy=policy, ignore_eos=True, version=version)
    with ThreadPoolExecutor(1) as thread:
        taking = thread.submit(sampler.take, 1)
        eventually(one_more_step)
    assert [group.metadata for group in taking.result()] == ["short"]
    client.publish(tiny.adapter(2), policy=policy)
    graph.steps_left = math.inf
    [group] = sampled(sampler.take(1))
    [rollout] = group.rollouts
    assert (group.metadata, group.index, len(rollout.token_ids)) == ("long", 0, 100)
    assert {span.version for span in rollout.weight_versions} == ({1} if version else {1, 2})
    assert_spans_true({1: tiny.adapter(1), 2: tiny.adapter(2)}, group)


def test_a_prompt_starts_for_each_that_ends(graph):
    read, ahead = [], []
    prompts = (read.append(prompt) or prompt for prompt in numbered())

    def keep(group):
        ahead.append(len(read) - len(ahead))
        return len(ahead) % 4 == 0

    assert len(graph.client.sampler(prompts, keep, in_flight=5, max_tokens=2).take(3)) == 3
    assert ahead == [5] * 12


def test_more_is_started_when_few_groups_are_kept(graph):
    read = []
    prompts = (read.append(prompt) or prompt for prompt in numbered())
    sampler = graph.client.sampler(prompts, lambda group: group.index % 5 == 4, max_tokens=1)
    sampler.take(4)
    assert len(read) - sampler.dropped - 4 >= 12


def test_a_seeded_prompt_that_comes_again_draws_anew(graph):
    def draws():
        groups = graph.client.sampler([ids(3)] * 3, bool, max_tokens=4, seed=1).take(3)
        return {tuple(group.rollouts[0].token_ids) for group in groups}

    assert len(first := draws()) == 3 and draws() == first


def test_errors_lose_no_other_work(graph):
    failures = [ZeroDivisionError()]

    def keep(group):
        if failures:
            raise failures.pop()
        return True

    sampler = graph.client.sampler([ids(3), ids(CONTEXT + 1), ids(4)], keep, max_tokens=2)
    raised = set()
    for _ in range(2):
        with pytest.raises((ZeroDivisionError, PromptTooLong)) as error:
            sampler.take(3)
        raised.add(error.type)
    assert len(raised) == 2
    assert sorted(group.index for group in sampled(sampler.take(3))) == [0, 2]


def test_refusals(graph):
    client = graph.client
    with pytest.raises(RollgraphError, match="dropped 5 groups in a row"):
        client.sampler(numbered(), lambda _: False, max_dropped=5, max_tokens=1).take(1)
    for name, call in {
        "prompts": lambda: client.sampler("text", bool),
        "keep": lambda: client.sampler(["a"], None),
        "in_flight": lambda: client.sampler(["a"], bool, in_flight=0),
        "count": lambda: client.sampler(["a"], bool).take(0),
        "deadline_s": lambda: client.sampler(["a"], bool, deadline_s=1).take(1),
    }.items():
        with pytest.raises(InvalidRequest, match=name):
            call()


def test_the_async_client_takes_an_async_stream_and_an_async_test(graph):
    async def prompts():
        for prompt in numbered(9):
            yield prompt

    async def main():
        async with await graph.connect_async() as client:

            async def keep(group):
                return len(await client.score([group])) == 2 and group.metadata % 2

            sampler = client.sampler(prompts(), keep, n=2, max_tokens=2)
            return await asyncio.gather(sampler.take(3), sampler.take(3))

    first, rest = asyncio.run(main())
    assert len(first) == 3 and sorted(group.metadata for group in first + rest) == [1, 3, 5, 7]
