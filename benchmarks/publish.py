"""From new weights to the first token under them: python -m benchmarks.publish"""

import argparse
import itertools
import json
import statistics
import tempfile
import threading
import time
from typing import Any

import httpx
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel

import rollgraph
from benchmarks.server import serve_run
from benchmarks.workload import MODEL, adapted_model, base_model

PROMPT = list(range(1000, 1016))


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

    body = {"prompt": PROMPT, "max_tokens": 300, "ignore_eos": True, "stream": True}
    times, publisher = [], threading.Thread(target=publish)
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as reply:
        publisher.start()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                assert "error" not in json.loads(line[6:])
                times.append(time.perf_counter())
    assert not publisher.is_alive(), "the rollout ended before the publishes did"
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds

    model = adapted_model(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    with serve_run(dtype="bfloat16") as server, rollgraph.connect(server.url) as client:
        peers = {
            "publish, then a token": lambda: publish_and_sample(client, model),
            "save, reload, then a token": lambda: save_and_reload(model),
        }
        times: dict[str, list[float]] = {name: [] for name in peers}
        for _, (name, peer) in itertools.product(range(rounds + 1), peers.items()):
            time.sleep(0.5)
            began = time.perf_counter()
            peer()
            times[name].append(time.perf_counter() - began)
        for name, (first, *rest) in times.items():
            median = statistics.median(rest)
            print(f"{name}: median {median * 1e3:.0f} ms (the first time, {first * 1e3:.0f} ms)")
        for publishes in (0, 5):
            gaps = token_gaps(server.url, client, model, publishes)
            print(
                f"a running rollout, {publishes} publishes: median gap "
                f"{statistics.median(gaps) * 1e3:.0f} ms, longest {max(gaps) * 1e3:.0f} ms"
            )
        [report] = client.verify()
        print(f"bfloat16 logprob gap: mean {report.mean_gap:.3f}, largest {report.max_gap:.3f}")


if __name__ == "__main__":
    main()
