"""Sessions for an agent and a trainer that have only HTTP."""

import httpx
import openai

from rollgraph.protocol import wire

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
