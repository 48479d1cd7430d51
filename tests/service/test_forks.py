"""A client in a forked child, as in a DataLoader's worker."""

import math
import multiprocessing

import pytest

from rollgraph import Unavailable
from tests.support.graphs import eventually
from tests.support.models import assert_true_to, ids

SHORT = {"max_tokens": 4, "ignore_eos": True}


def in_a_fork(work):
    """What `work` returns or raises there."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(work())
        except Exception as error:
            theirs.send(error)

    child = context.Process(target=run)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def test_over_http_it_works_and_closing_it_leaves_the_parent_alone(graph, tiny):
    with graph.connect("http") as client:

        def work():
            with client:
                return [
                    *client.generate([ids(5)], **SHORT),
                    client.submit(ids(6), **SHORT).result(),
                ]

        for group in in_a_fork(work):
            assert_true_to(tiny.base, group)

        graph.steps_left = 0
        future, iterator = client.submit(ids(7), **SHORT), client.as_completed([ids(8)], **SHORT)
        eventually(graph.running)
        assert "this future belongs to" in str(in_a_fork(future.result))
        assert "this iterator belongs to" in str(in_a_fork(lambda: next(iterator)))
        assert in_a_fork(client.close) is None
        graph.steps_left = math.inf
        for group in (future.result(60), *iterator):
            assert_true_to(tiny.base, group)


@pytest.mark.parametrize("how", ["generate", "submit"])
def test_over_handles_it_raises_at_once(graph, tiny, how):
    with graph.connect() as client:

        def work():
            with client:
                return client.generate(["a"]) if how == "generate" else client.submit("a").result()

        error = in_a_fork(work)
        assert isinstance(error, Unavailable)
        assert "not connected by URL" in str(error)
        assert_true_to(tiny.base, client.generate([ids(5)], **SHORT)[0])
