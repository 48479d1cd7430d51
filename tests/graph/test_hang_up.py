"""Serve's proxy tells the ingress that a caller has left."""

import json
import socket

import httpx
import pytest

from tests.support.graphs import eventually


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_hangs_up_stops_the_work(graph, policy, tiny, stream):
    graph.client.publish(tiny.adapter(1), policy=policy)
    graph.client.pause("keep", policy)  # so the work can end in no other way
    url = httpx.URL(f"{graph.url}/v1/completions")
    body = json.dumps({"model": policy, "prompt": "a", "n": 3, "stream": stream})
    head = f"POST {url.path} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(body)}\r\n\r\n"
    try:
        with socket.create_connection((url.host, url.port)) as caller:
            caller.sendall((head + body).encode())
            eventually(lambda: graph.client.status()["queued"] == 3)
        eventually(graph.is_idle)
    finally:
        graph.client.resume(policy)
