"""What the record of a run costs: python -m benchmarks.recording

Two graphs as they ship take turns, and one of them records every rollout. With --cpu, it measures
only the record's own code, in this process, on groups as large as a GPU gives.
"""

import argparse
import asyncio
import contextlib
import pickle
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import psutil
from transformers import AutoTokenizer

import rollgraph
from benchmarks.server import Server, serve_run
from benchmarks.workload import MODEL, adapted_model, random_ids
from deployments.config import load
from deployments.router.fleet.meter import Meter
from deployments.router.history.recorder import Recorder
from deployments.settings import resolve
from rollgraph import Group, Rollout, Span
from rollgraph.protocol.options import Options
from rollgraph.protocol.summary import Activity, CallRecord
from rollgraph.timings import Moment, Timings
from weights.adapter import VersionKey
from weights.history.api import Batch, Row, Written
from weights.history.database import HistoryDatabase
from weights.history.files import RolloutFiles

SETTLE_S = 2  # for a thawed server to catch up with its timers
PROMPTS, PROMPT_TOKENS, N, TOKENS = 8, 200, 8, 64
SIDES = {"without": False, "recording": True}


def take_step(server: Server, client: rollgraph.Client, seed: int) -> tuple[float, float]:
    """Tokens a second, and the router's and the weights actor's milliseconds of CPU.

    The clock runs until all is on disk, though a trainer does not wait for that.
    """
    status, rng = client.status(), random.Random(seed)
    keepers = [psutil.Process(status[name]["pid"]) for name in ("router", "weights")]
    prompts = [random_ids(rng, PROMPT_TOKENS) for _ in range(PROMPTS)]
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        before = sum(sum(one.cpu_times()[:2]) for one in keepers)
        began = time.perf_counter()
        client.generate(prompts, n=N, max_tokens=TOKENS, ignore_eos=True)
        http.post("/rpc/save_history", content="null").raise_for_status()
        seconds = time.perf_counter() - began
    used = sum(sum(one.cpu_times()[:2]) for one in keepers) - before
    return PROMPTS * N * TOKENS / seconds, used * 1000


def compare_graphs(model: str, rounds: int) -> None:
    results = defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = {
            side: stack.enter_context(serve_run(model=model, record_rollouts=records))
            for side, records in SIDES.items()
        }
        adapter = adapted_model(model)
        clients = {
            side: stack.enter_context(rollgraph.connect(servers[side].url)) for side in SIDES
        }
        for side, client in clients.items():
            client.publish(adapter)
            client.generate([[100, 101]], n=N, max_tokens=4)
            httpx.post(f"{servers[side].url}/rpc/save_history", content="null", timeout=60)
        for seed in range(rounds):
            for side in list(SIDES)[:: (-1) ** seed]:
                [other] = SIDES.keys() - {side}
                with servers[other].frozen():
                    time.sleep(SETTLE_S)
                    results[side].append(take_step(servers[side], clients[side], seed))
        assert len(clients["recording"].rollouts()) == (rounds * PROMPTS + 1) * N
    medians = {}
    for side, own in results.items():
        rates, cpu_ms = zip(*own, strict=True)
        medians[side] = statistics.median(rates)
        print(
            f"{side}: {medians[side]:.0f} tokens a second ({min(rates):.0f}-{max(rates):.0f}); "
            f"{statistics.median(cpu_ms):.0f} ms of the router's and the actor's CPU in a step"
        )
    print(f"recording / without: {medians['recording'] / medians['without']:.3f}")


class Actor:
    """The weights actor's part, behind a pickle. It counts its own CPU time."""

    def __init__(self, folder: Path) -> None:
        self.cpu_s = 0.0
        self._database = HistoryDatabase(folder)
        self._files = RolloutFiles(folder)

    async def write_history(self, rows: list[Row], limits: dict[str, int]) -> Written:
        return self._timed(self._database.write, rows, limits)

    async def write_rollouts(self, batch: Batch, max_bytes: int) -> str | None:
        assert not self._timed(self._files.write, batch, max_bytes)
        return None

    def _timed(self, method: Any, *args: Any) -> Any:
        sent = pickle.dumps(args, 5)
        began = time.process_time()
        result = method(*pickle.loads(sent))
        self.cpu_s += time.process_time() - began
        return result


def made_up_group(rng: random.Random, tokenizer: Any, n: int, tokens: int) -> Group:
    moment = Moment("router", time.time(), 0, 0, 0)
    outputs = [random_ids(rng, tokens) for _ in range(n)]
    return Group(
        index=0,
        prompt_token_ids=random_ids(rng, PROMPT_TOKENS),
        rollouts=[
            Rollout(
                token_ids=ids,
                logprobs=[-rng.expovariate(1) for _ in ids],
                text=tokenizer.decode(ids),
                finish_reason="stop",
                weight_versions=[Span(1, 0, tokens, "replica")],
            )
            for ids in outputs
        ],
        policy="default",
        options={},
        logprobs_mode="processed",
        timings=Timings(began=moment, ended=moment),
    )


async def cpu_of(records: bool, tokenizer: Any, calls: list[list[Group]]) -> tuple[float, ...]:
    """The router's seconds and the actor's for these calls, and the bytes of the files."""
    spans = [Activity("replica", "decode", 0, 1, 1)] * 3
    ended = [
        CallRecord(str(id), rollgraph.summarize(groups), [("default", 1)], spans * len(groups))
        for id, groups in enumerate(calls)
    ]
    options = Options(max_tokens=1000)
    with tempfile.TemporaryDirectory() as name:
        [settings] = resolve(load({"model": "any", "record_rollouts": records}), Path(), False)
        actor: Any = Actor(Path(name))
        recorder = Recorder(settings, actor, Meter())
        recorder.use_tokenizer(tokenizer)
        began = time.process_time()
        for record, groups in zip(ended, calls, strict=True):
            for group in groups:
                prompt = group.prompt_token_ids
                spec: Any = SimpleNamespace(prompt=prompt, options=options, finished_before=())
                recorder.group_ended(record.id, spec, group, VersionKey("default", 1))
            recorder.call_ended(record)
        await recorder.save()
        used = time.process_time() - began
        size = sum(file.stat().st_size for file in Path(name).glob(".rollouts/*"))
    return used - actor.cpu_s, actor.cpu_s, size


def measure_cpu(model: str, rounds: int) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(model).backend_tokenizer
    rng = random.Random(0)
    step = [[made_up_group(rng, tokenizer, 16, 1000) for _ in range(64)]]
    flood = [[made_up_group(rng, tokenizer, 1, 16)] for _ in range(2000)]
    cases = {"token, in groups of 16 x 1,000": (step, 64 * 16_000), "tiny call": (flood, 2000)}
    print(
        "| For each | Recording | Router, µs | Weights actor, µs | Bytes |\n|---|---|---|---|---|"
    )
    for name, (calls, count) in cases.items():
        for records in SIDES.values():
            runs = [asyncio.run(cpu_of(records, tokenizer, calls)) for _ in range(rounds)]
            router, actor, size = (
                statistics.median(own) / count for own in zip(*runs, strict=True)
            )
            print(f"| {name} | {records} | {router * 1e6:.3f} | {actor * 1e6:.3f} | {size:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    (measure_cpu if args.cpu else compare_graphs)(args.model, args.rounds)
