"""The router's CPU time for a late turn and for an early one: python -m benchmarks.turns"""

import random
import statistics
import tempfile
import uuid
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import httpx
import psutil

import rollgraph
from benchmarks import contest
from benchmarks.server import serve_run
from benchmarks.tiny import save_tiny

MEASURED = range(71, 130)  # The system's clock is too coarse for turn 100 alone.
RESULT_WORDS = 130
WORDS = ["the", "file", "test", "line", "error", "passed", "in", "of", "value", "return"]
SCHEMA = {
    "type": "object",
    "properties": {"path": {"enum": ["main.py", "tests.py"]}},
    "required": ["path"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]


class Agent:
    """Gets a tool's result after each reply. Replies are one token, so little else is measured."""

    def __init__(self, http: httpx.Client, router: psutil.Process) -> None:
        self.session = uuid.uuid4().hex
        self.prompt_tokens = 0
        self._http = http
        self._router = router
        self._messages: list[Any] = [{"role": "user", "content": "Find the fault."}]

    def turn(self) -> float:
        """Returns the router's milliseconds."""
        body = {"messages": self._messages, "tools": TOOLS, "max_tokens": 1}
        before = sum(self._router.cpu_times()[:2])
        reply = self._http.post(f"/sessions/{self.session}/v1/chat/completions", json=body)
        spent = sum(self._router.cpu_times()[:2]) - before
        answer = reply.raise_for_status().json()
        self.prompt_tokens = answer["usage"]["prompt_tokens"]
        result = " ".join(random.choices(WORDS, k=RESULT_WORDS))
        self._messages += [answer["choices"][0]["message"], {"role": "tool", "content": result}]
        return float(1000 * spent)


def measure(client: rollgraph.Client, http: httpx.Client) -> None:
    router = psutil.Process(client.status()["router"]["pid"])
    samples: dict[int, list[tuple[float, int]]] = defaultdict(list)
    old = Agent(http, router)
    for _ in range(1, MEASURED.start):
        old.turn()
    for _ in MEASURED:  # The two take turns, since the machine's speed changes.
        young = Agent(http, router)
        young.turn()
        for number, agent in (2, young), (100, old):
            samples[number].append((agent.turn(), agent.prompt_tokens))
    [trajectory] = client.trajectory(old.session)
    assert len(trajectory.turns) == MEASURED[-1]
    for number, pairs in samples.items():
        times, tokens = zip(*pairs, strict=True)
        error = statistics.stdev(times) / len(times) ** 0.5
        mean = f"{statistics.mean(times):.1f} ± {error:.1f} ms"
        print(f"turn {number}: {mean}, with {statistics.mean(tokens):.0f} tokens in the prompt")


def main() -> None:
    with contest.private() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_tiny(folder, max_position_embeddings=32_768)
        template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
        pools = [{"backend": "torch", "num_gpus": 0}]
        graph = serve_run(model=str(folder), chat_template=template, dtype="float32", pools=pools)
        url = stack.enter_context(graph).url
        client = stack.enter_context(rollgraph.connect(url))
        measure(client, stack.enter_context(httpx.Client(base_url=url, timeout=300)))


if __name__ == "__main__":
    main()
