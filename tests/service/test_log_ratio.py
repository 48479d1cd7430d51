"""On the weights that sampled, the ratio is 1, however the tokens reached the trainer."""

import math
from types import SimpleNamespace

import httpx
import pytest

from rollgraph import Prompt, to_tensors
from rollgraph.integrations.trl import rollout_func
from tests.support.engines import assert_ratio_is_1
from tests.support.graphs import eventually
from tests.support.models import EOS, TOLERANCE, gap, ids, logprobs, sampled


@pytest.mark.parametrize("mode", ["processed", "temperature", "raw"])
def test_rows_that_were_sampled_in_different_ways(client, tiny, mode):
    prompts = [
        Prompt(ids(4)),
        Prompt(ids(5), top_p=0.9),
        Prompt(ids(6), temperature=0, repetition_penalty=0.5),
        Prompt(ids(7), temperature=0.9, dynamic_temperature=True),
        Prompt(ids(8), temperature=1.3, choice=["yes", "no"]),
    ]
    groups = sampled(client.generate(prompts, max_tokens=3, logprobs_mode=mode))
    assert_ratio_is_1(tiny.base, groups)
    [plain] = groups[0].rollouts
    assert (plain.temperatures, plain.logprob_offsets) == (None, None)  # It carries nothing more.


def test_a_session_with_a_forced_tool_call_and_other_turns(graph, client, tiny, policy):
    session, chat = policy, [{"role": "user", "content": "Switch it on."}]
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    function = {"name": "switch", "parameters": {**schema, "additionalProperties": False}}
    body = {"model": "default", "messages": chat, "max_tokens": 40, "temperature": 0.8}
    body |= {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    body |= {"parallel_tool_calls": False}
    url = f"{graph.url}/v1/chat/completions"
    reply = httpx.post(url, json=body, headers={"X-Session-ID": session}).raise_for_status()
    assert reply.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "switch"
    for options in ({}, {"temperature": 1.4, "top_k": 20}):
        [trajectory] = client.trajectory(session)
        client.generate([trajectory.token_ids + ids(3)], session=session, max_tokens=3, **options)
    [trajectory] = client.trajectory(session)
    assert_ratio_is_1(tiny.base, [trajectory])
    batch = to_tensors([trajectory])
    assert set(batch.temperatures[batch.mask].mul(10).round().tolist()) == {0, 8, 10, 14}


def test_a_rollout_that_outlives_its_replica(graph, tiny):
    graph.steps_left = 3
    options = {"max_tokens": 8, "ignore_eos": True, "temperature": 0.7, "top_p": 0.9}
    before = graph.client.status()["totals"]["tokens"]
    future = graph.client.submit(ids(5), **options)
    eventually(lambda: graph.client.status()["totals"]["tokens"] > before)
    graph.kill(next(replica for replica in graph.replicas() if replica["running"]))
    graph.steps_left = math.inf
    [group] = sampled([future.result()])
    assert len({span.replica for span in group.rollouts[0].weight_versions}) == 2
    assert_ratio_is_1(tiny.base, [group])


def as_trls_trainer(model, **settings):
    """What `rollout_func` reads of a GRPOTrainer, which takes seconds to import."""
    args = {"use_vllm": False, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
    args |= {"max_completion_length": 6, "chat_template_kwargs": None, "generation_kwargs": None}
    return SimpleNamespace(
        model=model,
        args=SimpleNamespace(**args | settings),
        accelerator=SimpleNamespace(
            num_processes=1, process_index=0, unwrap_model=lambda model: model
        ),
        state=SimpleNamespace(global_step=0),
        eos_token_ids=[EOS],
        tools=[],
        vllm_importance_sampling_correction=False,
        vllm_importance_sampling_mode="sequence_mask",
    )


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5}, {"logprobs_mode": "raw"}, {"regex": "[0-9]{3}"}], ids=str
)
def test_trl_is_given_logprobs_that_it_can_subtract_from_its_own(graph, tiny, policy, options):
    trainer = as_trls_trainer(tiny.adapter(1), temperature=0.8)
    batch = rollout_func(graph.client, policy=policy, seed=0, **options)([ids(5)], trainer)
    [output], [given] = batch["completion_ids"], batch["logprobs"]
    own = logprobs(trainer.model, ids(5), output, 0.8)
    if "regex" in options:  # Its stop token had no alternative, and TRL passes over a NaN.
        assert math.isnan(given.pop())
        own.pop()
    assert gap(given, own) < TOLERANCE
