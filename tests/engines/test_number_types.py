"""The default type on a CPU, and how close 16 bits stay."""

import contextlib
import statistics

import pytest
import torch

from deployments.backends import BACKENDS
from deployments.backends.base import EngineSpec
from deployments.backends.vllm.arguments import engine_arguments
from tests.support import models
from tests.support.engines import SMALL_VLLM, Engine, Pool, each
from tests.support.models import assert_true_to, ids
from weights.model.describe import describe

MEAN_GAP = {"bfloat16": 0.08, "float16": 0.01}
LARGEST_GAP = {"bfloat16": 0.25, "float16": 0.04}
extended = pytest.mark.extended


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return models.Model(models.build(folder, "llama", tie_word_embeddings=True))


@pytest.mark.parametrize("backend", each("torch", "mlx"))
def test_auto_is_float32_on_a_cpu_that_has_bfloat16(tiny, backend, monkeypatch):
    features = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    if backend == "mlx":
        monkeypatch.setattr("mlx.core.metal.is_available", lambda: False)
    engine = Engine(
        tiny.source, backend, dtype="auto", **{"device": "cpu"} if backend == "torch" else {}
    )
    [group] = Pool(engine).generate([ids(9)], max_tokens=4)
    assert engine.backend.dtype == "float32"
    assert_true_to(tiny.base, group)


def test_vllm_is_asked_for_float32_on_a_cpu_and_for_a_float32_head_on_a_gpu(tiny):
    info = describe(tiny.source, tiny.source, None, None)
    cpu, gpu = (engine_arguments(EngineSpec(info, gpus=n), BACKENDS["vllm"]()) for n in (0, 1))
    assert (cpu["dtype"], gpu["dtype"]) == ("float32", "auto")
    assert gpu["hf_overrides"] == {"head_dtype": "float32"}


@pytest.mark.parametrize(
    ("backend", "dtype", "weights", "options"),
    [
        ("torch", "bfloat16", "tiny", {}),
        ("torch", "bfloat16", "tied", {}),
        ("torch", "bfloat16", "tied", {"kernels": False}),
        ("torch", "bfloat16", "tied", {"sharing": "announced"}),
        ("torch", "float16", "tiny", {}),
        pytest.param("mlx", "bfloat16", "tiny", {}, marks=extended),
        pytest.param("mlx", "bfloat16", "tied", {}, marks=extended),
        pytest.param("vllm", "bfloat16", "tied", SMALL_VLLM, marks=extended),
    ],
)
def test_16_bits_stay_close_and_have_a_float32_head(request, backend, dtype, weights, options):
    model = request.getfixturevalue(weights)
    adapter, pool = model.adapter(1), Pool(Engine(model.source, backend, dtype=dtype, **options))
    with contextlib.closing(pool.backend):
        sampling = {"n": 2, "max_tokens": 16, "ignore_eos": True, "top_logprobs": 8, "seed": 0}
        [group] = pool.generate([ids(50)], version=pool.load(adapter), **sampling)
    for rollout in group.rollouts:
        own, base = (gaps(reference, ids(50), rollout) for reference in (adapter, model.base))
        assert statistics.mean(own) < MEAN_GAP[dtype] < statistics.mean(base)
        assert max(own) < LARGEST_GAP[dtype] < max(base)
        # The likeliest logits are over 4. In either 16-bit type, those are multiples of 1/256.
        tops = torch.tensor(rollout.top_logprobs)
        steps = (tops[:, :1] - tops[:, 1:]) * 256
        assert (steps - steps.round()).abs().mean() > 0.1


@pytest.mark.parametrize("options", [{}, {"kernels": False}, {"sharing": "announced"}], ids=str)
def test_a_float32_head_takes_an_adapter(tiny, options):
    adapter = tiny.new_adapter(1, std=0.5, target_modules=["lm_head"])
    pool = Pool(Engine(tiny.source, dtype="bfloat16", **options))
    rollout = pool.one(ids(20), version=pool.load(adapter), max_tokens=8, seed=0)
    own, base = (gaps(reference, ids(20), rollout) for reference in (adapter, tiny.base))
    assert max(own) < LARGEST_GAP["bfloat16"] < max(base)


def gaps(model, prompt, rollout):
    true = models.logprobs(model, prompt, rollout.token_ids)
    return [abs(a - b) for a, b in zip(rollout.logprobs, true, strict=True)]
