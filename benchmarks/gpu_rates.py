"""What the graph costs at a GPU's pace, process by process: python -m benchmarks.gpu_rates

Each replica's engine is a stand-in that answers as fast as an H100 does, and computes nothing. All
else is real: the tokenizer, the replica, the router, the ingress and the client.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import yaml
from tokenizers import Tokenizer

from benchmarks.tiny import save_tiny
from deployments.backends.base import Generation, Token
from graphs.local import free_port, private_env
from rollgraph.process.children import temp_root

TOKENS_PER_S, SEQUENCES = 20_000, 256  # of one replica
N, SHORTEST, LONGEST = 16, 500, 1500  # A group's rollouts end at different times, as real ones do.
PROMPTS_PER_REPLICA, PROMPT_CHARS = 28, 1200  # more than fit at once, so that there is a queue
ROOT = Path(__file__).parents[1]
TEXT = (ROOT / "docs" / "contributing.md").read_text()
PROCESSES = ("router", "replicas", "ingress", "proxy", "rest of Ray", "client")
HEADINGS = ("Path", *PROCESSES, "Tokens a second", "Tokens a second of the router's CPU")

Chat = list[dict[str, str]]


class Paced:
    """Passes for a backend. Each step takes as long as a full batch does, and quotes `TEXT`."""

    def __init__(self, real: Any, token_ids: list[int]) -> None:
        self._real = real
        self._token_ids = token_ids
        self._logprobs = -np.random.default_rng(0).exponential(size=SEQUENCES).astype(np.float32)
        self._waiting: deque[tuple[int, range]] = deque()  # each sample's places in the text
        self._running: dict[int, list[int]] = {}  # each sample's next place, and its last
        self._due = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def add(self, task: Generation) -> None:
        for sample in task.samples:
            draw = random.Random(sample.seed)
            first = draw.randrange(len(self._token_ids) - LONGEST)
            places = range(first, first + draw.randint(SHORTEST, LONGEST))
            self._waiting.append((sample.id, places[len(sample.token_ids) :]))

    def abort(self, ids: set[int]) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry[0] not in ids)
        for id in ids:
            self._running.pop(id, None)

    def step(self) -> list[Token]:
        now = time.monotonic()
        self._due = max(self._due + SEQUENCES / TOKENS_PER_S, now)
        time.sleep(self._due - now)
        while self._waiting and len(self._running) < SEQUENCES:
            id, places = self._waiting.popleft()
            self._running[id] = [places[0], places[-1]]
        tokens = []
        for (id, own), logprob in zip(self._running.items(), self._logprobs.tolist(), strict=False):
            tokens.append(Token(id, self._token_ids[own[0]], logprob))
            if own[0] == own[1]:
                tokens[-1].finish = "length"
            own[0] += 1
        return tokens


def through_client(client: Any, prompts: list[Chat]) -> int:
    groups = client.generate(prompts, n=N, max_tokens=LONGEST)
    return sum(len(rollout.token_ids) for group in groups for rollout in group.rollouts)


def through_openai(url: str, prompts: list[Chat], stream: bool = False) -> int:
    """A request for each prompt, with what a trainer needs: token ids and logprobs."""
    options = {"n": N, "max_tokens": LONGEST, "logprobs": True, "return_token_ids": True}
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}

    def ask(messages: Chat) -> int:
        reply = http.post(f"{url}/v1/chat/completions", json={"messages": messages, **options})
        text = reply.raise_for_status().text
        last = text.rsplit("\n\n", 3)[-3].removeprefix("data: ") if stream else text  # before DONE
        return int(json.loads(last)["usage"]["completion_tokens"])

    client = httpx.Client(timeout=None, limits=httpx.Limits(), trust_env=False)
    with client as http, ThreadPoolExecutor(len(prompts)) as threads:
        return sum(threads.map(ask, prompts))


def cpu_by_process(status: dict[str, Any]) -> Counter[str]:
    """Seconds so far."""
    named = {replica["pid"]: "replicas" for replica in status["replicas"]}
    named |= {status["router"]["pid"]: "router", os.getpid(): "client"}
    seconds: Counter[str] = Counter()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            title, used_s = " ".join(process.cmdline()[:1]).lower(), sum(process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            continue
        by_title = next((name for name in ("ingress", "proxy") if name in title), "rest of Ray")
        seconds[named.get(process.pid, by_title)] += used_s
    return seconds


def measure(run: Callable[[list[Chat]], int], status: dict[str, Any]) -> dict[str, float]:
    """Microseconds of each process's CPU for a token, and the tokens in a second."""
    count = PROMPTS_PER_REPLICA * len(status["replicas"])
    starts = random.sample(range(len(TEXT) - PROMPT_CHARS), count)
    prompts = [[{"role": "user", "content": TEXT[at : at + PROMPT_CHARS]}] for at in starts]
    before, began = cpu_by_process(status), time.perf_counter()
    tokens = run(prompts)
    seconds, used = time.perf_counter() - began, cpu_by_process(status) - before
    return {name: used[name] / tokens * 1e6 for name in PROCESSES} | {"rate": tokens / seconds}


