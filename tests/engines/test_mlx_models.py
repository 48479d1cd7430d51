"""What the MLX backend proves of a model, its weights and its adapters."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from deployments.backends import proof
from deployments.backends.base import EngineSpec
from tests.support import families, models
from tests.support.engines import Engine, need
from tests.support.families import ids
from tests.support.models import TOLERANCE, assert_true_to, gap, logprobs
from weights.adapter import LoraLayer, VersionKey
from weights.model.describe import describe
from weights.names import is_in_tower, text_name

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module", autouse=True)
def installed():
    need("mlx_lm")


def small(folder, family, **changes):
    changes |= {"vocab_size": families.VOCABULARY, "tokenizer": models.byte_tokenizer()}
    return models.Model(models.build(folder, family, **changes))


def assert_serves(engine, model, adapter):
    version, sequence = engine.load(adapter), ids(30, 1)
    base = engine.add(ids(17))
    adapted = engine.add(ids(21, 1), n=2, version=version)
    scored = engine.score(sequence, version)
    engine.run()
    assert_true_to(model.base, base)
    assert_true_to(adapter, adapted, unlike=model.base)
    assert gap(scored.logprobs, logprobs(adapter, sequence[:1], sequence[1:])) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("phi3", {"head_dim": 16}),
        ("mixtral", {"num_local_experts": 4, "head_dim": 16}),
        ("granite", {"logits_scaling": 2.0, "residual_multiplier": 0.5, "head_dim": 16}),
    ],
)
def test_a_family_that_no_code_names_is_served(tmp_path, name, changes):
    model = small(tmp_path, name, **changes)
    assert_serves(Engine(model.source, "mlx"), model, model.adapter(1))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "qwen3_5_moe"])
def test_a_config_of_real_size_has_a_twin(tmp_path, name):
    """Odd widths and many layers, which the tiny models lack."""
    from deployments.backends.mlx import twin

    AutoConfig.for_model(name).save_pretrained(tmp_path)
    models.byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    findings = twin.prove(EngineSpec(describe("m", str(tmp_path), None, None)))
    assert "model.layers.11.self_attn.q_proj" in findings.sites
    assert findings.reports_routing == (name != "gemma4")


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_head_and_the_embeddings_are_adapted(tmp_path, tied):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.1}
    model = small(tmp_path, "gemma3_text", **layers) if tied else small(tmp_path, "llama")
    engine = Engine(model.source, "mlx")
    for config in (
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": ids(12, 1)[::3]},
    ):
        assert_serves(engine, model, model.new_adapter(1, std=0.1, **config))


@pytest.mark.parametrize(("name", "router"), [("gpt_oss", "router"), ("qwen3_5_moe", "gate")])
def test_experts_and_routers_are_adapted(family, name, router):
    model = family(name)
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", f"mlp.{router}.weight"]
    adapter = model.new_adapter(1, target_modules=["o_proj"], target_parameters=parameters)
    assert_serves(Engine(model.source, "mlx"), model, adapter)


def test_a_module_that_the_engine_does_not_apply_is_caught_at_the_load(micro):
    engine = Engine(micro.source, "mlx")
    layer = LoraLayer(torch.ones(2, 64).numpy(), torch.ones(96, 2).numpy(), 1.0)
    adapter = {f"model.layers.{i}.mlp.up_proj": layer for i in range(2)}
    assert engine.backend.load_adapter(VersionKey("default", 1), adapter) == adapter.keys()
    model = engine.backend._model
    block = model._model.model.layers[1].mlp
    block.up_proj = block.up_proj.inner  # as if mlx-lm's forward pass went round the adapter
    model._called, _ = model._trace()
    applied = engine.backend.load_adapter(VersionKey("default", 2), adapter)
    with pytest.raises(proof.Unapplied, match=r"model\.layers\.1\.mlp\.up_proj"):
        proof.require_applied(adapter, applied)


def saved(tensors, model, folder):
    folder.mkdir()
    shutil.copy(f"{model.source}/config.json", folder)
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["mistral3", "qwen3_next"])
def test_full_weights_load_under_the_names_in_memory_and_those_of_the_text_model(
    family, tmp_path, name
):
    model = family(name)
    engine = Engine(model.source, "mlx")
    in_memory = model.retrained(1).state_dict()
    as_text = {text_name(k): v for k, v in in_memory.items() if not is_in_tower(k)}
    for number, tensors in enumerate((in_memory, as_text)):
        engine.backend.load_weights(saved(tensors, model, tmp_path / str(number)))
        group = engine.add(ids(20))
        engine.run()
        assert_true_to(model.retrained(1), group, unlike=model.base)


def test_full_weights_must_all_be_taken_and_none_may_lack(tmp_path):
    model = small(tmp_path / "model", "llama", tie_word_embeddings=True)
    engine = Engine(model.source, "mlx")
    tensors = load_file(f"{model.source}/model.safetensors")
    wrong = {
        "model.norm.weight": {k: v for k, v in tensors.items() if k != "model.norm.weight"},
        "model.norm.bias": tensors | {"model.norm.bias": torch.ones(64)},
        "lm_head.weight": tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1},
    }
    for name, checkpoint in wrong.items():
        with pytest.raises(proof.Unproven, match=name):
            engine.backend.load_weights(saved(checkpoint, model, tmp_path / name))


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_a_checkpoint_that_mlx_lm_has_quantized_runs_in_16_bits_with_an_adapter(
    family, tmp_path, name
):
    model, sequence = family(name), ids(40)
    source = models.quantized_for_mlx(model.source, tmp_path / "q", bits=8)
    engine = Engine(source, "mlx", dtype="bfloat16")
    adapter = model.new_adapter(1, std=0.2, exclude_modules=r".*visual.*")
    scored = engine.score(sequence, engine.load(adapter))
    engine.run()
    near, far = (
        (torch.tensor(scored.logprobs) - torch.tensor(logprobs(m, sequence[:1], sequence[1:])))
        .abs()
        .mean()
        for m in (adapter, model.base)
    )
    assert near < far / 3
