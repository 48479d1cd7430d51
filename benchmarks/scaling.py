"""What the graph itself costs, by call and by request: python -m benchmarks.scaling [calls|http]

The engine is a stand-in that answers at once, so this measures the graph alone.
"""

import os
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from benchmarks.tiny import save_tiny
from deployments.backends.base import Generation, Token
from graphs.local import free_port, private_env
from rollgraph.process.children import temp_root

USUAL_PROMPTS, N, PROMPT_TOKENS, NEW_TOKENS = 1024, 16, 200, 4
REQUESTS = {64: 512, 1: 64}  # in a round, by how many are open at a time
ROUNDS = 3
SHIPPED = Path(__file__).parents[1] / "serve_config.yaml"


class Instant:
    """Passes for a backend, and computes nothing."""

    def __init__(self, real: Any) -> None:
        self._real, self._tasks = real, []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def add(self, task: Generation) -> None:
        self._tasks.append(task)

    def step(self) -> list[Token]:
        tasks, self._tasks = self._tasks, []
        return [
            Token(sample.id, 100, -1.0, finish=task.sampling.finish(100, count + 1))
            for task in tasks
            for sample in task.samples
            for count in range(task.sampling.max_tokens)
        ]


def measure(client: Any, prompts: int) -> tuple[float, int, float]:
    """Seconds for one call, the router's largest resident memory, and its seconds of CPU."""
    batch = [random.choices(range(40_000), k=PROMPT_TOKENS) for _ in range(prompts)]
    router, done, peak = psutil.Process(client.status()["router"]["pid"]), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], router.memory_info().rss)

    threading.Thread(target=watch).start()
    began, used_s = time.perf_counter(), cpu_s(router.pid)
    try:
        assert len(client.generate(batch, n=N, max_tokens=NEW_TOKENS)) == prompts
        return time.perf_counter() - began, peak[0], cpu_s(router.pid) - used_s
    finally:
        done.set()


def cpu_s(*pids: int) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def cpu_by_part() -> Counter[str]:
    """Seconds that the cluster's processes have used: the proxy, each deployment, and the rest."""
    used = Counter[str]()
    for child in psutil.Process().children(recursive=True):
        title = re.match(r"ray::(?:ServeReplica:\w+:([\w:-]+)|(Proxy))", " ".join(child.cmdline()))
        used[(title[1] or "proxy") if title else "rest of Ray"] += cpu_s(child.pid)
    return used


def request_cost_ms(url: str, at_once: int) -> dict[str, float]:
    """CPU time for each of many requests. What the processes use when idle is counted too."""
    body = {"prompt": list(range(32)), "max_tokens": NEW_TOKENS, "logprobs": 0}
    count = REQUESTS[at_once]
    with httpx.Client(timeout=60) as http, ThreadPoolExecutor(at_once) as threads:
        before = cpu_by_part()
        for reply in threads.map(lambda _: http.post(url, json=body), range(count)):
            reply.raise_for_status()
    return {part: (used - before[part]) / count * 1e3 for part, used in cpu_by_part().items()}


def report_requests(url: str) -> None:
    for at_once in REQUESTS:
        rounds = [request_cost_ms(url, at_once) for _ in range(ROUNDS)]
        median = sorted(rounds, key=lambda costs: sum(costs.values()))[ROUNDS // 2]
        parts = ", ".join(f"{part} {ms:.1f}" for part, ms in sorted(median.items()))
        total = sum(median.values())
        print(f"{total:.1f} ms of CPU for each HTTP request, {at_once} at a time ({parts})")


def report_calls(client: Any) -> None:
    idle = psutil.Process(client.status()["router"]["pid"]).memory_info().rss
    runs = [[measure(client, USUAL_PROMPTS * k) for k in (1, 10)] for _ in range(ROUNDS)]
    for column, factor in enumerate((1, 10)):
        rollouts = USUAL_PROMPTS * N * factor
        seconds, _, router_s = map(statistics.median, zip(*(r[column] for r in runs), strict=True))
        # From the first round: later ones reuse memory that the process has kept.
        growth_mb = (runs[0][column][1] - idle) >> 20
        print(
            f"{rollouts} rollouts: {rollouts / seconds:.0f} a second, and "
            f"{rollouts / router_s:.0f} a second of the router's CPU; router +{growth_mb} MB"
        )


def main(home: Path, wanted: list[str]) -> None:
    os.environ.update(private_env(home))
    # Only now: Ray reads the environment as it is imported.
    import ray
    from ray import serve

    import rollgraph
    from deployments.config import load
    from deployments.replica.deployment import Replica
    from graphs.rollout import bind

    class InstantReplica(Replica):
        def wrap_backend(self, backend: Any) -> Any:
            return Instant(backend)

    save_tiny(home / "model")
    ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=str(home))
    try:
        shipped = yaml.safe_load(SHIPPED.read_text())
        del shipped["applications"]
        shipped["http_options"]["port"] = port = free_port()
        serve.start(**shipped)
        config = load({"model": "./model", "pools": [{"backend": "torch", "max_sequences": 1024}]})
        serve.run(bind(config, home, InstantReplica), name="rollgraph")
        with rollgraph.connect() as client:
            if "calls" in wanted:
                report_calls(client)
            if "http" in wanted:
                report_requests(f"http://127.0.0.1:{port}/v1/completions")
    finally:
        ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rg", dir=temp_root()) as folder:
        main(Path(folder), sys.argv[1:] or ["calls", "http"])
