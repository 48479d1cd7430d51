"""What one step of full fine-tuning costs to publish: python -m benchmarks.full_weights"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

import rollgraph
from benchmarks import contest
from benchmarks.server import Server, serve_run
from benchmarks.transports import PROMPT, peak_growth
from benchmarks.workload import MODEL, base_model

LEARNING_RATE = 1e-6


class Trainer:
    """AdamW on float32 master weights, as in mixed precision. `model` is what it publishes."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._master = base_model()
        self._optimizer = torch.optim.AdamW(self._master.parameters(), LEARNING_RATE, fused=True)
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        self.size = sum(parameter.nbytes for parameter in self.model.parameters())
        torch.manual_seed(0)

    def step(self) -> None:
        tokens = torch.randint(100, 30_000, (1, 32))
        self._master(tokens, labels=tokens).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.model.load_state_dict(self._master.state_dict())


def stored_bytes(client: rollgraph.Client, version: int) -> int:
    """Of the files that no earlier version has. They are what was sent, and a list of tensors."""
    folder = Path(client.status()["weights"]["folder"], "default", f"v{version:06d}")
    return sum(facts.st_size for f in folder.iterdir() if (facts := f.stat()).st_nlink == 1)


@contextlib.contextmanager
def graph(replicas: int) -> Iterator[tuple[Server, rollgraph.Client]]:
    pool = {"backend": "torch", "num_gpus": 0, "replicas": replicas, "num_cpus": 0}
    config = {"pools": [pool]} if replicas > 1 else {}
    with (
        serve_run(hang_timeout_s=3600, **config) as server,
        rollgraph.connect(server.url) as client,
    ):
        while sum(one["state"] == "ready" for one in client.status()["replicas"]) < replicas:
            time.sleep(0.5)
        yield server, client


def against_reloading(trainer: Trainer, server: Server, client: Any, rounds: int) -> str:
    shares = []

    def publish() -> None:
        version = client.publish(trainer.model)
        [group] = client.generate([PROMPT], max_tokens=1)
        assert group.rollouts[0].weight_versions[0].version == version

    @torch.inference_mode()
    def save_and_reload() -> None:
        trainer.model.save_pretrained(folder)
        reloaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=trainer.model.dtype)
        reloaded.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=1)

    runs: dict[Callable[[], None], list[tuple[float, int]]] = {publish: [], save_and_reload: []}
    with tempfile.TemporaryDirectory() as folder:
        for _, run in itertools.product(range(rounds + 1), runs):
            if run is publish:
                trainer.step()
            with contextlib.nullcontext() if run is publish else server.frozen():
                time.sleep(1)
                with peak_growth() as peak:
                    began = time.perf_counter()
                    run()
                    runs[run].append((time.perf_counter() - began, peak[0]))
            if run is publish:
                shares.append(stored_bytes(client, client.versions()[-1].number) / trainer.size)
    # The first publish is always a whole copy, and the first reload warms up.
    ours, theirs = (statistics.median(took for took, _ in own[1:]) for own in runs.values())
    memory = statistics.median(peak for _, peak in runs[publish][1:]) / trainer.size
    figures = (
        ours,
        theirs,
        ours / theirs,
        statistics.median(shares[1:]),
        memory,
        runs[publish][0][0],
    )
    name = str(trainer.model.dtype).removeprefix("torch.")
    return f"| {name} | " + " | ".join(f"{figure:.3g}" for figure in figures) + " |"


def actor_seconds(trainer: Trainer, client: rollgraph.Client) -> float:
    """The weights actor's CPU time, from a publish until every replica has it."""
    actor = psutil.Process(client.status()["weights"]["pid"])
    before = sum(actor.cpu_times()[:2])
    version = client.publish(trainer.model)
    time.sleep(4)  # Asking for the status costs the actor time too.
    while any(replica["base"] != version for replica in client.status()["replicas"]):
        time.sleep(1)
    return float(sum(actor.cpu_times()[:2]) - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--replicas", type=int, default=4, help="of the second graph; 1 for none")
    args = parser.parse_args()
    with contest.private() as stack:
        server, client = stack.enter_context(graph(1))
        print("| Type | Publish, s | Reload, s | Ratio | Bytes | Memory | First publish, s |")
        print("|---|---|---|---|---|---|---|")
        for dtype in (torch.float32, torch.bfloat16):
            trainer = Trainer(dtype)
            print(against_reloading(trainer, server, client, args.rounds), flush=True)
        if args.replicas > 1:
            graphs = [(server, client), stack.enter_context(graph(args.replicas))]
            seconds: list[list[float]] = [[], []]
            for _ in range(args.rounds + 1):
                trainer.step()
                for own in (0, 1):
                    with graphs[1 - own][0].frozen():
                        seconds[own].append(actor_seconds(trainer, graphs[own][1]))
            one, many = (statistics.median(own[1:]) for own in seconds)
            print(f"The weights actor's CPU: {one:.2f} s for one replica, {many:.2f} s for more")


if __name__ == "__main__":
    main()
