"""The same greedy requests, sent to the real `vllm serve` and to us."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from graphs.local import free_port
from rollgraph.process.children import stop_family
from tests.support.engines import need
from tests.support.graphs import eventually
from tests.support.models import TOLERANCE, ids

need("vllm")
pytestmark = pytest.mark.extended

CHAT = [{"role": "user", "content": "Hello there"}]
TOOLS = [
    {"type": "function", "function": {"name": "clock", "description": "Now.", "parameters": {}}}
]
GREEDY = {"temperature": 0, "max_tokens": 6}
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
USAGE = ["usage.prompt_tokens", "usage.completion_tokens", "usage.total_tokens"]
CHOICE = [f"choices.{key}" for key in ("index", "token_ids", "finish_reason", "stop_reason")]
TEXT = [*USAGE, *CHOICE, "choices.text", "choices.prompt_token_ids"]
LISTS = [f"choices.logprobs.{key}" for key in ("tokens", "token_logprobs", "top_logprobs")]
ENTRIES = [f"choices.logprobs.content.{key}" for key in ("token", "logprob", "bytes")]
RANKED = [
    f"choices.logprobs.content.{level}{key}"
    for level in ("", "top_logprobs.")
    for key in ("token_id", "logprob", "rank")
]
COMPLETE, TALK, GENERATE = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"

CASES = {
    "trl": (
        COMPLETE,
        {"prompt": ids(9), "logprobs": 0, "cache_salt": "v1", **IDS, **GREEDY},
        TEXT + LISTS,
    ),
    "batch": (
        COMPLETE,
        {"prompt": ["Once", "Twice upon"], "logprobs": 3, **IDS, **GREEDY},
        TEXT + LISTS,
    ),
    "echo": (
        COMPLETE,
        {"prompt": "Once upon", "echo": True, "logprobs": 1, **GREEDY},
        [*USAGE, *LISTS, "choices.text", "choices.logprobs.text_offset"],
    ),
    "scoring": (
        COMPLETE,
        {"prompt": ids(9), "prompt_logprobs": 2, **GREEDY},
        ["choices.prompt_logprobs.*.logprob", "choices.prompt_logprobs.*.rank"],
    ),
    "truncated": (COMPLETE, {"prompt": ids(9), "truncate_prompt_tokens": 4, **IDS, **GREEDY}, TEXT),
    "stop string": (COMPLETE, {"prompt": ids(9), "stop": ["e"], **IDS, **GREEDY}, TEXT),
    "stop kept": (
        COMPLETE,
        {"prompt": ids(9), "stop": "e", "include_stop_str_in_output": True, **IDS, **GREEDY},
        TEXT,
    ),
    "stop token": (
        COMPLETE,
        {"prompt": ids(9), "stop_token_ids": [500], "logit_bias": {"500": 99}, **IDS, **GREEDY},
        TEXT,
    ),
    "end token": (COMPLETE, {"prompt": ids(9), "logit_bias": {"2": 99}, **IDS, **GREEDY}, TEXT),
    "regex": (
        COMPLETE,
        {
            "prompt": ids(9),
            "structured_outputs": {"regex": "[0-9]{3}"},
            "logprobs": 0,
            **IDS,
            **GREEDY,
        },
        TEXT + LISTS,
    ),
    "chat": (
        TALK,
        {"messages": CHAT, "logprobs": True, "top_logprobs": 2, "return_token_ids": True, **GREEDY},
        [
            *USAGE,
            *CHOICE,
            *ENTRIES,
            "prompt_token_ids",
            "choices.message.content",
            "choices.logprobs.content.top_logprobs.logprob",
        ],
    ),
    "tokens": (
        GENERATE,
        {
            "token_ids": ids(9),
            "sampling_params": {"logprobs": 2, "skip_special_tokens": False, **GREEDY},
        },
        [*USAGE, *CHOICE, *RANKED],
    ),
    "prime-rl": (
        GENERATE,
        {"token_ids": ids(9), "sampling_params": {"prompt_logprobs": 1, **GREEDY}},
        ["prompt_logprobs.*.logprob", "prompt_logprobs.*.rank"],
    ),
    "tokenize": (
        "/tokenize",
        {"prompt": "Héllo 東京", "return_token_strs": True},
        ["count", "tokens", "token_strs", "max_model_len"],
    ),
    "tokenize chat": (
        "/tokenize",
        {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False}},
        ["tokens"],
    ),
    "tokenize tools": (
        "/tokenize",
        {"messages": CHAT, "tools": TOOLS, "add_generation_prompt": False},
        ["tokens"],
    ),
    "detokenize": ("/detokenize", {"tokens": [1, *ids(5), 2]}, ["prompt"]),
}


@pytest.fixture(scope="module")
def real(qwenish, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("vllm") / "log"
    flags = (
        f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --block-size 32 "
        "--kv-cache-memory-bytes 67108864 --no-enable-chunked-prefill --max-num-seqs 4 "
        "--distributed-executor-backend uni --logprobs-mode processed_logprobs --enable-scale-out "
        "--enable-lora --max-lora-rank 8 --structured-outputs-config.backend guidance"
    )
    env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    env |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    command = [Path(sys.executable).with_name("vllm"), "serve", qwenish.source, *flags.split()]
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=os.environ | env, stdout=file, stderr=file)

    def is_up():
        assert process.poll() is None, log.read_text()
        return "Application startup complete" in log.read_text()

    try:
        eventually(is_up, 400)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
            yield client
    finally:
        stop_family(process, process.terminate)


def field(value, path):
    """Lists are mapped over, and so is a dict at `*`."""
    if isinstance(value, list) and path:
        return [field(item, path) for item in value]
    if not path or value is None:
        return value
    if path[0] == "*":
        return {key: field(item, path[1:]) for key, item in value.items()}
    return field(value[path[0]], path[1:])


def alike(ours, theirs):
    if isinstance(theirs, dict):  # in order: clients take the first entry for the token itself
        return alike(list(ours.items()), list(theirs.items()))
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs))
    return abs(ours - theirs) < TOLERANCE if isinstance(theirs, float) else ours == theirs


def assert_same(http, real, route, body, paths):
    replies = [client.post(route, json=body) for client in (http, real)]
    assert [reply.status_code for reply in replies] == [200, 200], [r.text for r in replies]
    for path in paths:
        ours, theirs = (field(reply.json(), path.split(".")) for reply in replies)
        assert alike(ours, theirs), (path, ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_the_fields_that_clients_read_are_the_same(http, real, qwenish, name):
    route, body, paths = CASES[name]
    assert_same(http, real, route, {"model": qwenish.source, **body}, paths)


def test_under_an_adapter_and_the_control_routes(http, real, saved):
    def both(method, route, **request):
        ours, theirs = (client.request(method, route, **request) for client in (http, real))
        assert ours.status_code == theirs.status_code, (route, ours.text, theirs.text)
        return ours, theirs

    load = {"lora_name": "step-1", "lora_path": saved(1)}
    ours, theirs = both("POST", "/v1/load_lora_adapter", json=load)
    assert ours.text == theirs.text
    both("POST", "/v1/load_lora_adapter", json=load)
    for route, body, paths in (CASES["trl"], CASES["tokens"], CASES["scoring"]):
        assert_same(http, real, route, {"model": "step-1", **body}, paths)
    for method, route in [
        ("POST", "/pause?mode=keep&clear_cache=false"),
        ("GET", "/is_paused"),
        ("POST", "/resume"),
        ("GET", "/is_paused"),
        ("POST", "/reset_prefix_cache"),
    ]:
        ours, theirs = both(method, route)
        assert ours.json() == theirs.json()
    ours, theirs = (r.json()["vllm_config"] for r in both("GET", "/server_info?config_format=json"))
    for key in ("dtype", "max_model_len", "logprobs_mode"):
        assert ours["model_config"][key] == theirs["model_config"][key]
    for _ in range(2):
        both("POST", "/v1/unload_lora_adapter", json={"lora_name": "step-1"})
    both("POST", COMPLETE, json={"model": "step-1", "prompt": "a"})
