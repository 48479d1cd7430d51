"""The limits that the config sets."""

import httpx
import pytest

from rollgraph import InvalidAdapter, InvalidRequest, Overloaded
from tests.support import memory
from tests.support.graphs import eventually, pool
from tests.support.models import sampled


def test_past_each_limit_comes_a_refusal_that_names_it(micro):
    limits = {
        "max_body_mb": 0.1,
        "max_adapter_mb": 0.1,
        "max_prompts": 50,
        "max_n": 40,
        "max_queued": 100,
    }
    with memory.deploy(model=micro.source, pools=[pool("cpu", max_sequences=4)], **limits) as graph:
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
                    each.publish(micro.new_adapter(1, r=64))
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
        sampled([future.result(60) for future in futures])