def row(path: str, figures: dict[str, float]) -> str:
    costs = " | ".join(f"{figures[name]:.2f}" for name in PROCESSES)
    return f"| {path} | {costs} | {figures['rate']:,.0f} | {1e6 / figures['router']:,.0f} |"


def main(home: Path, replicas: int, paths: list[str], rounds: int) -> None:
    os.environ.update(private_env(home))
    # Only now: Ray reads the environment as it is imported.
    import ray
    from ray import serve

    import rollgraph
    from deployments.config import load
    from deployments.replica.deployment import Replica
    from graphs.rollout import bind
    from rollgraph.transport.private_api import PROXY_ENV

    os.environ.update(PROXY_ENV)  # as `rollgraph serve` does
    save_tiny(home / "model")
    token_ids = Tokenizer.from_file(str(home / "model" / "tokenizer.json")).encode(TEXT).ids

    class PacedReplica(Replica):
        def wrap_backend(self, backend: Any) -> Any:
            return Paced(backend, token_ids)

    results = defaultdict(list)
    quiet: dict[str, Any] = {"include_dashboard": False, "log_to_driver": False}
    ray.init("local", num_cpus=replicas, _temp_dir=str(home), **quiet)  # Each reserves a CPU.
    try:
        shipped = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        del shipped["applications"]
        shipped["http_options"]["port"] = port = free_port()
        serve.start(**shipped)
        pool = {"backend": "torch", "replicas": replicas, "max_sequences": SEQUENCES}
        config = load({"model": "./model", "pools": [pool]})
        serve.run(bind(config, home, PacedReplica), name="rollgraph")
        url = f"http://127.0.0.1:{port}"
        with rollgraph.connect() as by_handle, rollgraph.connect(url) as by_http:
            while sum(one["state"] == "ready" for one in by_handle.status()["replicas"]) < replicas:
                time.sleep(0.5)
            runs = {
                "handle": partial(through_client, by_handle),
                "http": partial(through_client, by_http),
                "openai": partial(through_openai, url),
                "streamed": partial(through_openai, url, stream=True),
            }
            print(f"Microseconds of CPU for each token, with {replicas} replicas:\n")
            print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
            for _, path in itertools.product(range(rounds), paths):
                results[path].append(measure(runs[path], by_handle.status()))
                print(row(path, results[path][-1]), flush=True)
    finally:
        ray.shutdown()
    print("\nThe medians:")
    for path, own in results.items():
        print(row(path, {name: statistics.median(run[name] for run in own) for name in own[0]}))


if __name__ == "__main__":
    usual = ["handle", "http", "openai"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--paths", nargs="+", choices=[*usual, "streamed"], default=usual)
    parser.add_argument("--rounds", type=int, default=1, help="each path takes 35 s a round")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rg", dir=temp_root()) as folder:
        main(Path(folder), args.replicas, args.paths, args.rounds)
