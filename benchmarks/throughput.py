"""Output tokens a second, prefill included: python -m benchmarks.throughput"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.server import serve_run
from benchmarks.workload import Batch, batches
from graphs.local import private_env

SETTLE_S = 2  # for a thawed cluster to catch up with its timers

# In a peer's own process.
_open = contextlib.ExitStack()
_generate: peers.Generate


def _start(peer: Callable[..., Any], *args: Any) -> None:
    global _generate
    _generate = _open.enter_context(peer(*args))
    _generate([list(range(100, 116))])


def _rate(batch: Batch) -> float:
    began = time.perf_counter()
    return _generate(batch) / (time.perf_counter() - began)


def _stop() -> None:
    _open.close()


def launch(stack: contextlib.ExitStack, *peer: Any) -> Callable[[Batch], float]:
    """Start a peer in a process of its own, and warm it up."""
    process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    process.submit(_start, *peer).result()
    stack.callback(process.submit, _stop)
    return lambda batch: process.submit(_rate, batch).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with a `prompt` or a `question`")
    parser.add_argument("--backend", choices=["torch", "vllm"], default="torch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--transformers-rounds", type=int, default=3, help="it is slow")
    args = parser.parse_args()

    work, on_torch = batches(args.prompts), args.backend == "torch"
    rounds = [(next(work), next(work)) for _ in range(args.rounds)]
    rates: dict[str, list[float]] = defaultdict(list)
    memory_gb = 0.0
    with contextlib.ExitStack() as stack:
        os.environ.update(private_env(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        pools = [{"backend": args.backend, "num_gpus": 0}]
        server = stack.enter_context(serve_run(dtype="bfloat16", pools=pools))
        engine = launch(stack, peers.torch_alone if on_torch else peers.vllm_alone)
        baseline = launch(stack, peers.transformers_peft) if on_torch else None
        graph = launch(stack, peers.graph, server.url)
        for number, (batch, another) in enumerate(rounds):
            time.sleep(SETTLE_S)
            rates["the graph"].append(graph(batch))
            memory_gb = max(memory_gb, server.memory_gb())
            if on_torch:
                rates["the engine, beside the idle graph"].append(engine(another))
            with server.frozen():
                rates["the engine, alone"].append(engine(batch))
                if baseline and number < args.transformers_rounds:
                    rates["transformers + peft"].append(baseline(batch))
            print({name: round(own[-1]) for name, own in rates.items()}, flush=True)

    first = statistics.median(rates["the graph"])
    print("\n| Peer | tok/s | Range | The graph / this |\n|---|---|---|---|")
    for name, own in rates.items():
        median, spread = statistics.median(own), f"{min(own):.0f}-{max(own):.0f}"
        print(f"| {name} | {median:.0f} | {spread} | {first / median:.2f} |")
    print(f"\nThe graph's memory: {memory_gb:.2f} GB")


if __name__ == "__main__":
    main()
