"""`routed_experts`, from the engine to the trainer. Each backend's part is in tests/engines."""

import base64
import io
import json
import math

import httpx
import numpy as np
import pytest

import rollgraph
from rollgraph import InvalidRequest, arrays
from tests.support import memory
from tests.support.docs import block
from tests.support.families import ids
from tests.support.graphs import eventually, pool, replicas_of
from tests.support.models import TOLERANCE, sampled
from tests.support.routing import routing_of, same_experts

ROUTED = {"routed_experts": True, "ignore_eos": True, "max_tokens": 8}


@pytest.fixture(scope="module")
def moe(family):
    return family("glm4_moe")  # Its first layer is dense.


@pytest.fixture(scope="module")
def running(moe):
    pools = [pool("cpu", replicas=2, max_sequences=16)]
    with memory.deploy(model=moe.source, pools=pools, move_stragglers=False) as graph:
        yield graph


def assert_routed_by(model, group):
    for rollout in sampled([group])[0].rollouts:
        expected = routing_of(model, group.prompt_token_ids + rollout.token_ids)
        assert rollout.routed_experts.dtype == np.uint8
        assert same_experts(rollout.routed_experts, expected)


def stand_still_after_some_tokens(graph):
    """Lets the engines take three steps, and waits until the router has a token from each."""
    requests = graph.instance("router")._scheduler.requests
    [request] = eventually(lambda: list(requests))
    graph.steps_left = 3
    eventually(lambda: len(request.samples[0].rollout.token_ids) >= 3)
    return request.samples[0].rollout


def test_a_cached_prompt_has_its_routing_though_nobody_asked_before(graph, client, moe, policy):
    def cached():
        return sum(replica["stats"].get("cached_tokens", 0) for replica in graph.replicas())

    client.publish(moe.adapter(1), policy=policy)
    [plain] = client.generate([ids(70)], n=2, max_tokens=2, policy=policy)
    assert plain.rollouts[0].routed_experts is None
    before = cached()
    [group] = client.generate([ids(70)], n=2, policy=policy, **ROUTED)
    assert group.rollouts[0].routed_experts.shape == (77, 3, 2)
    assert_routed_by(moe.adapter(1), group)
    eventually(lambda: cached() > before)


def test_a_stop_string_ends_the_routing_with_the_tokens(graph, moe):
    stop = list("abcdefghijklmnopqrstuvwxyz")
    [group] = graph.client.generate([ids(5)], n=4, **ROUTED | {"max_tokens": 200, "stop": stop})
    assert {rollout.finish_reason for rollout in group.rollouts} == {"stop"}
    assert_routed_by(moe.base, group)


def test_a_rollout_with_no_tokens_has_no_positions_until_it_is_continued(graph, moe):
    graph.steps_left = 0
    [cut] = graph.client.generate([ids(5)], deadline_s=0.01, **ROUTED)
    assert cut.rollouts[0].routed_experts.shape == (0, 3, 2)
    graph.steps_left = math.inf
    assert_routed_by(moe.base, graph.client.continue_rollouts([cut])[0])


@pytest.mark.parametrize("in_session", [False, True])
def test_positions_keep_the_experts_that_they_were_sampled_with(
    graph, client, moe, policy, in_session
):
    client.publish(moe.adapter(1), policy=policy)
    graph.steps_left, session = 0, policy if in_session else None
    future = client.submit(ids(30), policy=policy, session=session, **ROUTED)
    stand_still_after_some_tokens(graph)
    client.pause("abort", policy)
    cut = future.result()
    client.publish(moe.adapter(2), policy=policy)
    client.resume()
    graph.steps_left = math.inf
    [whole] = sampled(client.continue_rollouts([cut]))

    [rollout], seam = whole.rollouts, len(cut.rollouts[0].routed_experts)
    old, new = (routing_of(moe.adapter(seed), ids(30) + rollout.token_ids) for seed in (1, 2))
    assert 30 <= seam < len(new) and not same_experts(old[:seam], new[:seam])
    assert same_experts(rollout.routed_experts, np.concatenate([old[:seam], new[seam:]]))
    assert client.continue_rollouts([whole])[0].rollouts == whole.rollouts
    if in_session:
        [trajectory] = client.trajectory(session)
        assert np.array_equal(trajectory.routed_experts, rollout.routed_experts)


def test_the_routing_survives_the_loss_of_a_replica(graph, moe):
    graph.steps_left = 0
    future = graph.client.submit(ids(9), **ROUTED)
    [span] = stand_still_after_some_tokens(graph).weight_versions
    graph.kill({"id": span.replica})
    graph.steps_left = math.inf
    assert len(replicas_of(future.result())) == 2
    assert_routed_by(moe.base, future.result())


