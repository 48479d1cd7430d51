"""API keys, and pages from other origins."""

import json

import anthropic
import httpx
import pytest

from rollgraph import Unauthorized
from tests.support.keys import READER, READING, WRITER, guarded_graph
from tests.support.models import sampled


@pytest.fixture(scope="module")
def guarded(micro, tmp_path_factory):
    with guarded_graph(micro, tmp_path_factory.mktemp("none")) as graph:
        yield graph


def test_every_route_but_health_needs_the_key(guarded):
    with httpx.Client(base_url=guarded.url, timeout=60) as http:
        paths = http.get("/openapi.json", headers=READER).json()["paths"]
        routes = [(method, path) for path, own in paths.items() for method in own]
        assert len(routes) > 30
        for method, path in [*routes, ("get", "/openapi.json"), ("post", "/rpc/status")]:
            for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "reader"}):
                status = http.request(method, path, headers=headers).status_code
                assert status == (200 if path == "/health" else 401), path
        for method, path in routes:
            changes = method == "post" and path not in READING
            assert (http.request(method, path, headers=READER).status_code == 403) == changes, path
        assert http.get("/health").json().keys() == {"ok", "state", "message"}
        assert http.get("/v1/status", auth=("", "reader")).status_code == 200
        foreign = {"origin": "https://other.example"}
        assert http.post("/resume", auth=("", "writer"), headers=foreign).status_code == 403
        assert http.post("/resume", headers=WRITER).status_code == 200


def test_anthropics_client_sends_its_key_in_its_own_header(guarded):
    def count(key):
        with anthropic.Anthropic(base_url=guarded.url, api_key=key) as api:
            chat = [{"role": "user", "content": "a"}]
            return api.messages.count_tokens(model="default", messages=chat).input_tokens

    assert count("reader") == len("a:")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        count("wrong")
    assert refusal.value.body["error"]["type"] == "authentication_error"
    resumes = [
        httpx.post(f"{guarded.url}/resume", headers={"x-api-key": key}).status_code
        for key in ("reader", "writer")
    ]
    assert resumes == [403, 200]


def test_the_python_client_sends_its_key(guarded, micro, policy, monkeypatch):
    with pytest.raises(Unauthorized, match="ROLLGRAPH_API_KEY"):
        guarded.connect("http")
    monkeypatch.setenv("ROLLGRAPH_API_KEY", "reader")
    with guarded.connect("http", policy=policy) as reader:
        sampled(reader.generate(["a"], max_tokens=1, policy="default"))
        for change in (
            lambda: reader.publish(micro.adapter(1)),
            reader.pause,
            lambda: reader.pin(0),
        ):
            with pytest.raises(Unauthorized, match="ROLLGRAPH_ADMIN_KEY"):
                change()
    with guarded.connect("http", policy=policy, api_key="writer") as writer:
        assert writer.publish(micro.adapter(1)) == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "rebound.example:8000"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000", "sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_a_page_from_another_origin_is_refused(graph, headers, status):
    body = json.dumps({"prompt": "a", "max_tokens": 1})  # as text/plain, it needs no preflight
    reply = httpx.post(f"{graph.url}/v1/completions", content=body, headers=headers, timeout=60)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


def test_a_session_of_the_admin_is_closed_to_the_user_key(guarded):
    def turn(session, headers):
        body = {"prompt": "a", "max_tokens": 1, "session_id": session}
        return httpx.post(f"{guarded.url}/v1/completions", json=body, headers=headers).status_code

    assert (turn("admins", WRITER), turn("users", READER)) == (200, 200)
    sampled(guarded.client.generate(["a"], max_tokens=1, session="over-ray"))
    with guarded.connect("http", api_key="reader") as user:
        for name in ("admins", "over-ray"):
            for call in (user.trajectory, user.close_session):
                with pytest.raises(Unauthorized, match="admin key"):
                    call(name)
            with pytest.raises(Unauthorized, match="admin key"):
                user.generate(["a"], session=name)
            assert turn(name, READER) == 403
        assert len(user.trajectory("users")) == 1
    with guarded.connect("http", api_key="writer") as admin:
        assert [len(admin.trajectory(name)) for name in ("admins", "over-ray", "users")] == [1] * 3
