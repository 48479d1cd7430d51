"""Each limit, just past its value and at ten times the usual size, under a cap on memory and time.

Time is the CPU time of the graph's process, which a busy machine changes little.
"""

import http.client
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import httpx
import pytest

import rollgraph
from tests.support import capped
from tests.support.grammars import gbnf_chain, lark_chain, nested, ref_chain
from tests.support.models import sampled

CHAT = [{"role": "user", "content": "Hi"}]
COMPLETE, TALK = "/v1/completions", "/v1/chat/completions"
SESSION_TOKENS = 300_000  # the default would take minutes to reach
REFUSAL = capped.Cost(cpu_s=2, memory_mb=200)


class Limit(NamedTuple):
    route: str
    body: Callable[[int], dict]  # of a given size
    usual: int
    most: int
    name: str  # in the refusal


def option(name, value, usual, most, **more):
    def body(size):
        return {"prompt": "a", "max_tokens": 8, name: value(size), **more}

    return Limit(COMPLETE, body, usual, most, name)


def letters(size):
    return "a" * size


def words(size):
    return ("some words " * (size // 11 + 1))[:size]


def choices(size):
    return [f"{i:09}" for i in range(size // 10)] + [""] * (size % 10)


def chat(**fields):
    return {"messages": CHAT, **fields}


LIMITS = {
    "stop strings": option("stop", lambda n: [f"stop {i}" for i in range(n)], 8, 256),
    "one stop string": option("stop", letters, 30, 1024),
    "stop_token_ids": option("stop_token_ids", lambda n: list(range(n)), 8, 4096),
    "logit_bias": option("logit_bias", lambda n: dict.fromkeys(range(n), 1), 300, 300_000),
    "logprobs": option("logprobs", int, 5, 128),
    "cache_salt": option("cache_salt", letters, 64, 4096),
    "request_id": option("request_id", letters, 64, 4096),
    "session": option("session", letters, 25, 256),
    "metadata": option("metadata", lambda n: {"a": letters(n - 2)}, 500, 65_536),
    "user": option("user", letters, 64, 65_536),
    "prefill": option("prefill", words, 100, 100_000, decoding="thinkdeeper"),
    "choice": option("choice", choices, 10_000, 1_000_000),
    "regex": option("regex", words, 1000, 1_000_000),
    "grammar": option("grammar", lambda n: f'start: "{words(n - 9)}"', 5000, 1_000_000),
    "json_schema": option("json_schema", lambda n: {"title": words(n - 6)}, 5000, 1_000_000),
    "nesting": Limit(
        COMPLETE, lambda n: {"prompt": "a", "json_schema": nested(n - 1)}, 5, 100, "nested"
    ),
    "tools": Limit(
        "/tokenize", lambda n: chat(tools=[{"name": words(n - 6)}]), 20_000, 1_000_000, "tools"
    ),
    "chat_template_kwargs": Limit(
        "/tokenize",
        lambda n: chat(chat_template_kwargs={"reasoning_effort": words(n - 17)}),
        1000,
        1_000_000,
        "chat_template_kwargs",
    ),
    "messages": Limit("/tokenize", lambda n: {"messages": CHAT * n}, 200, 10_000, "messages"),
    "size of messages": Limit(
        "/tokenize",
        lambda n: {"messages": [{**CHAT[0], "name": words(n - 25)}]},
        100_000,
        16_000_000,
        "messages",
    ),
    "text to tokenize": Limit(
        "/tokenize", lambda n: {"prompt": words(n)}, 30_000, 1_000_000, "prompt"
    ),
    "text to truncate": option("prompt", words, 30_000, 1_000_000, truncate_prompt_tokens=9),
    "ids to truncate": option(
        "prompt", lambda n: [5] * n, 8000, 1_000_000, truncate_prompt_tokens=9
    ),
    "ids to detokenize": Limit(
        "/detokenize", lambda n: {"tokens": [5] * n}, 8000, 1_000_000, "token_ids"
    ),
    "max_n": option("n", int, 16, 4096, max_tokens=1)._replace(name="max_n"),
    "max_prompts": option("prompt", lambda n: ["a"] * n, 64, 65_536, max_tokens=1)._replace(
        name="max_prompts"
    ),
    "max_queued": Limit(
        COMPLETE,
        lambda n: {"prompt": ["a"] * -(-n // 16), "n": 16, "max_tokens": 1},
        128,
        524_288,
        "max_queued",
    ),
}


@pytest.fixture(scope="module")
def served(tiny):
    config = {"model": tiny.source, "dtype": "float32", "max_session_tokens": SESSION_TOKENS}
    with capped.deploy(**config) as graph:
        # Whatever is loaded on first use is no part of a request's cost.
        assert send(graph, TALK, chat(regex="a", max_tokens=1))[0].is_success
        yield graph


@pytest.fixture
def remote(served):
    with rollgraph.connect(served.url) as client:
        yield client


def send(graph, route, body):
    with graph.cost() as cost:
        reply = httpx.post(graph.url + route, json=body, timeout=120)
    return reply, cost


def assert_cheap(cost):
    assert cost.cpu_s < REFUSAL.cpu_s and cost.memory_mb < REFUSAL.memory_mb, cost


def assert_in_line(usual, tenfold):
    """A cost that grew with the square of the size would be a hundred times the usual."""
    assert tenfold.cpu_s < 25 * usual.cpu_s + 0.5, (usual, tenfold)
    assert tenfold.memory_mb < 300, tenfold


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
def test_just_past_a_limit_comes_a_quick_refusal_that_states_it(served, limit):
    reply, cost = send(served, limit.route, limit.body(limit.most + 1))
    assert reply.status_code == 400
    assert re.search(rf"{limit.name}.*\b{limit.most}\b", reply.json()["error"]["message"])
    assert len(reply.content) < 1000
    assert_cheap(cost)


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
def test_ten_times_the_usual_size_costs_in_line_with_the_work(served, limit):
    results = [send(served, limit.route, limit.body(limit.usual * by)) for by in (1, 10)]
    assert [reply.status_code for reply, _ in results] == [200, 200], results[1][0].text[:500]
    assert_in_line(*(cost for _, cost in results))


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        (COMPLETE, lambda: {"prompt": "a", "stop": [f"s{i}" for i in range(50_000)]}, "stop"),
        (COMPLETE, lambda: {"prompt": words(3 << 20), "truncate_prompt_tokens": 9}, "prompt"),
        ("/tokenize", lambda: {"prompt": words(3 << 20)}, "prompt"),
        (TALK, lambda: chat(metadata={"a": letters(20 << 20)}), "metadata"),
        (TALK, lambda: {"messages": CHAT * 100_000}, "messages"),
        (COMPLETE, lambda: {"prompt": "a", "model": "x" + "@1" * 3000}, "model"),
    ],
)
def test_far_past_a_limit_the_refusal_is_as_quick(served, route, body, name):
    reply, cost = send(served, route, body())
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
    assert_cheap(cost)


@pytest.mark.parametrize(
    ("name", "value", "most"),
    [
        ("model", letters, 4096),
        ("policy", letters, 4096),
        ("pool", letters, 4096),
        ("active_adapter", letters, 4096),
        ("steering_dataset", letters, 4096),
        ("pattern_strengths", lambda n: {f"p{i}": 1 for i in range(n)}, 100),
        ("thought_switch_tokens", lambda n: ["Wait"] * n, 100),
    ],
)
def test_just_past_the_limit_of_a_name_or_a_decoders_list(served, name, value, most):
    """These are not in LIMITS, since most name what the graph must have, at any size."""
    body = {"prompt": "a", "decoding": "autothink", name: value(most + 1)}
    reply, cost = send(served, COMPLETE, body)
    assert reply.status_code == 400
    assert re.search(rf"{name}.*\b{most}\b", reply.json()["error"]["message"])
    assert_cheap(cost)


def masks(served, remote, **options):
    options = {"sampling_mask": True, "n": 4, "ignore_eos": True, **options}
    with served.cost() as cost:
        [group] = remote.generate(["a"], **options)
    return group, cost


def test_masks_of_the_whole_vocabulary_end_the_rollout_by_name(served, remote):
    group, cost = masks(served, remote, top_p=0.999, max_tokens=500)
    assert all("sampling_mask" in rollout.error for rollout in group.rollouts)
    assert_cheap(cost)


def test_a_mask_just_past_its_limit_ends_the_rollout(served, remote):
    """With 4,096 ids a token, the spare ones last for 128 tokens."""
    group, _ = masks(served, remote, top_k=4096, max_tokens=129, n=1, seed=0)
    [rollout] = group.rollouts
    assert (len(rollout.token_ids), "over 2048 ids" in rollout.error) == (128, True)


def test_masks_of_ten_times_the_usual_size_cost_in_line(served, remote):
    groups, costs = zip(
        *(masks(served, remote, top_k=k, max_tokens=64) for k in (50, 500)), strict=True
    )
    sampled(groups)
    assert_in_line(*costs)


def test_the_router_counts_the_messages_of_a_python_client(served, remote):
    with served.cost() as cost, pytest.raises(rollgraph.InvalidRequest, match="10000 messages"):
        remote.generate([CHAT * 10_001])
    assert_cheap(cost)


@pytest.mark.parametrize(
    ("route", "name", "most_mb"),
    [(COMPLETE, "max_body_mb", 512), ("/rpc/publish", "max_adapter_mb", 8192)],
)
def test_a_body_that_is_too_large_is_refused_unread(served, route, name, most_mb):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=120)
    with served.cost() as cost:
        connection.request("POST", route, headers={"content-length": (most_mb << 20) + 1})
        reply = connection.getresponse()
    assert (reply.status, json.load(reply)["error"]["param"]) == (400, name)
    connection.close()
    assert_cheap(cost)


def test_an_adapter_of_ten_times_the_rank_costs_in_line(served, remote, tiny):
    costs = []
    for rank in (8, 80):
        adapter = tiny.new_adapter(1, r=rank)
        with served.cost() as cost:
            assert remote.publish(adapter, policy=f"rank-{rank}") == 1
        costs.append(cost)
    assert_in_line(*costs)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json_schema": ref_chain(3000)}, "too deep"),
        ({"grammar": lark_chain(5000)}, "too deep"),
        ({"grammar": gbnf_chain(800)}, "too deep"),
        ({"grammar": f"start: %json {json.dumps(ref_chain(3000))}"}, "too deep"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
        ({"regex": "(" * 50_000 + "a" + ")" * 50_000}, "regex"),
        ({"grammar": gbnf_chain(30_000)}, "over 5 s"),
    ],
    ids=["refs", "lark", "gbnf", "json in lark", "groups", "regex", "time"],
)
def test_a_constraint_that_cannot_be_compiled_costs_the_graph_nothing(served, constraint, cause):
    reply, cost = send(served, COMPLETE, {"prompt": "a", **constraint})
    assert reply.status_code == 400
    assert re.search(cause, reply.json()["error"]["message"])
    assert_cheap(cost)


def test_a_constraint_that_would_fill_the_memory_costs_the_graph_nothing(served):
    """llguidance 1.7 makes a rule for each item, and is stopped. Later ones count, and serve it."""
    schema = {"type": "array", "minItems": 10**9}
    reply, cost = send(served, COMPLETE, {"prompt": "a", "json_schema": schema, "max_tokens": 1})
    if reply.status_code != 200:
        assert reply.status_code == 400
        assert re.search("1024 MB|over 5 s", reply.json()["error"]["message"])
    assert_cheap(cost)


def test_a_forced_call_that_cannot_be_compiled_is_refused(served):
    nested_groups = "(" * 300 + "a" + ")" * 300
    parameters = {
        "properties": {"a": {"type": "string", "pattern": nested_groups}},
        "required": ["a"],
    }
    tool = {"name": "f", "parameters": parameters}
    reply, cost = send(served, TALK, chat(tools=[tool], tool_choice="required"))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")
    assert_cheap(cost)


def test_a_session_is_lost_just_past_its_most_rollouts(served, remote):
    costs = []
    for n in (16, 160, 4096 - 176):
        with served.cost() as cost:
            sampled(remote.generate([[n]], n=n, max_tokens=1, session="wide"))
        costs.append(cost)
    assert_in_line(*costs[:2])
    assert len(remote.trajectory("wide")) == 4096
    remote.generate(["a"], max_tokens=1, session="wide")
    with pytest.raises(rollgraph.UnknownSession, match="more than 4096 rollouts"):
        remote.trajectory("wide")


def test_the_oldest_session_goes_just_past_max_session_tokens(remote):
    def begin(numbers):  # each session holds 1,000 tokens
        prompts = [rollgraph.Prompt([5] * 999, session=f"long-{i}") for i in numbers]
        sampled(remote.generate(prompts, max_tokens=1))

    begin([0])
    begin(range(1, SESSION_TOKENS // 1000))
    assert len(remote.trajectory("long-0")) == 1
    begin(["last"])
    with pytest.raises(rollgraph.UnknownSession, match="max_session_tokens"):
        remote.trajectory("long-0")


@pytest.mark.extended
def test_the_oldest_session_goes_just_past_max_sessions(served, remote):
    def begin(numbers):
        prompts = [rollgraph.Prompt([5], session=f"many-{i}") for i in numbers]
        with served.cost() as cost:
            remote.generate(prompts, deadline_s=1e-3)
        return cost

    remote.pause("keep")  # a turn opens its session even if nothing is sampled
    try:
        begin([0])
        assert_in_line(begin(range(1, 513)), begin(range(513, 5633)))
        begin(range(5633, 65_536))
        assert remote.trajectory("many-0") == []
        begin(["last"])
    finally:
        remote.resume()
    with pytest.raises(rollgraph.UnknownSession, match="max_sessions, 65536"):
        remote.trajectory("many-0")
