"""What the benchmarks against other engines share: the two servers, and a process for each peer."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.peers import CACHE_GB, MAX_SEQUENCES
from benchmarks.server import ROOT, Server, rollgraph_serve, serve_run, vllm_serve
from benchmarks.workload import (
    DTYPE_NAME,
    MODEL,
    Complete,
    Workload,
    adapted_model,
    warm_up,
)
from deployments.backends.pytorch.cpu import library
from graphs.local import private_env

Measure = Callable[[Workload, int], tuple[int, float]]
"""Runs a workload with the prompts of a seed. Returns the tokens and the seconds."""

CORES = os.cpu_count() or 1
ADAPTER = "adapter"  # its name on vLLM
# It runs in the graph's own checkout, since the client's messages change between commits.
# The peers take their caches' pages at their start, and the torch engine at their first use. So its
# cache is filled once, as the first step of a training run fills it.
_PREPARE = """
import random, sys, time, rollgraph
from benchmarks.workload import adapted_model, random_ids
with rollgraph.connect(sys.argv[1]) as client:
    client.publish(adapted_model(sys.argv[3]))
    while sum(r["state"] == "ready" for r in client.status()["replicas"]) < int(sys.argv[2]):
        time.sleep(0.5)
    replicas = [r for r in client.status()["replicas"] if r["backend"] == "torch"]
    if count := sum(r["stats"]["cache_tokens"] for r in replicas) // 128:
        client.generate([random_ids(random.Random(), 128) for _ in range(count)], max_tokens=1)
"""


@contextlib.contextmanager
def private() -> Iterator[contextlib.ExitStack]:
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        os.environ.update(private_env(Path(home)))
        yield stack


@contextlib.contextmanager
def graph(
    backend: str = "torch",
    replicas: int = 1,
    checkout: Path = ROOT,
    source: str = MODEL,
    dtype: str = DTYPE_NAME,
) -> Iterator[Server]:
    """With the adapter published. By default its pool is that of the config that ships."""
    pool: dict[str, Any] = {"backend": backend, "num_gpus": 0, "replicas": replicas}
    with serve_run(checkout=checkout, model=source, dtype=dtype, pools=[pool]) as server:
        _prepare(server, replicas, source, checkout)
        yield server


@contextlib.contextmanager
def private_graph(backend: str, source: str) -> Iterator[Server]:
    """The same under `rollgraph serve`, whose Ray takes less CPU."""
    with rollgraph_serve(source, f"--backend={backend}", f"--dtype={DTYPE_NAME}") as server:
        server.wait_for(" is ready at ")
        _prepare(server, 1, source, ROOT)
        yield server


def _prepare(server: Server, replicas: int, source: str, checkout: Path) -> None:
    command = [sys.executable, "-c", _PREPARE, server.url, str(replicas), source]
    subprocess.run(command, cwd=checkout, env=server.env, check=True)


@contextlib.contextmanager
def tuned_vllm(source: str = MODEL) -> Iterator[Server]:
    """With the adapter loaded, the CPU's faster type, and a pool's allocator settings and LoRA."""
    dtype = "bfloat16" if library.has_bfloat16() else "float32"
    flags = [f"--dtype={dtype}", f"--max-num-seqs={MAX_SEQUENCES}", "--max-lora-rank=16"]
    flags += [f"--kv-cache-memory-bytes={CACHE_GB << 30}", "--max-num-batched-tokens=8192"]
    flags += ["--worker-extension-cls=benchmarks.fast_cpu_lora.Extension"]
    flags += ["--generation-config=vllm", "--disable-log-stats", "--disable-uvicorn-access-log"]
    env = {"OMP_NUM_THREADS": str(CORES), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env |= {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    with vllm_serve(source, *flags, env=env) as server:
        load_into_vllm(server, adapted_model(source), ADAPTER)
        yield server


def load_into_vllm(server: Server, model: Any, name: str) -> None:
    model.save_pretrained(server.home / name)
    body = {"lora_name": name, "lora_path": str(server.home / name)}
    url = f"{server.url}/v1/load_lora_adapter"
    httpx.post(url, json=body, timeout=60, verify=False).raise_for_status()  # no time on TLS set-up


def launch(
    stack: contextlib.ExitStack, peer: Callable[..., Any], *args: Any, **options: Any
) -> Measure:
    """Start a peer in a process of its own, and warm it up."""
    process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    process.submit(_start, peer, *args, **options).result()
    stack.callback(process.submit, _stop)
    return lambda workload, seed: process.submit(_measure, workload, seed).result()


# In a peer's own process.
_open = contextlib.ExitStack()
_complete: Complete


def _start(peer: Callable[..., Any], *args: Any, **options: Any) -> None:
    global _complete
    asyncio.set_event_loop(asyncio.new_event_loop())
    _complete = _open.enter_context(peer(*args, **options))
    _measure(warm_up, 0)


def _measure(workload: Workload, seed: int) -> tuple[int, float]:
    began = time.perf_counter()
    tokens = asyncio.get_event_loop().run_until_complete(workload(_complete, random.Random(seed)))
    return tokens, time.perf_counter() - began


def _stop() -> None:
    _open.close()
