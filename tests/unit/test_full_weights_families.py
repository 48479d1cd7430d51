"""Full weights of each family, under every spelling, are stored as its checkpoint has them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rollgraph import InvalidAdapter
from rollgraph.export import checkpoints
from tests.support import families
from tests.support.families import FAMILIES, WITH_TEXT_CLASS, Family
from weights.model.describe import describe
from weights.names import is_in_tower, text_name
from weights.validate.layout import Layout

WEIGHTS = "model.safetensors"
NORM = "model.norm.weight"


def layout_of(model):
    return Layout(describe(model.source, model.source, None, None))


def stored(layout, source):
    """Each tensor that the weights actor would store, with its type, shape and digest."""
    weights = checkpoints.read(source, None)
    weights = weights.remade(layout.recipes(weights.manifest, weights.config))
    return layout.complete(weights.manifest).by_name


def in_folder(folder):
    return {tensor.name: tensor for tensor in checkpoints.from_folder(Path(folder)).manifest}


def forms(model, folder):
    model.save_pretrained(folder / "saved")
    model.save_pretrained(folder / "as in memory", save_original_format=False)
    return model, model.state_dict(), folder / "saved", folder / "as in memory"


def rewritten(model, folder, change):
    """The model, with `change` made to the tensors of its checkpoint."""
    shutil.copytree(model.source, folder)
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})
    return Family(str(folder))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_form_of_either_class(family, name, tmp_path):
    model = family(name)
    layout, original = layout_of(model), in_folder(model.source)
    assert stored(layout, model.source) == original
    for form in forms(model.retrained(1), tmp_path):
        assert stored(layout, form) == in_folder(tmp_path / "saved") != original
    if name in WITH_TEXT_CLASS:
        expected = in_folder(tmp_path / "saved")
        expected |= {key: tensor for key, tensor in original.items() if is_in_tower(key)}
        for form in forms(families.as_text_model(model.retrained(1)), tmp_path / "text"):
            assert stored(layout, form) == expected


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_that_the_auto_class_loads(family, name, tmp_path):
    model = family(name)
    text = AutoModelForCausalLM.from_pretrained(model.source)
    assert not any(map(is_in_tower, text.state_dict()))
    for form in forms(text, tmp_path):
        assert stored(layout_of(model), form) == in_folder(model.source)


def test_experts_are_fused_where_the_checkpoint_has_them_fused(family, tmp_path):
    model = family("qwen3_5_moe")
    fused = rewritten(model, tmp_path / "fused", lambda _: model.base.state_dict())
    model.retrained(1).save_pretrained(tmp_path / "apart")
    model.retrained(1).save_pretrained(tmp_path / "expected", save_original_format=False)
    assert any(".experts.7." in name for name in in_folder(tmp_path / "apart"))
    assert stored(layout_of(fused), tmp_path / "apart") == in_folder(tmp_path / "expected")


def test_experts_are_transposed_where_the_checkpoint_has_them_so(tmp_path):
    def as_released(tensors):
        return {k: t.mT.contiguous() if ".experts." in k else t for k, t in tensors.items()}

    model = families.build(tmp_path / "plain", "qwen3_vl_moe", moe_intermediate_size=16)
    released = rewritten(model, tmp_path / "released", as_released)
    for form in (released.source, *forms(released.base, tmp_path)):
        assert stored(layout_of(released), form) == in_folder(released.source)


def test_what_transformers_does_not_load_comes_from_the_checkpoint(family, tmp_path):
    draft = {"mtp.fc.weight": torch.ones(4, 4)}
    plain = family("qwen3_next")
    drafting = rewritten(plain, tmp_path / "drafting", lambda tensors: tensors | draft)
    assert stored(layout_of(drafting), plain.base) == in_folder(drafting.source)
    assert stored(layout_of(plain), drafting.source) == in_folder(plain.source)


def test_a_checkpoint_that_has_the_head_of_a_tied_pair_twice(family, tmp_path):
    model = family("gemma3")
    head = {"language_model.lm_head.weight": model.base.lm_head.weight.detach()}
    twice = rewritten(model, tmp_path / "twice", lambda tensors: tensors | head)
    assert stored(layout_of(twice), twice.source) == in_folder(model.source)


def test_refusals(family):
    model = family("qwen3_5_moe")
    layout, state = layout_of(model), model.base.state_dict()
    [norm] = [name for name in state if text_name(name) == NORM]
    experts = next(name for name in state if name.endswith("experts.down_proj"))
    tower = next(filter(is_in_tower, state))
    apart = load_file(Path(model.source) / WEIGHTS)
    one = next(name for name in apart if name.endswith("experts.3.up_proj.weight"))

    def without(tensors, name):
        return {key: tensor for key, tensor in tensors.items() if key != name}

    for source, reason in [
        (without(state, tower), f"lack {tower}"),
        (without(state, experts), r"lack .*experts\.0\.down_proj"),
        (without(apart, one), "cannot be made into"),
        (state | {NORM: state[norm] + 1}, "cannot be made into"),
        (state | {experts: state[experts].mT}, r"\(8, 32, 64\)\) cannot be made into"),
    ]:
        with pytest.raises(InvalidAdapter, match=reason):
            stored(layout, source)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("text_config.sliding_window", 7),
        ("text_config.rope_parameters.full_attention.rope_theta", 7.0),
        ("vision_config.layer_norm_eps", 0.5),
        ("mm_tokens_per_image", 1),
    ],
)
def test_a_difference_in_the_config_is_named_by_its_key(family, tmp_path, path, value):
    model = family("gemma3")
    file = shutil.copytree(model.source, tmp_path / "copy") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"]["dtype"] = config["vision_config"]["dtype"] = "bfloat16"
    file.write_text(json.dumps(config))
    assert stored(layout_of(model), file.parent) == in_folder(model.source)
    *outer, key = path.split(".")
    inner = config
    for part in outer:
        inner = inner[part]
    inner[key] = value
    file.write_text(json.dumps(config))
    with pytest.raises(InvalidAdapter, match=f"config has {path}={value}, and the graph's model"):
        stored(layout_of(model), file.parent)
