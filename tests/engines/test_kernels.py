"""The CPU kernels, at the shapes where their blocks end unevenly."""

import math
import platform

import pytest
import torch

from deployments.backends.base import Sample, SampleError, SamplingParams
from deployments.backends.pytorch import sampler
from deployments.backends.pytorch.cpu import lanes, library
from deployments.backends.pytorch.cpu import sampler as cpu_sampler
from deployments.backends.pytorch.cpu.linear import Form, KernelProjection
from deployments.backends.pytorch.linear import AdapterRuns
from deployments.backends.pytorch.transfers import upload
from tests.support import models
from tests.support.engines import Engine
from tests.support.models import assert_true_to, gap, ids, logprobs
from weights.adapter import LoraLayer

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86")


@pytest.fixture(params=library.TARGETS)
def kernels(request, monkeypatch):
    if request.param not in ("AVX2", torch.backends.cpu.get_cpu_capability()):
        pytest.skip("this CPU lacks the instructions")
    monkeypatch.setattr(library, "for_this_cpu", lambda: library.load(request.param))
    assert library.for_this_cpu()
    return library.for_this_cpu()


@pytest.fixture
def lane_counts(monkeypatch):
    """Of each step. It also takes back the threads that a test has asked for."""
    counts, split = [], lanes.split

    def counting(*args):
        counts.append(len(found := split(*args)))
        return found

    monkeypatch.setattr(lanes, "split", counting)
    yield counts
    torch.set_num_threads(1)


@pytest.fixture(params=Form, ids=lambda form: form.name)
def form(request, kernels):
    if request.param == Form.PAIRS and not library.multiplies_pairs(kernels):
        pytest.skip("these kernels have no bfloat16 instructions on this CPU")
    return request.param


SHAPES = [(1, [1]), (2, [1]), (64, [48, 16, 7]), (1601, [50, 131]), (1602, [50, 131])]


@pytest.mark.parametrize(("depth", "widths"), SHAPES)
def test_products_are_exact(kernels, depth, widths, form):
    torch.manual_seed(0)
    stored = torch.float32 if form == Form.FLOATS else torch.bfloat16
    layers = {str(i): torch.nn.Linear(depth, width) for i, width in enumerate(widths)}
    for layer in layers.values():
        layer.requires_grad_(False).to(stored).float()
        layer.weight[:, : depth // 3] = 0  # The kernels skip such rows.
    projection = KernelProjection(kernels, layers, runs := AdapterRuns(), False, form == Form.PAIRS)
    assert projection.matrix.form == (min(form, Form.NARROW) if depth % 2 else form)
    name, last = list(layers.items())[-1]  # the others' columns of B are all zero
    a, b = torch.randn(5, depth) / depth, torch.randn(last.out_features, 5)
    lora = {"0": projection.fuse({name: LoraLayer(a.numpy(), b.numpy(), 0.5)})[0]}
    for rows in (1, 3, 8, 9, 17, 129, 300):
        x, run = torch.randn(rows, depth), slice(rows // 3, rows)
        runs.body = [(run, lora)]
        inputs = x.bfloat16().float() if projection.matrix.form == Form.PAIRS else x
        expected = torch.cat([layer(inputs) for layer in layers.values()], 1)
        expected[run, -len(b) :] += 0.5 * x[run] @ a.T @ b.T
        torch.testing.assert_close(projection(x), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("depth", "widths"), SHAPES)
def test_new_weights_multiply_as_if_they_were_the_first(kernels, depth, widths, form):
    def projection(weights):
        layers = {str(i): torch.nn.Linear(depth, len(w), bias=False) for i, w in enumerate(weights)}
        for layer, weight in zip(layers.values(), weights, strict=True):
            layer.requires_grad_(False).weight.copy_(weight)
        return KernelProjection(kernels, layers, AdapterRuns(), False, form == Form.PAIRS)

    stored = torch.float32 if form == Form.FLOATS else torch.bfloat16
    weights, x = [torch.randn(width, depth).to(stored) for width in widths], torch.randn(3, depth)
    refilled = projection([weight * 0 for weight in weights])
    refilled.overwrite({f"{i}.weight": weight for i, weight in enumerate(weights)}, torch.float32)
    assert torch.equal(refilled(x), projection(weights)(x))


@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "width", "changes"),
    [
        ("llama", 1, 1, 16, {}),
        ("qwen3", 14, 2, 80, {}),
        ("mistral", 32, 1, 48, {"sliding_window": 37}),
    ],
)
def test_fused_layers_are_true(kernels, tmp_path, family, heads, kv_heads, width, changes):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": width}
    model = models.Model(models.build(tmp_path, family, **shape, **changes))
    engine = Engine(model.source, max_batch_tokens=70)
    assert engine.backend._model._fused
    groups = [engine.add(ids(90) + ids(i, i), n=i, stream=9 * i, max_tokens=20) for i in (1, 2, 17)]
    engine.run()
    for group in groups:
        assert_true_to(model.base, group)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_long_steps_with_several_adapters(kernels, tiny, lane_counts, threads):
    engine = Engine(tiny.source, threads=threads, context=1024)
    versions = {0: tiny.base} | {engine.load(tiny.adapter(i)): tiny.adapter(i) for i in (1, 2)}
    groups = [
        (model, engine.add(ids(length, version), n=n, version=version, max_tokens=6))
        for version, model in versions.items()
        for length, n in ((20, 7), (530, 2), (600, 1))
    ]
    engine.run()
    assert set(lane_counts) == {1, 2}
    for model, group in groups:
        assert_true_to(model, group)


