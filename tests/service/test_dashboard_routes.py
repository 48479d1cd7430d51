"""The routes behind /dashboard. test_dashboard.py has the page itself."""

import json

import httpx
import pytest

from deployments.ingress.dashboard.pieces import Pieces
from deployments.vocabulary import Vocabulary
from tests.support.keys import READER, WRITER, guarded_graph
from tests.support.models import byte_tokenizer


@pytest.fixture(scope="module")
def http(micro, tmp_path_factory):
    with (
        guarded_graph(micro, tmp_path_factory.mktemp("none")) as graph,
        httpx.Client(base_url=graph.url, timeout=60) as http,
    ):
        yield http


def test_only_the_pages_files_need_no_key(http):
    page = http.get("/dashboard")
    assert page.status_code == 200
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert http.get("/dashboard/static/main.js").headers["content-type"].startswith("text/javas")
    assert http.get("/dashboard/static/routes.py").status_code == 404
    for route in ("state", "call?id=a", "rollouts?policy=default"):
        assert http.get(f"/dashboard/api/{route}").status_code == 401
    assert http.post("/dashboard/api/sample", json={"prompt": "a"}).status_code == 401
    assert http.get("/dashboard/api/state", headers=READER).json()["status"]["state"] == "ready"


def test_recorded_text_needs_the_admin_key(http):
    route = "/dashboard/api/rollouts?policy=default"
    refusal = http.get(route, headers=READER)
    assert (refusal.status_code, "ROLLGRAPH_ADMIN_KEY" in refusal.text) == (403, True)
    assert "record_rollouts" in http.get(route, headers=WRITER).json()["error"]["message"]


def test_a_sample_comes_in_whole_characters(http):
    body = {"prompt": "a", "choice": ["é😀"], "max_tokens": 6}
    reply = http.post("/dashboard/api/sample", json=body, headers=READER)
    accepted, *lines = map(json.loads, reply.text.splitlines())
    assert accepted == {"version": 0, "logprobs_mode": "processed"}
    pieces = [(one["text"], len(one["logprobs"])) for line in lines for one in line["pieces"]]
    assert pieces == [("é", 2), ("😀", 4)]
    assert lines[-1]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("change", "param"), [({"n": 2}, "n"), ({"prompt": None}, "prompt"), ({"top": 1}, "top")]
)
def test_a_bad_sample_is_refused_by_name(http, change, param):
    reply = http.post("/dashboard/api/sample", json={"prompt": "a"} | change, headers=READER)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_no_token_of_an_unfinished_character_is_lost():
    vocabulary = Vocabulary(byte_tokenizer().backend_tokenizer)
    first, second, third, fourth, fifth, _ = vocabulary.encode("你好")
    pieces = Pieces(vocabulary, [])
    assert pieces.add([first, second], [-1, -2], last=False) == []
    assert pieces.add([third, fourth, fifth], [-3, -4, -5], last=True) == [
        {"text": "你", "token_ids": [first, second, third], "logprobs": [-1, -2, -3]},
        {"text": "\N{REPLACEMENT CHARACTER}", "token_ids": [fourth, fifth], "logprobs": [-4, -5]},
    ]
