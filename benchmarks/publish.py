"""What publishing costs, in latency and in throughput: python -m benchmarks.publish"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import psutil
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel

import rollgraph
from benchmarks import contest
from benchmarks.server import Server, serve_run
from benchmarks.workload import MODEL, adapted_model, base_model, random_ids
from rollgraph.process.children import family

PROMPT = list(range(1000, 1016))
PUBLISH_EVERY_S = 2
LENGTHS = [*range(8, 72, 8), *range(64, 0, -8)]  # uneven, so that new requests keep coming
PARTS = ("cpu", "throughput", "gaps", "latency")
WARM_UPS = 5  # of each way. After them, each publish also erases a version, as in a long run.
BURST = 8  # publishes in one reading of the CPU time, which the system counts in steps of 10 ms
# By a part of the title that Ray gives the process.
PROCESSES = {
    "proxy": "proxy",
    "ingress": "ingress",
    "weights actor": "weights",
    "router": "router",
    "replica": "pool-",
}
OTHERS = "Ray's own"

Clients = dict[str, rollgraph.Client]
Ways = dict[str, Callable[[], object]]


def publish_and_sample(client: rollgraph.Client, model: Any) -> None:
    version = client.publish(model)
    [group] = client.generate([PROMPT], max_tokens=1)
    assert group.rollouts[0].weight_versions[0].version == version


def save_and_reload(model: Any) -> None:
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        model.save_pretrained(folder)
        # From the local snapshot, so that no request to the hub counts against it.
        reloaded: Any = PeftModel.from_pretrained(base_model(model.name_or_path), folder)
        reloaded.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=1, do_sample=True)


def token_gaps(url: str, client: rollgraph.Client, model: Any, publishes: int) -> list[float]:
    """Seconds between the chunks of one streamed rollout, while `publishes` are made."""

    def publish() -> None:
        for _ in range(publishes):
            time.sleep(0.5)
            client.publish(model)

    body = {"prompt": PROMPT, "max_tokens": 600, "ignore_eos": True, "stream": True}
    times, publisher = [], threading.Thread(target=publish)
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as reply:
        publisher.start()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                assert "error" not in json.loads(line[6:])
                times.append(time.perf_counter())
    assert not publisher.is_alive(), "the rollout ended before the publishes did"
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def publish_into_vllm(server: Server, model: Any) -> None:
    contest.load_into_vllm(server, model, name := uuid.uuid4().hex)
    body = {"model": name, "prompt": PROMPT, "max_tokens": 1, "logprobs": 0}
    httpx.post(
        f"{server.url}/v1/completions", json=body, timeout=60, verify=False
    ).raise_for_status()


def first_tokens(graph: Server, clients: Clients, model: Any, rounds: int) -> None:
    with contest.tuned_vllm() as vllm:
        peers: dict[str, tuple[Callable[[], None], list[Server]]] = {
            **{
                f"publish {way}": (partial(publish_and_sample, c, model), [vllm])
                for way, c in clients.items()
            },
            "save, load into vllm serve": (lambda: publish_into_vllm(vllm, model), [graph]),
            "save, reload in transformers": (lambda: save_and_reload(model), [graph, vllm]),
        }
        times: dict[str, list[float]] = {name: [] for name in peers}
        for _, (name, (peer, others)) in itertools.product(range(rounds + 1), peers.items()):
            with contextlib.ExitStack() as frozen:
                for other in others:
                    frozen.enter_context(other.frozen())
                time.sleep(1)
                began = time.perf_counter()
                peer()
                times[name].append(time.perf_counter() - began)
    for name, (first, *rest) in times.items():
        median = statistics.median(rest)
        print(f"{name}, then a token: median {median * 1e3:.0f} ms (at first, {first * 1e3:.0f})")


def steady_rate(client: rollgraph.Client, publish: Callable[[], object] | None) -> float:
    """Tokens a second over 16 groups, 8 at a time. Each is sent as another ends.

    Every run has the same lengths and new prompts, so no cache helps one side. A group takes the
    latest version, so with publishes the engine's batch has several adapters.
    """
    done, rng = threading.Event(), random.Random()

    def keep_publishing() -> None:
        # The first comes after half a period, so that a run has its full share on average.
        due = time.monotonic() - PUBLISH_EVERY_S / 2
        while publish and not done.wait((due := due + PUBLISH_EVERY_S) - time.monotonic()):
            publish()

    def group(max_tokens: int) -> int:
        [reply] = client.generate(
            [random_ids(rng, 64)], n=8, max_tokens=max_tokens, ignore_eos=True
        )
        return sum(len(rollout.token_ids) for rollout in reply.rollouts)

    with ThreadPoolExecutor(1) as trainer, ThreadPoolExecutor(8) as callers:
        began, publisher = time.perf_counter(), trainer.submit(keep_publishing)
        try:
            tokens = sum(callers.map(group, LENGTHS))
            seconds = time.perf_counter() - began
        finally:
            done.set()
            publisher.result()
    assert tokens == 8 * sum(LENGTHS)
    return tokens / seconds


def throughput(client: rollgraph.Client, ways: Ways, rounds: int) -> None:
    sides = [("with no publishes", None), *ways.items()]
    rates: dict[str, list[float]] = {name: [] for name, _ in sides}
    steady_rate(client, None)  # The engine's cache takes its pages.
    for turn in range(rounds):
        first = turn % len(sides)
        for name, publish in sides[first:] + sides[:first]:
            rates[name].append(steady_rate(client, publish))
    calm = rates[sides[0][0]]
    print("| Sampling | Tokens a second | Share of the same round's first row |\n|---|---|---|")
    for name, own in rates.items():
        shares = [rate / without for rate, without in zip(own, calm, strict=True)]
        print(f"| {name} | {_spread(own, '.0f')} | {_spread(shares, '.2f')} |", flush=True)


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def cpu_seconds(server: Server) -> dict[str, float]:
    """So far, by kind of process."""
    seconds = defaultdict(float, trainer=time.process_time())
    for member in family(server.process.pid):
        with contextlib.suppress(psutil.Error):
            title = " ".join(member.cmdline()[:1]).partition("ray::")[2].lower()
            kind = next((kind for kind, mark in PROCESSES.items() if mark in title), OTHERS)
            seconds[kind] += sum(member.cpu_times()[:2])
    return seconds


def publish_costs(server: Server, ways: Ways, rounds: int) -> None:
    """Each process's CPU time for one publish to an idle graph, less what it takes anyway."""

    def burst(publish: Callable[[], object] | None) -> tuple[dict[str, float], float]:
        before, began = cpu_seconds(server), time.monotonic()
        for _ in range(BURST):
            if publish:
                publish()
            time.sleep(0.3)  # The replica loads it.
        after = cpu_seconds(server)
        return {kind: after[kind] - before[kind] for kind in kinds}, time.monotonic() - began

    kinds = ["trainer", *PROCESSES, OTHERS]
    costs: dict[str, list[list[float]]] = {name: [] for name in ways}
    for _ in range(rounds):
        idle, idle_s = burst(None)
        for name, publish in ways.items():
            busy, busy_s = burst(publish)
            row = [(busy[kind] - idle[kind] * busy_s / idle_s) / BURST for kind in kinds]
            costs[name].append([*row, sum(row)])
    print(f"| CPU seconds of a publish | {' | '.join(kinds)} | all |")
    print("|---" * (len(kinds) + 2) + "|")
    for name, rows in costs.items():
        medians = map(statistics.median, zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(f'{one:.3f}' for one in medians)} |", flush=True)


