"""The MLX backend keeps the caches of running work within a budget of bytes."""

from types import SimpleNamespace

import numpy as np
import pytest

from deployments.backends.base import EngineSpec
from tests.engines.test_families import routing
from tests.support.engines import Engine, need
from tests.support.families import ids
from tests.support.models import assert_true_to
from weights.model.describe import describe
from weights.model.info import SetupError

pytestmark = pytest.mark.extended

GB = 1 << 30
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # layers, keys and values, heads, their width, float32


@pytest.fixture(scope="module", autouse=True)
def installed():
    need("mlx_lm")


def peak_bytes_and_rows(engine, *groups):
    """Runs to the end, and measures the caches that mlx-lm really holds."""
    peaks = [0, 0]
    while not all(one.finish_reason for group in groups for one in group.rollouts):
        engine.step()
        lanes = [lane for lane in engine.backend._lanes.values() if lane.rows]
        now = sum(x.generator.prompt_cache_nbytes for x in lanes), sum(len(x.rows) for x in lanes)
        peaks = list(map(max, peaks, now))
    return peaks


def test_an_open_context_fits_a_third_of_the_free_memory(tiny, monkeypatch):
    from deployments.backends.mlx import budget

    size = SimpleNamespace(of_row=lambda length: 100 * length)
    monkeypatch.setattr(budget, "_free", lambda: 3 * 100 * 2000)
    model = describe("m", tiny.source, None, None)
    assert budget.longest_context(EngineSpec(model, may_shorten=True), size, 0) == 1024
    assert budget.longest_context(EngineSpec(model), size, 0) == model.max_model_len == 2048
    monkeypatch.setattr(budget, "_free", lambda: 100 * 2000)
    with pytest.raises(SetupError, match="holds 2000 tokens"):
        budget.longest_context(EngineSpec(model), size, 0)


def test_rows_that_outgrow_the_budget_wait_and_give_the_same_rollouts(family):
    model, budget = family("qwen3_moe"), 3 * 540 * TOKEN_BYTES
    engine = Engine(model.source, "mlx", cache_gb=budget / GB, prompt_cache_gb=0)
    options = {"max_tokens": 300, "routed_experts": True}
    base = engine.add(ids(20), **options)
    adapted = engine.add(ids(20, 1), n=2, version=engine.load(model.adapter(1)), **options)
    held, rows = peak_bytes_and_rows(engine, base, adapted)
    assert (rows, engine.backend.stats()["preemptions"]) == (3, 1)
    assert budget / 2 < held <= budget
    assert_true_to(model.base, base)
    assert_true_to(model.adapter(1), adapted)
    waited = adapted.rollouts[1]
    expected = routing(model.adapter(1), ids(20, 1) + waited.token_ids[:-1])
    assert np.array_equal(np.sort(np.concatenate(engine.routing[id(waited)])), expected)


def test_a_large_group_goes_in_parts_and_what_waits_can_be_aborted(micro):
    budget = 2 * 560 * TOKEN_BYTES
    engine = Engine(micro.source, "mlx", cache_gb=budget / GB)
    group, dropped = engine.add(ids(30), n=5), engine.add(ids(30, 1))
    scored, too_long = engine.score(ids(20)), engine.add(ids(700, 2), n=2, max_tokens=2)
    engine.step()
    engine.backend.abort({5})
    assert peak_bytes_and_rows(engine, group)[1] == 2
    assert peak_bytes_and_rows(engine, too_long)[1] == 1
    assert (dropped.rollouts[0].token_ids, scored.finish_reason) == ([], "length")
    assert_true_to(micro.base, group)
    assert_true_to(micro.base, too_long)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss", "deepseek_v3"])
def test_the_size_of_states_windows_and_latent_keys_is_known(family, name):
    engine = Engine(family(name).source, "mlx")
    engine.add(ids(5), max_tokens=4)
    group = engine.add(ids(40, 1), n=2, max_tokens=4)
    held, rows = peak_bytes_and_rows(engine, group)
    assert 0.95 < held / (rows * engine.backend._model.cache_size.of_row(44)) <= 1


def test_the_default_is_a_share_of_what_the_gpu_may_still_use(monkeypatch):
    import mlx.core as mx

    from deployments.backends.mlx import budget

    monkeypatch.setattr(budget, "free_bytes", lambda device: 12 * GB)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 4 * GB)
    monkeypatch.setattr(mx, "device_info", dict)
    assert budget.default_budget() == 4 * GB
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10 * GB})
    assert budget.default_budget() == 2 * GB
