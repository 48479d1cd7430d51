"""Sessions for an agent and a trainer that have only HTTP."""

import httpx
import openai
import pytest

from rollgraph.protocol import wire
from tests.support.models import ids

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_base_url_names_a_session_that_http_reads_and_closes(graph, tiny, policy):
    name = f"{policy} é"
    headers = {"X-Session-ID": "the agent's own"}
    base_url = f"{graph.url}/sessions/{name}/v1"
    api = openai.OpenAI(base_url=base_url, api_key="none", default_headers=headers)
    model = api.models.list().data[0].id
    reply = api.chat.completions.create(
        model=model, messages=HELLO, max_tokens=3, extra_body={"return_token_ids": True}
    )
    url = f"{graph.url}/v1/sessions/{name}"
    [read] = trajectories = httpx.get(url).json()["trajectories"]
    assert read["token_ids"] == reply.prompt_token_ids + reply.choices[0].token_ids
    assert wire.TRAJECTORY.reply_json.validate_python(trajectories) == graph.client.trajectory(name)
    assert httpx.delete(url).json() == {"id": name, "deleted": True}
    gone = httpx.get(url)
    assert (gone.status_code, gone.json()["error"]["code"]) == (404, "UnknownSession")


@pytest.mark.parametrize("extra", [{}, {"prompt_logprobs": 0}])
def test_a_reply_says_how_it_stands_and_a_retry_is_no_second_turn(graph, policy, extra):
    def turn(messages):
        body = {"messages": messages, "max_tokens": 4, "session_id": policy, **extra}
        return httpx.post(f"{graph.url}/v1/chat/completions", json=body).json()["choices"][0]

    first = turn(HELLO)
    # A client that pads the text has changed nothing.
    chat = [*HELLO, {"role": "assistant", "content": first["message"]["content"] + "\n"}, *HELLO]
    lost, retried = turn(chat), turn(chat)
    edited = turn([*HELLO, {"role": "assistant", "content": "Other"}, *HELLO])
    turns = [one["turn"] for one in (first, lost, retried, edited)]
    assert [(one["status"], one["reason"], one["parent"]) for one in turns] == [
        ("began", None, None),
        ("continued", None, turns[0]["id"]),
        ("retried", None, turns[0]["id"]),
        ("forked", "edited", None),
    ]
    trajectories = httpx.get(f"{graph.url}/v1/sessions/{policy}").json()["trajectories"]
    assert [one["turns"] for one in trajectories] == [[turns[0], turns[2]], [turns[3]]]


def test_turns_of_token_ids_are_one_trajectory(graph, policy):
    tokens, headers = [], {"X-Session-ID": policy}
    for seed in range(3):
        body = {
            "token_ids": (tokens := tokens + ids(5, seed)),
            "sampling_params": {"max_tokens": 3},
        }
        reply = httpx.post(f"{graph.url}/inference/v1/generate", json=body, headers=headers)
        [choice] = reply.json()["choices"]
        tokens += choice["token_ids"]
    [trajectory] = graph.client.trajectory(policy)
    assert (trajectory.token_ids, trajectory.turns[2].id) == (tokens, choice["turn"]["id"])
