"""The CPU kernels, at the shapes where their blocks end unevenly."""

import platform

import pytest
import torch

from deployments.backends.pytorch.cpu import library
from deployments.backends.pytorch.cpu.linear import KernelProjection
from deployments.backends.pytorch.linear import AdapterRuns
from tests.support import models
from tests.support.engines import Engine
from tests.support.models import assert_true_to, ids
from weights.adapter import LoraLayer

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86")


@pytest.fixture(params=library.TARGETS)
def kernels(request, monkeypatch):
    if request.param not in ("AVX2", torch.backends.cpu.get_cpu_capability()):
        pytest.skip("this CPU lacks the instructions")
    monkeypatch.setattr(library, "for_this_cpu", lambda: library.load(request.param))
    assert library.for_this_cpu()
    return library.for_this_cpu()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("depth", "widths"), [(1, [1]), (64, [48, 16, 7]), (1601, [50, 131])])
def test_products_are_exact(kernels, depth, widths, stored):
    torch.manual_seed(0)
    layers = {str(i): torch.nn.Linear(depth, width) for i, width in enumerate(widths)}
    for layer in layers.values():
        layer.requires_grad_(False).to(stored).float()
    projection = KernelProjection(kernels, layers, runs := AdapterRuns(), False)
    name, last = list(layers.items())[-1]  # the others' columns of B are all zero
    a, b = torch.randn(5, depth) / depth, torch.randn(last.out_features, 5)
    lora = {"0": projection.fuse({name: LoraLayer(a.numpy(), b.numpy(), 0.5)})[0]}
    for rows in (1, 3, 8, 9, 17, 129, 300):
        x, run = torch.randn(rows, depth), slice(rows // 3, rows)
        runs.body = [(run, lora)]
        expected = torch.cat([layer(x) for layer in layers.values()], 1)
        expected[run, -len(b) :] += 0.5 * x[run] @ a.T @ b.T
        torch.testing.assert_close(projection(x), expected, atol=1e-5, rtol=1e-5)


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


def test_without_a_compiler_torch_does_the_work(tiny, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    engine = Engine(tiny.source)
    assert not engine.backend._model._fused
    engine.assert_matches(tiny, tiny.adapter(1))
