"""Whole episodes of the OpenAI Agents SDK and of Anthropic's tool runner."""

import asyncio
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tests.support.agent_model import ANSWER, QUESTION, RESULTS, assert_whole_episode
from tests.support.models import assert_sampled_from


def weather_tool():
    results = iter(RESULTS)

    def weather(city: str) -> str:
        """The weather in a city."""
        return next(results)

    return weather


def assert_one_trajectory(graph, model, session):
    [episode] = graph.client.trajectory(session)
    assert_whole_episode(model, episode.token_ids, episode.mask, episode.logprobs)
    return episode


def test_the_openai_agents_sdk_with_its_defaults(agent_graph, agent, contacted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_DEFAULT_MODEL", "default")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    from agents import Agent, Runner, function_tool

    def helper_in(session):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{agent_graph.url}/sessions/{session}/v1")
        return Agent(name="Helper", instructions="Be brief.", tools=[function_tool(weather_tool())])

    async def run_both():  # in one loop, since the SDK keeps its connections
        whole = await Runner.run(helper_in("sdk-whole"), QUESTION)
        streamed = Runner.run_streamed(helper_in("sdk-streamed"), QUESTION)
        assert [event async for event in streamed.stream_events()]
        return whole.final_output, streamed.final_output

    assert asyncio.run(run_both()) == (ANSWER, ANSWER)
    assert contacted == {urlsplit(agent_graph.url).port}
    for session in ("sdk-whole", "sdk-streamed"):
        assert_one_trajectory(agent_graph, agent, session)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(agent_graph, agent, contacted, stream):
    session = f"anthropic-{stream}"
    with anthropic.Anthropic(base_url=f"{agent_graph.url}/sessions/{session}", api_key="no") as api:
        last = api.beta.messages.tool_runner(
            model="default",
            max_tokens=100,
            tools=[anthropic.beta_tool(weather_tool())],
            messages=[{"role": "user", "content": QUESTION}],
            stream=stream,
        ).until_done()
    assert (last.stop_reason, last.content[-1].text) == ("end_turn", ANSWER)
    assert contacted == {urlsplit(agent_graph.url).port}
    episode = assert_one_trajectory(agent_graph, agent, session)
    if not stream:  # the client's stream drops the fields that it does not know
        assert (last.turn["status"], last.turn["id"]) == ("continued", episode.turns[-1].id)


def test_both_apis_stream_through_serves_proxy(served, qwenish, policy):
    url, fields = f"{served.url}/sessions/{policy}", {"model": "default"}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as api:
        *_, last = api.responses.create(input="Hi", max_output_tokens=4, stream=True, **fields)
    assert last.response.usage.output_tokens == 4
    fields |= {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    with anthropic.Anthropic(base_url=url, api_key="none") as api:
        with api.messages.stream(**fields) as events:
            assert events.get_final_message().stop_reason == "max_tokens"
        with pytest.raises(anthropic.NotFoundError) as refusal:
            api.messages.create(**fields | {"model": "nothing"})
    assert refusal.value.body["error"]["type"] == "not_found_error"
    first, second = served.client.trajectory(policy)
    for one in (first, second):
        assert_sampled_from(qwenish.base, one.token_ids[:-4], one.token_ids[-4:], one.logprobs[-4:])
