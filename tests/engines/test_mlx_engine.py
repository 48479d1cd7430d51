"""The MLX backend, called directly, and adapters that come from mlx-lm."""

import json

import numpy as np
import pytest

from rollgraph import InvalidAdapter
from rollgraph.export import adapters
from rollgraph.protocol.probe import PROBE_KEY
from tests.support import models
from tests.support.engines import Engine, need
from tests.support.models import LLAMA3_ROPE, TOLERANCE, assert_true_to, gap, ids
from weights.model.info import SetupError

pytestmark = pytest.mark.extended

YARN = {
    "rope_type": "yarn",
    "rope_theta": 3e3,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
CASES = [
    ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ("mistral", {"sliding_window": 6}),
    ("qwen2", {"head_dim": 16}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.3, "truncate": False}}),
]


@pytest.fixture(scope="module", autouse=True)
def installed():
    need("mlx_lm")


@pytest.mark.parametrize(("family", "changes"), CASES, ids=[family for family, _ in CASES])
def test_family_matches_transformers(tmp_path, family, changes):
    model = models.Model(models.build(tmp_path, family, **changes))
    Engine(model.source, "mlx", prefill_step_size=16).assert_matches(model, model.adapter(1))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("opt", {}, "this opt model: .* no such model. Try backend: torch"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma2", {"sliding_window": 500}, "sliding_window"),  # which a short probe would miss
        (
            "qwen2",
            {
                "use_sliding_window": True,
                "max_window_layers": 1,
                "sliding_window": 8,
                "head_dim": 16,
            },
            "use_sliding_window",
        ),
    ],
)
def test_a_model_or_a_config_key_that_mlx_lm_lacks_is_refused_by_name(
    tmp_path, family, changes, named
):
    with pytest.raises(SetupError, match=named):
        Engine(models.build(tmp_path, family, vocab_size=320, **changes), "mlx")


def test_a_prompt_cache_is_shared_by_a_group_and_reused_by_the_next_turn(tiny):
    engine = Engine(tiny.source, "mlx")
    first = engine.add(ids(40), n=4, max_tokens=6)
    assert engine.run()["computed_tokens"] == 39 + 4 * 6
    turn = engine.add(ids(40) + first.rollouts[2].token_ids + ids(5, 1))
    assert engine.run()["cached_tokens"] == 46
    other = engine.add(ids(40), version=engine.load(tiny.adapter(1)))
    assert engine.run()["cached_tokens"] == 46
    assert_true_to(tiny.base, turn)
    assert_true_to(tiny.adapter(1), other, unlike=tiny.base)


def test_versions_that_run_at_once_all_make_progress(tiny):
    engine = Engine(tiny.source, "mlx")
    versions = [0, engine.load(tiny.adapter(1)), engine.load(tiny.adapter(2))]
    groups = [engine.add(ids(1 + 9 * v), n=2, version=v, max_tokens=12) for v in versions]
    for _ in range(6):
        engine.step()
    assert all(3 < len(rollout.token_ids) < 12 for group in groups for rollout in group.rollouts)
    late = engine.add(ids(30, 5), version=1)  # joins a running batch
    engine.run()
    for group, model in zip(
        [*groups, late], [tiny.base, *map(tiny.adapter, (1, 2, 1))], strict=True
    ):
        assert_true_to(model, group)


def test_a_seed_gives_the_same_tokens_as_on_torch_continued_or_not(tiny):
    options = {"stream": 9, "max_tokens": 10, "frequency_penalty": -1.0}
    engines = Engine(tiny.source), Engine(tiny.source, "mlx")
    on_torch, on_mlx = (engine.add(ids(9), **options).rollouts[0] for engine in engines)
    for engine in engines:
        engine.run()
    [rest] = engines[1].add(ids(9), so_far=on_mlx.token_ids[:6], **options).rollouts
    engines[1].run()
    assert on_torch.token_ids == on_mlx.token_ids == on_mlx.token_ids[:6] + rest.token_ids


def test_max_kv_size_is_a_sliding_window(tmp_path):
    import mlx.core as mx

    full, windowed = (
        models.Model(models.build(tmp_path / str(size), "mistral", sliding_window=size))
        for size in (None, 8)
    )
    engine = Engine(full.source, "mlx", max_kv_size=8, cache_limit_gb=0.25)
    assert mx.set_cache_limit(1 << 30) == 1 << 28
    groups = [engine.add(ids(length), n=2, max_tokens=12) for length in (3, 20)]
    engine.run()
    for group in groups:
        assert_true_to(windowed.base, group, unlike=full.base)


def test_a_quantized_checkpoint_takes_adapters(tiny, tmp_path):
    engine = Engine(models.quantized_for_mlx(tiny.source, tmp_path / "q", bits=8), "mlx")
    adapter = tiny.new_adapter(1, std=0.2)
    [rollout] = engine.add(ids(9), version=engine.load(adapter), max_tokens=12).rollouts
    engine.run()
    near, far = (
        gap(rollout.logprobs, models.logprobs(m, ids(9), rollout.token_ids))
        for m in (adapter, tiny.base)
    )
    assert engine.info.quantized
    assert TOLERANCE < near < 0.2 < far


def test_a_model_and_its_mlx_lm_folder_export_alike(tiny, tmp_path):
    model = models.trained_with_mlx(tiny.source, tmp_path)
    (config, buffer), (folder_config, folder_buffer) = map(adapters.export, (model, tmp_path))
    assert config.pop(PROBE_KEY)  # only a live model shows the base weights that it has
    assert config | {"base_model_name_or_path": None} == folder_config
    assert np.array_equal(buffer, folder_buffer)
    model.model.norm.unfreeze()
    with pytest.raises(InvalidAdapter, match=r"model\.norm\.weight is not a LoRA matrix"):
        adapters.export(model)
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"fine_tune_type": "dora", "lora_parameters": {}})
    )
    with pytest.raises(InvalidAdapter, match="'dora'"):
        adapters.export(tmp_path)
