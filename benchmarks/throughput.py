"""Output tokens a second, prefill included: python -m benchmarks.throughput --prompts FILE"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import contest, peers, workload
from benchmarks.server import Server
from benchmarks.workload import DTYPE_NAME, MODEL, Workload

SETTLE_S = 3  # for a thawed server to catch up with its timers
GRAPH, VLLM, TRANSFORMERS = "the graph", "vllm serve", "transformers + peft"
BASELINE = "the baseline"
ENGINE, PRODUCTS = "the engine alone", "matrix products alone"
TITLES = {"a": "equal lengths", "b": "a GRPO step", "c": "agents", "d": "separate requests"}

Rates = dict[str, dict[str, list[float]]]  # by workload, then by peer


def measure(workloads: dict[str, Workload], args: argparse.Namespace) -> Rates:
    backend, rounds = args.backend, args.rounds
    rates: Rates = {}
    with contest.private() as stack:
        servers: dict[str, Server] = {
            GRAPH: stack.enter_context(contest.graph(backend, args.replicas))
        }
        runs = {GRAPH: contest.launch(stack, peers.over_http, servers[GRAPH].url, MODEL)}
        if args.baseline:
            servers[BASELINE] = stack.enter_context(
                contest.graph(backend, args.replicas, args.baseline.resolve())
            )
            runs[BASELINE] = contest.launch(stack, peers.over_http, servers[BASELINE].url, MODEL)
        elif backend == "torch":
            servers[VLLM] = stack.enter_context(contest.tuned_vllm())
            runs[VLLM] = contest.launch(stack, peers.over_http, servers[VLLM].url, contest.ADAPTER)
        for name, work in workloads.items():
            print(f"({name}) {TITLES[name]}", flush=True)
            with contextlib.ExitStack() as brief:  # all at once would take over 20 GB
                others = _others(backend, name) if name in args.everyone else {}
                entered = runs | {peer: contest.launch(brief, how) for peer, how in others.items()}
                seeds = range(len(rates) * rounds, (len(rates) + 1) * rounds)
                rates[name] = _take_turns(entered, servers, work, seeds)
    return rates


def _others(backend: str, workload: str) -> dict[str, Callable[[], Any]]:
    """The peers that are no servers."""
    if backend != "torch":
        return {ENGINE: peers.vllm_alone}
    limit = {PRODUCTS: peers.products_alone} if workload in "ad" else {}
    return {ENGINE: peers.torch_alone, **limit, TRANSFORMERS: peers.transformers_peft}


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
    print(
        f"\n| Workload | Peer | tok/s in {DTYPE_NAME} | Range | The graph / this |\n"
        + "|---" * 5
        + "|"
    )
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
        colours = ["#2563eb" if peer == GRAPH else "#a8b0bd" for peer in by_peer]
        panel.bar_label(panel.barh(list(by_peer), medians, color=colours), fmt="%.0f", padding=3)
        panel.set_title(f"({name}) {TITLES[name]}", loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(f"output tokens a second (median; {DTYPE_NAME}, CPU)")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prompts", type=Path, help="for (b): JSON Lines of `question` and `answer`"
    )
    parser.add_argument("--workloads", default="abcd")
    parser.add_argument(
        "--everyone", default="a", help="workloads for the peers that are no servers"
    )
    parser.add_argument("--backend", choices=["torch", "vllm"], default="torch")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--baseline", type=Path, help="another checkout, in place of vllm serve")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("throughput.png"))
    args = parser.parse_args()

    known: dict[str, Workload] = {
        "a": workload.equal_lengths,
        "c": workload.agents,
        "d": workload.separate_requests,
    }
    if args.prompts:
        known["b"] = workload.grpo_step(args.prompts)
    if not args.workloads or set(args.workloads) - known.keys():
        parser.error("--workloads takes letters from a to d, and b needs --prompts")
    rates = measure({name: known[name] for name in args.workloads}, args)
    print_table(rates)
    plot(rates, args.plot)


if __name__ == "__main__":
    main()
