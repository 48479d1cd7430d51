"""How long the default graph takes to start, and how much CPU it uses while it is idle.

    python -m benchmarks.startup [--baseline FOLDER] [--command "serve run"] [--processes]

The baseline is another checkout. The two alternate, and each figure is a median. Caches must be
warm, so start each checkout once beforehand, or pass --warm-up.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.server import ROOT, rollgraph_serve, serve_run
from benchmarks.workload import MODEL
from rollgraph.process.children import family

SETTLE_S = 3.0  # between ready and the start of the idle time


@dataclass(frozen=True)
class Run:
    ready_s: float
    start_cpu_s: Counter[str]  # by process
    idle_cores: Counter[str]


def measure(checkout: Path, command: str, idle_s: float) -> Run:
    began = time.monotonic()
    with _started(checkout, command) as pid:
        ready_s = time.monotonic() - began
        start_cpu_s = _cpu_s(pid)
        time.sleep(SETTLE_S)
        before = _cpu_s(pid)
        time.sleep(idle_s)
        after = _cpu_s(pid)
    # Not Counter's own subtraction: a process that has ended moves its time to its parent's entry.
    idle = Counter({name: (after[name] - before[name]) / idle_s for name in {*before, *after}})
    return Run(ready_s, start_cpu_s, idle)


@contextlib.contextmanager
def _started(checkout: Path, command: str) -> Iterator[int]:
    """Gives the command's pid, once it has said that the graph is ready."""
    start = serve_run if command == "serve run" else partial(rollgraph_serve, MODEL)
    with start(checkout=checkout) as server:
        server.wait_for(" is ready at ")
        yield server.process.pid


def _cpu_s(pid: int) -> Counter[str]:
    """Of each process so far, with that of its children which have ended."""
    used = Counter[str]()
    for member in family(pid):
        with contextlib.suppress(psutil.Error):
            times = member.cpu_times()
            used[_name(member)] += sum(times[:4])
    return used


def _name(process: psutil.Process) -> str:
    words = [word for word in process.cmdline() if not word.startswith("-")] or ["ended"]
    if "python" in Path(words[0]).name:
        words = words[1:]
    return "/".join(words[0].split("/")[-2:]) if "/" in words[0] else _title(words[0])


def _title(title: str) -> str:
    """Ray adds the name of the running method to a worker's title."""
    return title.partition(".")[0] if title.startswith("ray::") else title


def _report(name: str, runs: list[Run], by_process: bool) -> None:
    def spread(values: list[float], digits: int) -> str:
        low, middle, high = min(values), statistics.median(values), max(values)
        return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"

    print(
        f"{name}: ready in {spread([run.ready_s for run in runs], 1)} s, "
        f"with {spread([run.start_cpu_s.total() for run in runs], 1)} s of CPU; "
        f"idle {spread([run.idle_cores.total() for run in runs], 3)} cores"
    )
    for process, _ in runs[-1].start_cpu_s.most_common() if by_process else ():
        start = statistics.median(run.start_cpu_s[process] for run in runs)
        idle = statistics.median(run.idle_cores[process] for run in runs)
        print(f"  {start:6.2f} s  {idle:6.3f} cores  {process}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout to alternate with")
    parser.add_argument(
        "--command", choices=["rollgraph serve", "serve run"], default="rollgraph serve"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--idle-s", type=float, default=10)
    parser.add_argument("--warm-up", action="store_true", help="start each once, unmeasured")
    parser.add_argument("--processes", action="store_true", help="print the CPU of each process")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    checkouts = {"this checkout": ROOT}
    if args.baseline:
        checkouts["baseline"] = args.baseline.resolve()
    for checkout in checkouts.values() if args.warm_up else ():
        with _started(checkout, args.command):
            pass
    runs: dict[str, list[Run]] = {name: [] for name in checkouts}
    for _ in range(args.rounds):
        for name, checkout in checkouts.items():
            runs[name].append(measure(checkout, args.command, args.idle_s))
    for name, own in runs.items():
        _report(name, own, args.processes)
    if args.baseline:
        ours, theirs = (statistics.median(run.ready_s for run in own) for own in runs.values())
        print(f"The start takes {ours / theirs:.2f} of the baseline's time.")


if __name__ == "__main__":
    main()
