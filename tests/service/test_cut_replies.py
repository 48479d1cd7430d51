"""A rollout that failed or was aborted never reaches a trainer as a good sample."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from deployments.backends.base import SampleError
from deployments.replica.outputs import OutputProcessor
from deployments.router.scheduling import setbacks
from rollgraph import to_tensors
from tests.support.graphs import eventually

CHAT = [{"role": "user", "content": "Hi"}]
TWO = {"n": 2, "max_tokens": 3, "ignore_eos": True}
ROUTES = {
    "/v1/completions": {"prompt": "a", **TWO},
    "/v1/chat/completions": {"messages": CHAT, **TWO},
    "/v1/responses": {"input": "a", "max_output_tokens": 3},
    "/v1/messages": {"messages": CHAT, "max_tokens": 3},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": TWO},
    "/generate": {"prompt": "a", **TWO},
    "/internal/rollout": {"prompt": "a"},
}


@pytest.fixture
def one_fails(monkeypatch):
    """The next token that any engine samples becomes a fault, and no other replica is tried."""
    record, due = OutputProcessor.record, iter([True])

    def failing(outputs, results):
        if results and next(due, False):
            results = [SampleError(results[0].id, "the engine slipped"), *results[1:]]
        return record(outputs, results)

    monkeypatch.setattr(setbacks, "MAX_DETOURS", 0)
    monkeypatch.setattr(OutputProcessor, "record", failing)


def aborted(graph, route, **fields):
    """The reply to a request that is aborted while it runs."""
    graph.steps_left = 0
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(httpx.post, graph.url + route, json=ROUTES[route] | fields)
        eventually(lambda: httpx.post(f"{graph.url}/abort_requests").json()["aborted"])
        return reply.result()


@pytest.mark.parametrize("route", ROUTES)
def test_one_failed_choice_fails_the_reply(graph, one_fails, route):
    reply = httpx.post(graph.url + route, json=ROUTES[route])
    assert (reply.status_code, "the engine slipped" in reply.text) == (503, True)


def test_a_rollout_that_failed_after_some_tokens_is_out_of_the_mask(graph, monkeypatch):
    record, counts = OutputProcessor.record, itertools.count(1)

    def fail_the_third_token(outputs, results):
        if results and next(counts) == 3:
            results = [SampleError(results[0].id, "the engine slipped")]
        return record(outputs, results)

    monkeypatch.setattr(setbacks, "MAX_DETOURS", 0)
    monkeypatch.setattr(OutputProcessor, "record", fail_the_third_token)
    options = {"max_tokens": 5, "ignore_eos": True}
    groups = [graph.client.generate(["a"], **options)[0] for _ in range(2)]
    assert [len(group.rollouts[0].token_ids) for group in groups] == [2, 5]
    batch = to_tensors(groups)
    assert (batch.finish_reasons, batch.mask.sum(1).tolist()) == (["error", "length"], [0, 5])


def test_a_stream_delivers_its_other_choices_and_then_raises(graph, one_fails):
    reasons = []
    with openai.OpenAI(base_url=f"{graph.url}/v1", api_key="none") as api:
        chunks = api.chat.completions.create(
            model="default", messages=CHAT, stream=True, extra_body=TWO
        )
        with pytest.raises(openai.APIError, match="the engine slipped"):
            for chunk in chunks:
                reasons += filter(None, [chunk.choices[0].finish_reason])
    assert sorted(reasons) == ["error", "length"]


def test_a_streamed_response_ends_as_failed(graph, one_fails):
    with openai.OpenAI(base_url=f"{graph.url}/v1", api_key="none") as api:
        *_, last = api.responses.create(model="default", input="a", stream=True)
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert "the engine slipped" in last.response.error.message


def test_a_stream_of_anthropics_raises_the_failure(graph, one_fails):
    with anthropic.Anthropic(base_url=graph.url, api_key="none") as api:
        events = api.messages.create(model="default", messages=CHAT, max_tokens=3, stream=True)
        with pytest.raises(anthropic.APIStatusError, match="the engine slipped"):
            list(events)


def test_a_stream_of_atropos_ends_with_the_failure(graph, one_fails):
    reply = httpx.post(f"{graph.url}/generate", json=ROUTES["/generate"] | {"stream": True})
    assert "the engine slipped" in json.loads(reply.text.splitlines()[-1])["error"]["message"]


@pytest.mark.parametrize(
    "route", ["/generate", "/internal/rollout", "/v1/responses", "/v1/messages"]
)
def test_an_abort_is_an_error_where_the_protocol_has_none(graph, route):
    reply = aborted(graph, route)
    assert (reply.status_code, "aborted" in reply.json()["error"]["message"]) == (503, True)


def test_a_stream_of_atropos_ends_with_the_abort(graph):
    last = aborted(graph, "/generate", stream=True).text.splitlines()[-1]
    assert "aborted" in json.loads(last)["error"]["message"]


def test_vllms_protocol_shows_an_abort(graph):
    choices = aborted(graph, "/v1/completions").json()["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["abort", "abort"]


def test_atropos_refuses_the_option_that_aborts(graph):
    reply = httpx.post(f"{graph.url}/generate", json=ROUTES["/generate"] | {"first": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "first")
