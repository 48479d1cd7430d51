"""A vLLM replica's own CPU for each token: python -m benchmarks.vllm_overhead [--baseline FOLDER]

vLLM's real engine core runs in its own process, on `paced_worker.py`. The process that is measured
has the rest: vLLM's front end, our backend, and the replica's loop and link. Its reports are
pickled, but they go to a stand-in for the router, so the cost of Serve's calls is not counted.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from deployments.backends import vllm
from deployments.backends.base import EngineSpec, Generation, Sample, SamplingParams
from deployments.protocol import Assignment, Commands, ReplicaInfo, Report, TextRules
from deployments.replica.engine_loop import EngineLoop
from deployments.replica.link import RouterLink
from weights.adapter import VersionKey
from weights.model.describe import describe

SEQUENCES, GROUP, PROMPT_TOKENS, CONTEXT = 256, 16, 200, 4096
SETTLE_S, MEASURE_S = 1, 5
MODES = {"whole": "whole rollouts", "stream": "streamed"}
ENGINE = {"worker_cls": "paced_worker.PacedWorker", "enable_chunked_prefill": False}


class Router:
    """Keeps the replica full, with a group waiting, and counts the tokens that it reports."""

    def __init__(self, end_token_ids: frozenset[int]) -> None:
        self.tokens = 0
        self._mode: str | None = None
        self._sampling = SamplingParams(
            max_tokens=CONTEXT - PROMPT_TOKENS, end_token_ids=end_token_ids
        )
        self._ids = itertools.count()
        self._running: set[int] = set()
        self._commands: asyncio.Queue[Commands] = asyncio.Queue()

    def run(self, mode: str | None) -> None:
        self._mode = mode
        self._commands.put_nowait(Commands(preempt=list(self._running)))
        self._running.clear()
        self._fill()

    async def attach(self, connection_id: str, info: ReplicaInfo) -> AsyncGenerator[Commands, None]:
        while True:
            yield await self._commands.get()

    async def report(self, report: Report) -> bool:
        pickle.dumps(report)
        for progress in report.progress:
            if progress.fault:
                sys.exit(progress.fault)
            self.tokens += len(progress.delta.token_ids)
            if progress.delta.finish_reason:
                self._running.discard(progress.id)
        self._fill()
        return False

    def _fill(self) -> None:
        while self._mode and len(self._running) <= SEQUENCES:
            prompt = random.choices(range(100, 30_000), k=PROMPT_TOKENS)
            samples = [Sample(next(self._ids), seed=0) for _ in range(GROUP)]
            task = Generation(VersionKey("default", 0), prompt, self._sampling, samples)
            assignment = Assignment(task, TextRules(), stream=self._mode == "stream")
            self._commands.put_nowait(Commands(assignments=[assignment]))
            self._running.update(task.ids)


async def replica(folder: str) -> None:
    """For each mode that comes in, prints the tokens, the seconds of CPU and the seconds."""
    model = describe(folder, folder, None, CONTEXT)
    spec = EngineSpec(model, max_sequences=SEQUENCES)
    router: Any = Router(model.end_token_ids)
    info = ReplicaInfo(id="r", pool="p", backend="vllm", node="n", pid=os.getpid(), state="ready")
    link = RouterLink(router, lambda: info, hang_timeout_s=60)
    create = partial(vllm.Options.model_validate(ENGINE).engine(), spec)
    unused: Any = None  # No weights are published.
    tokenizer = Tokenizer.from_str(model.tokenizer_json)
    loop = EngineLoop(create, tokenizer, SEQUENCES, unused, link.report_soon)
    await asyncio.wrap_future(loop.backend)
    link.serve(loop, unused)
    linked = asyncio.create_task(link.run())
    print("ready", flush=True)
    while mode := (await asyncio.to_thread(sys.stdin.readline)).strip():
        router.run(mode)
        await asyncio.sleep(SETTLE_S)
        before = router.tokens, time.process_time(), time.monotonic()
        await asyncio.sleep(MEASURE_S)
        after = router.tokens, time.process_time(), time.monotonic()
        router.run(None)
        print(*(end - start for start, end in zip(before, after, strict=True)), flush=True)
    linked.cancel()
    await asyncio.to_thread(loop.stop, 10)


def main() -> None:
    from benchmarks.tiny import save_tiny  # A replica does not load peft.
    from graphs.local import private_env

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout, to take turns with")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    checkouts = {"this checkout": Path(__file__).parent.parent, "the baseline": args.baseline}
    costs, rates = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        save_tiny(Path(home, "model"), max_position_embeddings=CONTEXT)
        env = os.environ | private_env(Path(home))
        env |= {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
        replicas: dict[str, Any] = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--replica", f"{home}/model"],
                    env=env | {"PYTHONPATH": str(checkout.resolve())},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, checkout in checkouts.items()
            if checkout
        }
        for process in replicas.values():
            stack.callback(process.stdin.close)
            if "ready\n" not in process.stdout:
                sys.exit("a replica did not start")
        for turn, mode in itertools.product(range(args.rounds), MODES):
            for name in list(replicas)[:: (-1) ** turn]:
                print(mode, file=replicas[name].stdin, flush=True)
                tokens, cpu_s, wall_s = map(float, replicas[name].stdout.readline().split())
                costs[mode, name].append(cpu_s / tokens * 1e6)
                rates[mode, name].append(tokens / wall_s)
    print("| Output | Code | µs of CPU a token | Range | Tokens a second |\n" + "|---" * 5 + "|")
    for (mode, name), own in costs.items():
        cost = f"{statistics.median(own):.1f} | {min(own):.1f}-{max(own):.1f}"
        print(f"| {MODES[mode]} | {name} | {cost} | {statistics.median(rates[mode, name]):.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--replica"]:
        asyncio.run(replica(sys.argv[2]))
    else:
        main()
