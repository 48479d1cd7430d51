"""A tool-using agent on the plain openai client, and its episode as a trainer needs it.

python agent.py [--url http://127.0.0.1:8000]
"""

import argparse
import json
import uuid

from openai import OpenAI

import rollgraph

NUMBER = {"type": "integer", "minimum": 0, "maximum": 999}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiply a by b.",
    "parameters": {
        "type": "object",
        "properties": {"a": NUMBER, "b": NUMBER},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
}


def episode(api: OpenAI, question: str, turns: int = 3) -> str:
    """Nothing here knows of rollgraph."""
    messages = [{"role": "user", "content": question}]
    for turn in range(turns):
        reply = (
            api.chat.completions.create(
                model="default",
                messages=messages,
                tools=[{"type": "function", "function": MULTIPLY}],
                tool_choice="auto" if turn else "required",  # a small model needs the push
                parallel_tool_calls=False,
                max_tokens=60,
            )
            .choices[0]
            .message
        )
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump())
        for call in reply.tool_calls:
            given = json.loads(call.function.arguments)
            a, b = given.get("a"), given.get("b")  # Only a forced call must follow the schema.
            result = str(a * b) if type(a) is type(b) is int else "a and b must be integers"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    url, session = parser.parse_args().url, uuid.uuid4().hex

    api = OpenAI(base_url=f"{url}/v1", api_key="none", default_headers={"X-Session-ID": session})
    print("answer:", episode(api, "What is 17 times 23?"))
    with rollgraph.connect(url) as client:
        # A trainer passes these to `rollgraph.to_tensors`, and takes the batch's `log_ratio`.
        for trajectory in client.trajectory(session):
            turns, sampled = len(trajectory.weight_versions), sum(trajectory.mask)
            print(f"trajectory of {turns} turns, {sampled} sampled tokens:")
            print(client.detokenize(trajectory.token_ids))
        client.close_session(session)


if __name__ == "__main__":
    main()
