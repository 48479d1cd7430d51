"""llama.cpp's server as a peer, from a source tree that has been built (see docs/benchmarks.md)."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from benchmarks.server import Server, launched
from benchmarks.workload import Batch, Complete, Request, adapted_model
from graphs.local import free_port

SLOTS, CACHE_TOKENS = 64, 32_768


@contextlib.contextmanager
def serve(tree: Path, source: str) -> Iterator[Server]:
    """With the adapter, in bfloat16: float16 is slower, even on a CPU with no bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        home, port = Path(folder), free_port()
        model, adapter = _convert(tree, source, home)
        command = [tree.resolve() / "build/bin/llama-server", "--model", model, "--lora", adapter]
        command += ["--host", "127.0.0.1", "--port", port, "--threads", os.cpu_count()]
        command += ["--parallel", SLOTS, "--ctx-size", CACHE_TOKENS, "--kv-unified"]
        command += ["--cache-ram", 0, "--flash-attn", "on"]
        with launched(command, home, dict(os.environ), port) as server:
            server.wait_for("listening on")
            yield server


def _convert(tree: Path, source: str, home: Path) -> tuple[Path, Path]:
    base = snapshot_download(source, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    adapted_model(source).save_pretrained(home / "adapter")
    model, adapter = home / "model.gguf", home / "adapter.gguf"
    for script, *arguments in (
        ("convert_hf_to_gguf.py", base, "--outfile", model),
        ("convert_lora_to_gguf.py", home / "adapter", "--outfile", adapter, "--base", base),
    ):
        command = [sys.executable, tree / script, *arguments, "--outtype", "bf16"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{script} failed:\n{done.stderr}")
    return model, adapter


@contextlib.contextmanager
def over_http(url: str) -> Iterator[Complete]:
    """Its own route, which returns token ids. It keeps its `top_k` of 40, and gives no logprobs."""

    async def group(http: httpx.AsyncClient, prompt: list[int], request: Request) -> Batch:
        body = {"prompt": prompt, "n_cmpl": request.n, "n_predict": request.max_tokens}
        body |= {"temperature": 1, "top_p": 1, "min_p": 0, "ignore_eos": request.ignore_eos}
        reply = await http.post(f"{url}/completion", json=body | {"return_tokens": True})
        if reply.is_error:
            raise RuntimeError(f"{url} answered {reply.status_code}: {reply.text}")
        return [one["tokens"] for one in (reply.json() if request.n > 1 else [reply.json()])]

    async def complete(request: Request) -> Batch:
        async with httpx.AsyncClient(timeout=3600, verify=False) as http:  # no time on TLS set-up
            groups = await asyncio.gather(*(group(http, p, request) for p in request.prompts))
        return [tokens for own in groups for tokens in own]

    yield complete
