"""From changed weights to a token under them, by each transport: python -m benchmarks.transports"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

import rollgraph
from benchmarks import contest
from benchmarks.broadcaster import Broadcaster, lora_tensors
from benchmarks.server import Server, serve_run
from benchmarks.workload import DTYPE_NAME, adapted_model, base_model
from graphs.local import free_port

PROMPT = list(range(1000, 1016))

Peer = tuple[Server | None, Callable[[], object], Callable[[], object]]
"""Its server, the trainer's change, which is not timed, and the way to a token, which is."""


@torch.no_grad()
def nudge(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        tensor *= 1.01


def peers(plain: Server, sharing: Server, address: str, folder: Path) -> dict[str, Peer]:
    client, attached = rollgraph.connect(plain.url), rollgraph.connect(sharing.url)
    adapted, model, shared = adapted_model(), base_model(), attached.attach()
    lora, steps = lora_tensors(adapted), itertools.count()
    broadcaster, http = Broadcaster(plain.url, address, lora), httpx.Client(timeout=600)
    seen: set[tuple[rollgraph.Client, int]] = set()

    def then_sample(
        publish: Callable[[], object], on: rollgraph.Client = client
    ) -> Callable[[], None]:
        def run() -> None:
            publish()
            [group] = on.generate([PROMPT], max_tokens=1)
            new = on, group.rollouts[0].weight_versions[0].version
            assert new not in seen
            seen.add(new)

        return run

    def by_folder() -> None:
        model.save_pretrained(folder)
        http.post(
            f"{plain.url}/update_weights", json={"weight_dir": str(folder)}
        ).raise_for_status()

    def in_place() -> None:
        with shared.step():
            nudge(*shared.model.parameters())

    @torch.inference_mode()
    def save_and_reload() -> None:
        model.save_pretrained(folder)
        base_model(str(folder)).generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=1)

    def new_adapter() -> None:
        nudge(*lora.values())

    def new_model() -> None:
        nudge(*model.parameters())

    return {
        "Adapter: `publish`": (plain, new_adapter, then_sample(lambda: client.publish(adapted))),
        "Adapter: broadcast": (
            plain,
            new_adapter,
            then_sample(lambda: broadcaster.update(next(steps), lora)),
        ),
        "Full: save, then `/update_weights`": (plain, new_model, then_sample(by_folder)),
        "Full: single copy": (sharing, lambda: None, then_sample(in_place, attached)),
        "Full: save, then reload in transformers": (None, new_model, save_and_reload),
    }


@contextlib.contextmanager
def peak_growth() -> Iterator[list[int]]:
    """Of the node's memory that cannot be reclaimed: that of the trainer and of the whole graph."""

    def used() -> int:
        memory = psutil.virtual_memory()
        return memory.total - memory.free - memory.buffers - memory.cached + memory.shared

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], used() - before)

    before, peak, done = used(), [0], threading.Event()
    threading.Thread(target=watch).start()
    try:
        yield peak
    finally:
        done.set()


def sleep_memory(server: Server) -> list[int]:
    with rollgraph.connect(server.url) as client:
        replica = psutil.Process(client.status()["replicas"][0]["pid"])
        awake = replica.memory_full_info().uss
        client.sleep()
        return [awake // 10**6, replica.memory_full_info().uss // 10**6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, address = parser.parse_args().rounds, f"127.0.0.1:{free_port()}"

    with contest.private() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pool = {"backend": "torch", "num_gpus": 0}
        common = {"dtype": DTYPE_NAME, "keep_versions": 2, "hang_timeout_s": 3600}
        routes = {
            "adapter_roots": [folder],
            "collective": {"addresses": [address], "device": "cpu", "lora_alpha": 32},
        }
        plain = stack.enter_context(serve_run(pools=[pool], **routes, **common))
        sharing = stack.enter_context(
            serve_run(pools=[{**pool, "shared_weights": "announced"}], **common)
        )
        entrants = peers(plain, sharing, address, Path(folder))
        runs: dict[str, list[Any]] = {name: [] for name in entrants}
        for _, (name, (server, change, run)) in itertools.product(
            range(rounds + 1), entrants.items()
        ):
            with contextlib.ExitStack() as frozen:
                for other in (plain, sharing):
                    if other is not server:
                        frozen.enter_context(other.frozen())
                change()
                time.sleep(1.5)
                with peak_growth() as peak:
                    began = time.perf_counter()
                    run()
                    runs[name].append((time.perf_counter() - began, peak[0]))
        print("The replica's own memory in MB, awake and asleep:", *sleep_memory(plain))
    size = sum(parameter.nbytes for parameter in base_model().parameters())
    print(
        f"| {size / 1e6:.0f} MB in {DTYPE_NAME} | Seconds | Peak extra memory, MB |\n|---|---|---|"
    )
    for name, own in runs.items():  # the first round warms up, and counts only for memory
        seconds = statistics.median(took for took, _ in own[1:])
        print(f"| {name} | {seconds:.2f} | {max(peak for _, peak in own) / 1e6:.0f} |")


if __name__ == "__main__":
    main()
