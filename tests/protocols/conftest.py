import os
from pathlib import Path

import httpx
import openai
import pytest

from deployments.ingress.openai.tool_formats import FORMATS
from tests.support import models
from tests.support.graphs import pool

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


@pytest.fixture(scope="package")
def qwenish(tmp_path_factory):
    """A tiny model with Qwen3's chat template, and a token for each of its markers."""
    model = models.Model(
        models.build(tmp_path_factory.mktemp("qwenish"), "llama", vocab_size=49216)
    )
    model.tokenizer.add_tokens(MARKERS)
    # As special tokens, which text leaves out by default.
    model.tokenizer.add_tokens(list(FORMATS["deepseek_v3"].around), special_tokens=True)
    model.tokenizer.chat_template = models.chat_template("qwen3")
    model.tokenizer.save_pretrained(model.source)
    return model


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return Path(os.path.realpath(tmp_path_factory.mktemp("adapters")))


@pytest.fixture(scope="package")
def running(cluster, qwenish, root):
    config = {"adapter_roots": [str(root)], "weights_dir": str(root / "weights")}
    config |= {"pools": [pool("cpu", replicas=2, max_sequences=4)], "return_sampling_mask": True}
    with cluster.deploy(model=qwenish.source, **config) as graph:
        graph.wait_for_replicas(2)
        yield graph


@pytest.fixture
def served(running):
    """Two replicas. Its tests may pause it, and publish to the default policy."""
    yield running
    running.client.resume()
    for name, latest in running.client.status()["policies"].items():
        if latest:
            running.client.delete_policy(name)


@pytest.fixture
def http(served):
    with httpx.Client(base_url=served.url, timeout=120) as client:
        yield client


@pytest.fixture
def api(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture
def saved(qwenish, root, policy):
    """Saves the adapter of a seed inside `adapter_roots`."""

    def save(seed):
        qwenish.adapter(seed).save_pretrained(folder := root / f"{policy}-{seed}")
        return str(folder)

    return save
