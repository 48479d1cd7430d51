"""Output tokens a second, prefill included: python -m benchmarks.throughput"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import contest, llama_cpp, peers, workload
from benchmarks.server import Server
from benchmarks.workload import MODEL, Workload

SETTLE_S = 3  # for a thawed server to catch up with its timers
GRAPH, BASELINE = "the graph", "the baseline"
PRIVATE, PER_CORE, BFLOAT16 = "rollgraph serve", "a replica for each core", "the graph in bfloat16"
LLAMA_CPP, VLLM, TRANSFORMERS = "llama.cpp", "vllm serve", "transformers + peft"
ENGINE, PRODUCTS = "the engine alone", "matrix products alone"
PEERS = ("vllm", "private", "per-core", "bfloat16", "engine", "products", "transformers")
TITLES = {
    "a": "short rollouts",
    "b": "a GRPO step",
    "c": "agents",
    "d": "separate requests",
    "e": "long rollouts",
    "f": "reasoning",
}

Rates = dict[str, dict[str, list[float]]]  # by workload, then by peer


def measure(workloads: dict[str, Workload], args: argparse.Namespace) -> Rates:
    rates: Rates = {}
    with contest.private() as stack:
        servers, runs = _start(stack, args)
        for name, work in workloads.items():
            print(f"({name}) {TITLES[name]}", flush=True)
            seeds = range(len(rates) * args.rounds, (len(rates) + 1) * args.rounds)
            rates[name] = _take_turns(runs, servers, work, seeds)
    return rates


def _start(
    stack: contextlib.ExitStack, args: argparse.Namespace
) -> tuple[dict[str, Server], dict[str, contest.Measure]]:
    servers, runs, source = dict[str, Server](), dict[str, contest.Measure](), args.model

    def serve(name: str, server: Any, client: Callable[..., Any], *more: str) -> None:
        servers[name] = stack.enter_context(server)
        runs[name] = contest.launch(stack, client, servers[name].url, *more)

    graph = partial(contest.graph, args.backend, source=source)
    serve(GRAPH, graph(), peers.over_http, source)
    if args.baseline:
        serve(BASELINE, graph(checkout=args.baseline.resolve()), peers.over_http, source)
    if "private" in args.peers:
        serve(PRIVATE, contest.private_graph(args.backend, source), peers.over_http, source)
    if "per-core" in args.peers:
        serve(PER_CORE, graph(contest.CORES), peers.over_http, source)
    if "bfloat16" in args.peers:
        serve(BFLOAT16, graph(dtype="bfloat16"), peers.over_http, source)
    if args.llama_cpp:
        serve(LLAMA_CPP, llama_cpp.serve(args.llama_cpp, source), llama_cpp.over_http)
    if "vllm" in args.peers:
        serve(VLLM, contest.tuned_vllm(source), peers.over_http, contest.ADAPTER)
    for key, name, peer in (
        ("engine", ENGINE, peers.torch_alone if args.backend == "torch" else peers.vllm_alone),
        ("products", PRODUCTS, peers.products_alone),
        ("transformers", TRANSFORMERS, peers.transformers_peft),
    ):
        if key in args.peers:
            runs[name] = contest.launch(stack, peer, source)
    return servers, runs


def _take_turns(
    runs: dict[str, contest.Measure], servers: dict[str, Server], work: Workload, seeds: range
) -> dict[str, list[float]]:
    """In an order that reverses each round. Only the peer at work is thawed."""
    rates = defaultdict(list)
    for turn, seed in enumerate(seeds):
        for peer in list(runs)[:: (-1) ** turn]:
            with contextlib.ExitStack() as frozen:
                for other in servers.keys() - {peer}:
                    frozen.enter_context(servers[other].frozen())
                time.sleep(SETTLE_S if peer in servers else 0)
                runs[peer](workload.warm_up, seed)
                tokens, seconds = runs[peer](work, seed)
            rates[peer].append(tokens / seconds)
            memory = f", {servers[peer].memory_gb():.1f} GB" if peer in servers else ""
            print(f"  {peer}: {tokens} tokens in {seconds:.1f} s{memory}", flush=True)
    return rates


def print_table(rates: Rates) -> None:
    print("\n| Workload | Peer | tok/s | Range | The graph / this |\n" + "|---" * 5 + "|")
    for name, by_peer in rates.items():
        for peer, own in by_peer.items():
            median, spread = statistics.median(own), f"{min(own):.0f}-{max(own):.0f}"
            ratio = statistics.median(by_peer[GRAPH]) / median
            print(f"| ({name}) {TITLES[name]} | {peer} | {median:.0f} | {spread} | {ratio:.2f} |")


def plot(rates: Rates, file: Path) -> None:
    heights = [len(by_peer) + 0.5 for by_peer in rates.values()]
    figure = Figure(figsize=(7, 0.7 + 0.36 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(rates), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, by_peer) in zip(panels, rates.items(), strict=True):
        medians = [statistics.median(own) for own in by_peer.values()]
        colours = [
            "#2563eb" if peer in (GRAPH, PRIVATE, BFLOAT16) else "#a8b0bd" for peer in by_peer
        ]
        panel.bar_label(panel.barh(list(by_peer), medians, color=colours), fmt="%.0f", padding=3)
        panel.set_title(f"({name}) {TITLES[name]}", loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("output tokens a second (median; CPU)")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prompts", type=Path, help="for (b): JSON Lines of `question` and `answer`"
    )
    parser.add_argument("--workloads", default="ae")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["vllm"])
    parser.add_argument("--llama-cpp", type=Path, help="a built source tree, as another peer")
    parser.add_argument("--backend", choices=["torch", "vllm"], default="torch")
    parser.add_argument("--baseline", type=Path, help="another checkout, as another peer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("throughput.png"))
    args = parser.parse_args()

    known: dict[str, Workload] = {
        "a": workload.equal_lengths,
        "c": workload.agents,
        "d": workload.separate_requests,
        "e": partial(workload.few_long, 512),
        "f": partial(workload.few_long, 1024),
    }
    if args.prompts:
        known["b"] = workload.grpo_step(args.prompts)
    if not args.workloads or set(args.workloads) - known.keys():
        parser.error("--workloads takes letters from a to f, and b needs --prompts")
    rates = measure({name: known[name] for name in args.workloads}, args)
    print_table(rates)
    plot(rates, args.plot)


if __name__ == "__main__":
    main()