def test_a_trajectory_has_each_position_from_the_turn_that_read_it_first(graph, moe, policy):
    client, options = graph.client, {"policy": policy, "session": policy, **ROUTED}
    tokens = []
    for seed in (1, 2):
        client.publish(moe.adapter(seed), policy=policy)
        [group] = client.generate([tokens + ids(20, seed)], **options)
        tokens = group.prompt_token_ids + group.rollouts[0].token_ids
    [trajectory] = client.trajectory(policy)
    old, new = (routing_of(moe.adapter(seed), tokens) for seed in (1, 2))
    assert not same_experts(old[:27], new[:27])
    assert same_experts(trajectory.routed_experts, np.concatenate([old[:27], new[27:]]))
    assert rollgraph.to_tensors([trajectory]).routed_experts.shape == (1, 56, 3, 2)


def test_the_guides_training_step(graph, moe, policy):
    model = moe.new_adapter(1)
    with graph.connect(policy=policy) as client:
        client.publish(model)
        names = {"rollgraph": rollgraph, "client": client, "peft_model": model}
        exec(block("replay_routing"), names := names | {"prompts": ["a", "b c d"]})
    assert names["log_ratio"].abs().max() < TOLERANCE
    names["log_ratio"].sum().backward()
    assert all(one.grad is not None for one in model.parameters() if one.requires_grad)


def post(graph, route, **body):
    return httpx.post(f"{graph.url}{route}", json=body)


def from_npy(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


@pytest.mark.parametrize(
    ("route", "prompt"),
    [
        ("/v1/completions", {"prompt": "Hello there"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    ],
)
def test_openais_routes_give_it_as_vllm_does(graph, moe, route, prompt):
    body = {**prompt, **ROUTED, "return_token_ids": True, "n": 2}
    reply = post(graph, route, **body, routed_experts_prompt_start=4).json()
    assert len(reply["choices"]) == 2
    for choice in reply["choices"]:
        tokens = (reply | choice)["prompt_token_ids"] + choice["token_ids"]
        assert same_experts(from_npy(choice["routed_experts"]), routing_of(moe.base, tokens)[4:])
    refused = post(graph, route, **body, routed_experts_prompt_start=100)
    assert refused.json()["error"]["param"] == "routed_experts_prompt_start"


def test_the_route_for_tokens_gives_it_as_verifiers_reads_it(graph, moe):
    params = {**ROUTED, "routed_experts_prompt_start": 4, "return_token_ids": True}
    reply = post(graph, "/inference/v1/generate", token_ids=ids(9), sampling_params=params).json()
    [choice] = reply["choices"]
    expected = routing_of(moe.base, reply["prompt_token_ids"] + choice["token_ids"])
    assert choice["routed_experts"]["start"] == 4
    assert same_experts(arrays.from_json(choice["routed_experts"]), expected[4:])


def test_atroposs_route_gives_one_for_each_rollout(graph, moe):
    prompt = {"prompt_token_ids": ids(9)}
    reply = post(graph, "/generate", prompt=prompt, n=2, logprobs=0, **ROUTED).json()
    assert len(reply["routed_experts"]) == 2
    for text, output in zip(reply["routed_experts"], reply["token_ids"], strict=True):
        assert same_experts(from_npy(text), routing_of(moe.base, ids(9) + output))


def test_a_stream_ends_with_the_whole_routing_though_the_router_died(graph, moe):
    body = {"prompt": ids(9), "stream": True, "logprobs": 0, "return_token_ids": True, **ROUTED}
    graph.steps_left, choices = 3, []
    with httpx.stream("POST", f"{graph.url}/v1/completions", json=body, timeout=120) as reply:
        for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
            choices += json.loads(line.removeprefix("data: "))["choices"]
            if len(choices) == 1:
                graph.kill("router")
                graph.steps_left = math.inf
    *earlier, last = choices
    assert earlier and not any("routed_experts" in choice for choice in earlier)
    tokens = ids(9) + [token for choice in choices for token in choice["token_ids"]]
    assert len(tokens) == 17
    assert same_experts(from_npy(last["routed_experts"]), routing_of(moe.base, tokens))


def test_a_continuation_cannot_gain_or_lose_it(graph):
    [plain], [routed] = (graph.client.generate([ids(5)], **o) for o in ({"max_tokens": 1}, ROUTED))
    with pytest.raises(InvalidRequest, match="routed_experts cannot change"):
        graph.client.continue_rollouts([plain], routed_experts=True)
    routed.rollouts[0].routed_experts = None
    with pytest.raises(InvalidRequest, match="lacks the routed_experts"):
        graph.client.continue_rollouts([routed])


def test_a_dense_model_refuses_the_option_and_takes_what_clients_always_send(micro):
    with memory.deploy(model=micro.source, return_routed_experts=True) as graph:
        with pytest.raises(InvalidRequest, match="not a mixture of experts"):
            graph.client.generate(["a"], routed_experts=True)
        params = {"max_tokens": 2, "routed_experts_prompt_start": 4, "return_token_ids": True}
        reply = post(graph, "/inference/v1/generate", token_ids=ids(9), sampling_params=params)
        [choice] = reply.raise_for_status().json()["choices"]
        assert choice["token_ids"] and "routed_experts" not in choice
