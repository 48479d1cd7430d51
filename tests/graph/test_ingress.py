"""The way from Serve's proxy to several ingress replicas, and what they must agree on."""

import concurrent.futures
import itertools
import json
import os
import signal
import socket

import httpx
import pytest
from ray import serve

from rollgraph.transport import links
from rollgraph.transport.proxy import MAX_BODY
from tests.support.graphs import Stream, eventually, pool
from tests.support.models import assert_true_to, ids

SHORT = {"max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def two(cluster, tiny):
    config = {"pools": [pool("cpu")], "adapter_roots": [str(cluster.home)], "ingress_replicas": 2}
    with cluster.deploy(model=tiny.source, **config) as graph:
        graph.wait_for_replicas(1)
        eventually(lambda: take_turns(graph))
        yield graph


def answerer(graph):
    return httpx.get(f"{graph.url}/v1/status").json()["ingress"]["pid"]


def take_turns(graph):
    """Requests that go over links alternate. Serve's own choice is random."""
    pids = [answerer(graph) for _ in range(16)]
    return all(one != other for one, other in itertools.pairwise(pids))


def post(graph, path, **body):
    return httpx.post(f"{graph.url}{path}", json=body)


def test_what_one_replica_is_told_the_other_knows(two, tiny, policy, cluster):
    tiny.adapter(1).save_pretrained(folder := cluster.home / policy)
    load = {"lora_name": policy, "lora_path": str(folder)}
    assert [post(two, "/v1/load_lora_adapter", **load).status_code for _ in "ab"] == [200, 400]

    chat, tokens = [{"role": "user", "content": "Hello"}], []
    for _ in range(3):
        body = {"model": policy, "messages": chat, "return_token_ids": True, **SHORT}
        reply = post(two, f"/sessions/{policy}/v1/chat/completions", **body).json()
        [choice] = reply["choices"]
        tokens = reply["prompt_token_ids"] + choice["token_ids"]
        chat += [choice["message"], {"role": "user", "content": "Go on"}]
    [trajectory] = two.client.trajectory(policy)
    assert (trajectory.token_ids, len(trajectory.turns)) == (tokens, 3)

    def totals():
        lines = httpx.get(f"{two.url}/metrics").text.splitlines()
        return [line for line in lines if line.startswith("rollgraph") and "_total" in line]

    assert eventually(lambda: totals() == totals() != [])


def test_a_request_is_aborted_through_the_other_replica(two):
    two.client.pause("keep")
    try:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(post, two, "/v1/completions", prompt="a", request_id="mine")
            eventually(lambda: two.client.status()["queued"])
            assert post(two, "/abort_requests", request_ids=["mine"]).json()["aborted"] == 1
            assert waiting.result().json()["choices"][0]["finish_reason"] == "abort"
    finally:
        two.client.resume()


def test_a_python_client_publishes_and_samples_through_both(two, tiny, policy):
    with two.connect("http", policy=policy) as client:
        client.publish(tiny.base)
        client.publish(tiny.adapter(1))
        futures = [client.submit(ids(5, i), **SHORT) for i in range(4)]
        for future in futures:
            assert_true_to(tiny.adapter(1), future.result(120))


def test_a_relayed_reply_is_the_one_that_serve_would_give(two, tiny):
    body = json.dumps({"prompt": ids(5), "seed": 0, "logprobs": 0, **SHORT})
    url, headers = f"{two.url}/v1/completions", {"x-request-id": "mine"}
    small, large = (httpx.post(url, content=body + " " * n, headers=headers) for n in (0, MAX_BODY))
    assert small.json()["choices"][0]["text"] == large.json()["choices"][0]["text"]
    assert small.headers.keys() == large.headers.keys()
    assert small.headers["x-request-id"] == "mine"
    with Stream(two, prompt=ids(5), n=2, max_tokens=40, ignore_eos=True) as stream:
        assert_true_to(tiny.base, stream.finish())


def test_a_caller_who_hangs_up_stops_relayed_work(two):
    url, body = httpx.URL(f"{two.url}/v1/completions"), '{"prompt": "a"}'
    head = f"POST {url.path} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(body)}\r\n\r\n"
    two.client.pause("keep")
    try:
        with socket.create_connection((url.host, url.port)) as caller:
            caller.sendall((head + body).encode())
            eventually(lambda: two.client.status()["queued"])
        eventually(lambda: not two.client.status()["queued"])
    finally:
        two.client.resume()


def test_a_caller_that_cannot_open_a_link_goes_through_serve(two, tiny, monkeypatch):
    async def firewall(*_):
        raise TimeoutError

    monkeypatch.setattr(links.Link, "open", firewall)
    with two.connect() as client:
        assert_true_to(tiny.base, client.generate([ids(5)], **SHORT)[0])


@pytest.mark.extended
def test_another_applications_requests_are_left_to_serve(two, cluster):
    @serve.deployment(name="ingress", ray_actor_options={"num_cpus": 0})
    class Other:
        calls = 0

        def invoke(self, *_):
            self.calls += 1

        def __call__(self):
            return self.calls

    serve.run(Other.bind(), name="other", route_prefix=f"/{two.app}/other")
    try:
        assert [httpx.get(f"{two.url}/other").text for _ in range(5)] == ["0"] * 5
    finally:
        serve.delete("other")


@pytest.mark.extended
def test_one_replica_goes_on_when_the_other_is_killed(two):
    victim = answerer(two)
    os.kill(victim, signal.SIGKILL)
    eventually(lambda: post(two, "/v1/completions", prompt="a", **SHORT).is_success)
    assert victim not in {answerer(two) for _ in range(4)}
    eventually(lambda: take_turns(two), 200)
