"""A context that the config leaves open fits the memory, and every caller learns its length."""

import dataclasses
import itertools
import threading

import httpx
import pytest
import torch

from deployments.backends.base import EngineSpec, Generation, Sample, SamplingParams, Scoring
from deployments.backends.proof import BASE
from deployments.backends.pytorch import Options, device
from deployments.replica.context import within_context
from deployments.replica.deployment import Replica
from rollgraph import PromptTooLong, Unavailable
from rollgraph.process import progress
from rollgraph.protocol.status import ready_line
from tests.support import memory
from tests.support.graphs import eventually, pool
from tests.support.models import ids
from weights.model.describe import describe
from weights.model.info import SetupError

GB = 1 << 30
SLOT_BYTES = 147_456  # Qwen3-8B's, in 16 bits


@pytest.fixture
def small_caches(monkeypatch):
    """A pool's `cache_gb` counts tokens, and a context of 16 will do."""
    size = device.cache_size

    def in_tokens(options, spec, slot_bytes, *others):
        budget = options.cache_gb * slot_bytes / GB
        return size(options.model_copy(update={"cache_gb": budget}), spec, slot_bytes, *others)

    monkeypatch.setattr(device, "cache_size", in_tokens)
    monkeypatch.setattr("deployments.backends.base.MIN_CONTEXT", 16)


def test_the_router_and_the_clients_learn_the_shortest_context(micro, small_caches):
    pools = [pool("large", engine={"cache_gb": 150}), pool("small", engine={"cache_gb": 100})]
    with memory.deploy(model=micro.source, pools=pools) as graph:
        graph.wait_for_replicas(2)
        status = graph.client.status()
        assert [replica["max_model_len"] for replica in status["replicas"]] == [128, 64]
        assert ready_line(status, graph.url).endswith(
            f"is ready at {graph.url} (torch on cpu in float32, context of 64 tokens)"
        )
        with graph.connect("http") as client:
            assert client.max_model_len == 64
            [group] = client.generate([[5] * 60], max_tokens=None, ignore_eos=True, pool="large")
            assert len(group.rollouts[0].token_ids) == 4
            with pytest.raises(PromptTooLong, match="64 tokens"):
                client.generate([[5] * 64])
        told = [
            httpx.get(f"{graph.url}/v1/models").json()["data"][0],
            httpx.get(f"{graph.url}/server_info").json()["vllm_config"]["model_config"],
            httpx.post(f"{graph.url}/tokenize", json={"prompt": "a"}).json(),
        ]
        assert [reply["max_model_len"] for reply in told] == [64] * 3


def test_work_that_came_before_the_replica_is_fitted_to_it(micro, small_caches, monkeypatch):
    """As in a pool that scales up from zero."""
    monkeypatch.setattr("deployments.router.fleet.pools.Pool._note_context", lambda self: None)
    with memory.deploy(model=micro.source, pools=[pool("cpu", engine={"cache_gb": 100})]) as graph:
        prompts = [[5] * 60, [5] * 64]
        groups = graph.client.generate(prompts, max_tokens=100, ignore_eos=True)
        fits, too_long = (group.rollouts[0] for group in groups)
        assert (len(fits.token_ids), fits.finish_reason) == (4, "length")
        assert (too_long.finish_reason, "64 tokens" in too_long.error) == ("error", True)
        eventually(graph.is_idle)


def test_the_health_names_the_step_of_a_slow_start(micro):
    """One replica compiles, and the other waits for it without a word."""
    go_on = threading.Event()
    first = threading.Lock()

    class SlowReplica(Replica):
        def wrap_backend(self, backend):
            if first.acquire(blocking=False):
                go_on.wait(100)
            else:
                parts = itertools.count()
                while not go_on.wait(0.05):
                    progress.say(f"compiling part {next(parts)}")
            return backend

    with memory.deploy(SlowReplica, model=micro.source, pools=[pool("cpu", replicas=2)]) as graph:
        try:
            message = "pool 'cpu' is starting: compiling"
            eventually(lambda: message in httpx.get(f"{graph.url}/health").text)
        finally:
            go_on.set()
        assert graph.replicas()[0]["device"] == "cpu"


def test_a_continuation_or_a_scoring_that_cannot_fit_is_refused():
    sampling = SamplingParams(max_tokens=100, min_tokens=50)
    task = Generation(BASE, ids(60), sampling, [Sample(1, 0, ids(4))])
    cut = within_context(task, 65).sampling
    assert (cut.max_tokens, cut.min_tokens) == (5, 5)
    for too_long in (task, Scoring(BASE, ids(65), 1)):
        with pytest.raises(PromptTooLong):
            within_context(too_long, 64)


def test_a_configured_context_that_does_not_fit_is_an_error(micro, small_caches):
    pools = [pool("cpu", engine={"cache_gb": 100})]
    with (
        memory.deploy(model=micro.source, max_model_len=101, pools=pools) as graph,
        pytest.raises(Unavailable, match="holds 100 tokens, and max_model_len is 101"),
    ):
        graph.connect()


@pytest.mark.parametrize(
    ("kind", "free_gb", "context"),
    [("cuda", 60, 262_144), ("cuda", 8, 32_768), ("mps", 16, 32_768), ("cpu", 4, 8192)],
)
def test_a_context_of_262144_on_each_device(micro, monkeypatch, kind, free_gb, context):
    monkeypatch.setattr(device, "free_bytes", lambda _: free_gb * GB)
    model = dataclasses.replace(describe("m", micro.source, None, None), max_model_len=262_144)

    def size(**spec):
        sizes = SLOT_BYTES, 0, torch.device(kind)
        return device.cache_size(Options(), EngineSpec(model, **spec), *sizes)

    fitted = size(may_shorten=True)
    assert context == fitted.max_model_len <= fitted.slots
    assert fitted.slots * SLOT_BYTES <= free_gb * GB * (0.7 if kind == "cuda" else 1 / 3)
    if context < 262_144:
        with pytest.raises(SetupError, match="max_model_len is 262144: lower that"):
            size()
