"""The stated limits, and fairness under a huge call."""

import concurrent.futures

import httpx
import psutil
import pytest

from rollgraph import InvalidAdapter, InvalidRequest, Overloaded
from tests.support.graphs import ENDLESS, Stream, eventually, pool
from tests.support.models import ids


def test_past_each_limit_comes_a_refusal_that_names_it(cluster, tiny):
    limits = {
        "max_body_mb": 0.1,
        "max_adapter_mb": 0.1,
        "max_prompts": 50,
        "max_n": 40,
        "max_queued": 100,
    }
    with cluster.deploy(model=tiny.source, pools=[pool("cpu", max_sequences=4)], **limits) as graph:
        client, url = graph.client, f"{graph.url}/v1/completions"
        with graph.connect("http") as over_http:
            for each in (client, over_http):
                for prompts, n, named in [
                    (51, 1, "max_prompts"),
                    (1, 41, "max_n"),
                    (10, 11, "max_queued"),
                ]:
                    with pytest.raises(InvalidRequest, match=named):
                        each.generate(["a"] * prompts, n=n)
                with pytest.raises(InvalidAdapter, match="max_adapter_mb"):
                    each.publish(tiny.new_adapter(1, r=64))
            reply = httpx.post(url, json={"prompt": "a" * 200_000})
            assert (reply.status_code, "max_body_mb" in reply.text) == (400, True)

            client.pause("keep")
            futures = [client.submit("a", n=30, max_tokens=1) for _ in range(3)]
            eventually(lambda: client.status()["queued"] == 90)
            for each in (client, over_http):
                with pytest.raises(Overloaded, match="max_queued"):
                    each.generate(["a"], n=11)
        reply = httpx.post(url, json={"prompt": "a", "n": 11})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        client.resume()
        assert all(len(future.result(60).rollouts) == 30 for future in futures)
        # Submissions that happen to share a call are not judged as one.
        futures = [client.submit("a", max_tokens=1) for _ in range(80)]
        assert all(future.result(60) for future in futures)


def test_an_ordinary_step_is_accepted_and_starves_no_small_call(graph):
    prompts = [ids(4, i) for i in range(1024)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        huge = threads.submit(graph.client.generate, prompts, n=16, max_tokens=1)
        eventually(lambda: graph.client.status()["queued"] > 8000)
        assert graph.client.generate(["small"], max_tokens=1)
        assert graph.client.status()["queued"] > 4000
        assert sum(len(group.rollouts) for group in huge.result()) == 1024 * 16


def test_a_stalled_reader_holds_nothing_in_the_graph(graph):
    router = psutil.Process(graph.client.status()["router"]["pid"])
    with Stream(graph, prompt=ids(4), n=8, **{**ENDLESS, "max_tokens": 500}) as stream:
        stream.read(1)
        before = router.memory_info().rss
        eventually(graph.is_idle, 200)  # its work ends, and frees its seats and its lease
        assert router.memory_info().rss - before < 50 << 20
        assert [len(rollout.token_ids) for rollout in stream.finish().rollouts] == [500] * 8