@pytest.mark.parametrize("cpu_has", ["nothing", "bfloat16", "amx"])
def test_bfloat16_runs_on_our_products_or_on_torchs(kernels, tiny, monkeypatch, cpu_has):
    if cpu_has != "bfloat16":
        monkeypatch.setattr(library, "has_bfloat16", lambda: False)
    elif not library.multiplies_pairs(kernels):
        pytest.skip("these kernels have no bfloat16 instructions on this CPU")
    monkeypatch.setattr(library, "has_amx", lambda: cpu_has == "amx")
    engine, adapter = Engine(tiny.source, dtype="bfloat16"), tiny.adapter(1)
    forms = {product.matrix.form for product in engine.backend._model._fused._own.values()}
    assert forms == {"nothing": {Form.NARROW}, "bfloat16": {Form.PAIRS}, "amx": set()}[cpu_has]
    group = engine.add(ids(40), n=3, version=engine.load(adapter))
    engine.run()
    for rollout in group.rollouts:
        to_adapter, to_base = (
            gap(rollout.logprobs, logprobs(model, ids(40), rollout.token_ids))
            for model in (adapter, tiny.base)
        )
        assert to_adapter < to_base / 4


@pytest.mark.parametrize("vocab", [3, 256, 701])
def test_the_kernel_draws_what_torch_draws(kernels, vocab):
    torch.manual_seed(0)
    logits = torch.randn(5, vocab) * 3
    logits[1, 1:] = -math.inf
    logits[2, -1], logits[3, 0], logits[4] = math.nan, math.inf, -math.inf
    draws = [
        sampler.Draw(
            Sample(i, i), SamplingParams(max_tokens=3, temperature=t), [], i % 3, source=i % 5
        )
        for i, t in enumerate([1, 0.3, 2, 1e-9] * 100)
    ]
    assert cpu_sampler.suits(draws)
    uploaded = upload(sampler.arrays(draws, vocab), logits.device)
    drawn = cpu_sampler.sample(kernels, logits, draws, uploaded)
    for ours, theirs in zip(drawn, sampler.sample(logits, draws), strict=True):
        assert isinstance(ours, SampleError) == (ours.id % 5 > 1)
        if not isinstance(ours, SampleError):
            theirs.logprob = pytest.approx(theirs.logprob, abs=1e-5)
        assert ours == theirs


def test_without_a_compiler_torch_does_the_work(tiny, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    engine = Engine(tiny.source)
    assert not engine.backend._model._fused
    engine.assert_matches(tiny, tiny.adapter(1))