def publish_changed(client: rollgraph.Client, model: Any, policy: str | None) -> int:
    """No two versions are alike. One tensor is enough for that, and costs next to nothing."""
    next(p for p in model.parameters() if p.requires_grad).data.add_(1e-6)
    return client.publish(model, policy=policy)


def running_rollout(server: Server, client: rollgraph.Client, model: Any) -> None:
    for publishes in (0, 5):
        gaps = token_gaps(server.url, client, model, publishes)
        print(
            f"a running rollout, {publishes} publishes: median gap "
            f"{statistics.median(gaps) * 1e3:.0f} ms, longest {max(gaps) * 1e3:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument(
        "--unused",
        action="store_true",
        help="publish to a policy that no request uses, so that every batch has one adapter",
    )
    args = parser.parse_args()

    model = adapted_model(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    with contest.private() as stack:
        server = stack.enter_context(serve_run())
        client = stack.enter_context(rollgraph.connect(server.url))
        os.environ.update(server.env)  # its Ray's folder and token
        import ray  # Only now: it reads the environment as it is imported.

        stack.callback(ray.shutdown)  # before the cluster goes
        clients = {"through Ray": stack.enter_context(rollgraph.connect()), "over HTTP": client}
        for one in clients.values():
            publish_and_sample(one, model)
        policy = "unused" if args.unused else None
        ways: Ways = {
            f"publishing {way}": partial(publish_changed, one, model, policy)
            for way, one in clients.items()
        }
        for _, publish in itertools.product(range(WARM_UPS), ways.values()):
            publish()
        if "cpu" in args.only:
            publish_costs(server, ways, args.rounds)
        if "throughput" in args.only:
            throughput(client, ways, args.rounds)
        if "gaps" in args.only:
            running_rollout(server, client, model)
        if "latency" in args.only:
            first_tokens(server, clients, model, args.rounds)
        [report] = client.verify(against=model, policy=policy)
        print(f"verify: {report.verdict}, mean gap {report.mean_gap:.2g} in {report.dtype}")


if __name__ == "__main__":
    main()
