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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel

import rollgraph
from benchmarks import contest
from benchmarks.server import Server
from benchmarks.workload import MODEL, adapted_model, base_model, random_ids

PROMPT = list(range(1000, 1016))
PUBLISH_EVERY_S = 2

Clients = dict[str, rollgraph.Client]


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

    body = {"prompt": PROMPT, "max_tokens": 150, "ignore_eos": True, "stream": True}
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


def steady_rate(client: rollgraph.Client, model: Any, publishing: rollgraph.Client | None) -> float:
    """Tokens a second over 16 groups, 8 at a time. Each is sent as another ends."""
    done, rng = threading.Event(), random.Random()

    def publish() -> None:
        due = time.monotonic()
        while publishing and not done.wait((due := due + PUBLISH_EVERY_S) - time.monotonic()):
            publishing.publish(model)

    def group(max_tokens: int) -> int:
        [reply] = client.generate(
            [random_ids(rng, 64)], n=8, max_tokens=max_tokens, ignore_eos=True
        )
        return sum(len(rollout.token_ids) for rollout in reply.rollouts)

    with ThreadPoolExecutor(1) as trainer, ThreadPoolExecutor(8) as callers:
        began, publisher = time.perf_counter(), trainer.submit(publish)
        try:  # uneven lengths, so that new requests keep coming
            tokens = sum(callers.map(group, [*range(8, 72, 8), *range(64, 0, -8)]))
            return tokens / (time.perf_counter() - began)
        finally:
            done.set()
            publisher.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds

    model = adapted_model(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    with (
        contest.private(),
        contest.graph(replicas=2) as server,
        rollgraph.connect(server.url) as client,
    ):
        os.environ.update(server.env)  # its Ray's folder and token
        clients = {"through Ray": rollgraph.connect(), "over HTTP": client}
        first_tokens(server, clients, model, rounds)
        trainers = {"no publishing": None, **clients}
        rates = [[steady_rate(client, model, one) for one in trainers.values()] for _ in range(3)]
        calm, *busy = map(statistics.median, zip(*rates, strict=True))
        for way, rate in zip(clients, busy, strict=True):
            print(f"{calm:.0f} tok/s, and {rate:.0f} while publishing {way}: {rate / calm:.2f}")
        for publishes in (0, 5):
            gaps = token_gaps(server.url, client, model, publishes)
            print(
                f"a running rollout, {publishes} publishes: median gap "
                f"{statistics.median(gaps) * 1e3:.0f} ms, longest {max(gaps) * 1e3:.0f} ms"
            )
        report = client.verify()[0]  # the replicas are alike
        print(
            f"{report.dtype} logprob gap: mean {report.mean_gap:.2g}, largest {report.max_gap:.2g}"
        )


if __name__ == "__main__":
    main()
