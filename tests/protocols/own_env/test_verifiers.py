"""verifiers' own training client and trace, over several turns."""

import asyncio
import sys

import pytest
from renderers.configs import Qwen3RendererConfig
from verifiers.v1 import Agent, AgentConfig, SamplingConfig, SubprocessConfig, TaskData, UserMessage
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.graph import prepare_turn
from verifiers.v1.runtimes.subprocess import SubprocessRuntime
from verifiers.v1.trace import AgentInfo, Trace, TraceTask

from tests.protocols.own_env.weather_task import WeatherTask, WeatherTaskConfig
from tests.support import families, memory, models
from tests.support.agent_model import QUESTION, RESULTS, assert_whole_episode
from tests.support.routing import routing_of, same_experts

MARKERS = ["tool_call", "tool_response", "think"]


def with_qwens_markers(model):
    model.tokenizer.add_tokens([f"<{end}{name}>" for name in MARKERS for end in ("", "/")])
    model.tokenizer.save_pretrained(model.source)
    return model


async def converse(url, model, turns):
    """The one branch of the conversation's trace."""
    renderer = Qwen3RendererConfig(thinking_retention="all")  # so that turns extend each other
    config = TrainClientConfig(base_url=f"{url}/v1", api_key_var="NO_KEY", renderer=renderer)
    client = TrainClient(config)
    task = TraceTask(type="Task", data=TaskData())
    trace = Trace(task=task, agent=AgentInfo(config=AgentConfig()))
    # The bias ends each turn at its fifth token. prime-rl adds `return_token_ids`.
    extra = {"min_tokens": 4, "logit_bias": {models.EOS: 100}, "return_token_ids": True}
    sampling = SamplingConfig(max_tokens=8, seed=0, extra_body=extra)
    messages = []
    for number in range(turns):
        messages.append(UserMessage(content=f"Question {number}"))
        turn = prepare_turn(trace, list(messages))
        body = {"model": model.source}
        response = await client.get_response(ChatDialect(), body, sampling, trace.id, turn)
        assert response.tokens.bridged == (number > 0)  # it then names a start for the routing
        turn.commit(response)
        messages.append(response.message)
    await client.close()
    [branch] = trace.branches
    return branch


@pytest.mark.parametrize("kind", ["mixture", "dense"])
def test_a_trace_has_the_routing_of_a_mixture_and_none_of_a_dense_model(kind, tmp_path):
    if kind == "mixture":
        model = families.build(tmp_path, "qwen3_moe")
    else:
        model = models.Model(models.build_micro(tmp_path, vocab_size=families.VOCABULARY))
    with memory.deploy(model=with_qwens_markers(model).source, return_routed_experts=True) as graph:
        graph.wait_for_replicas(1)
        branch = asyncio.run(converse(graph.url, model, turns=3))
    if kind == "mixture":  # verifiers makes up the last position
        assert same_experts(branch.routed_experts[:-1], routing_of(model.base, branch.token_ids))
    else:
        assert branch.token_ids and branch.routed_experts is None


def test_an_episode_with_tools_is_one_trajectory_on_both_sides(
    agent_graph, agent, contacted, monkeypatch, tmp_path
):
    async def in_this_environment(runtime, script, *_, **__):
        """verifiers would download uv, and then the libraries of its harness's program."""
        (file := tmp_path / "program.py").write_text(script)
        return [sys.executable, str(file)]

    monkeypatch.setattr(SubprocessRuntime, "prepare_uv_script", in_this_environment)
    url, renderer = f"{agent_graph.url}/v1", Qwen3RendererConfig()
    # As prime-rl sets them for training.
    extra = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": "0"}
    config = AgentConfig(
        model=agent.source,
        client=TrainClientConfig(base_url=url, api_key_var="NO_KEY", renderer=renderer),
        sampling=SamplingConfig(temperature=1.0, top_p=1.0, logprobs=True, extra_body=extra),
        harness={"id": "null"},
        runtime=SubprocessConfig(),  # the default is a sandbox in the cloud
    )
    task = WeatherTask(TaskData(prompt=QUESTION), WeatherTaskConfig(tools={"results": RESULTS}))
    trace = asyncio.run(Agent(config).run(task))
    assert (trace.errors, trace.reward) == ([], 1.0)

    [branch] = trace.branches
    assert_whole_episode(agent, branch.token_ids, branch.sampled_mask, branch.logprobs)
    [episode] = agent_graph.client.trajectory(trace.id)
    assert (episode.token_ids, episode.mask) == (branch.token_ids, branch.sampled_mask)
    assert episode.logprobs == branch.logprobs
