"""Adapters of each family and kind of layer. Folded into the weights, they give peft's logits."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict

from rollgraph.export import adapters
from rollgraph.protocol.tensors import unpack
from tests.support.engines import need
from tests.support.families import FAMILIES, MIXTURES, WITH_TEXT_CLASS, as_text_model, ids
from tests.support.models import TOLERANCE, Model
from weights.adapter import ExpertsLora, SavedRows, from_buffer, to_buffer
from weights.model.describe import describe
from weights.names import is_in_tower, text_name
from weights.validate.lora import LoraChecker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ROWS = {
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "both saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "LoRA": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied LoRA": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": ids(3)},
    "other tokens": {"trainable_token_indices": {"embed_tokens": ids(3), "lm_head": [9, 4]}},
}


def stored(model, adapter, config=None):
    """The config and the buffer that the weights actor would store."""
    checker = LoraChecker(describe(model.source, model.source, None, None))
    config, buffer = adapters.export(adapter, config)
    tensors, _ = unpack(buffer)
    for name in checker.base_layers(config, tensors):
        del tensors[name]
    config, checked = checker.check(config, tensors)
    return config, to_buffer(checked)


@torch.no_grad()
def folded(model, adapter):
    """The model with the layers put into its weights, as weights/adapter.py defines them."""
    model = model.load()
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    modules = {text_name(name): module for name, module in model.named_modules()}
    for name, layer in adapter.items():
        if isinstance(layer, SavedRows):
            modules[name].weight[layer.token_ids or slice(None)] = torch.tensor(layer.weight)
            continue
        delta = layer.scale * torch.tensor(layer.b @ layer.a)
        if isinstance(layer, ExpertsLora):
            owner, _, matrix = name.rpartition(".")
            is_transposed = model.config.model_type == "gpt_oss"
            getattr(modules[owner], matrix).add_(delta.mT if is_transposed else delta)
        else:
            modules[name].weight += delta.T if layer.place == "embedding" else delta
    return model


@torch.no_grad()
def distance(one, other):
    tokens = torch.tensor([ids(24)])
    return (one(input_ids=tokens).logits - other(input_ids=tokens).logits).abs().max()


def assert_served(model, trained, folder, load=None):
    """Every form of `trained` stores the same, which is true to it and which peft opens."""
    config, buffer = stored(model, trained)
    adapter = from_buffer(buffer)
    assert distance(folded(model, adapter), trained) < TOLERANCE < distance(model.base, trained)
    trained.save_pretrained(folder)
    state = get_peft_model_state_dict(trained)
    for form in (folder,), (state, trained.peft_config["default"]):
        assert stored(model, *form)[1].tobytes() == buffer.tobytes()
    LoraConfig(**config).save_pretrained(folder)
    buffer.tofile(folder / "adapter_model.safetensors")
    assert distance(PeftModel.from_pretrained((load or model.load)(), folder), trained) < TOLERANCE
    assert stored(model, folder)[1].tobytes() == buffer.tobytes()  # as a rollback checks it again
    return adapter


@pytest.mark.parametrize("name", FAMILIES)
def test_all_linear(family, name, tmp_path):
    model = family(name)
    adapter = assert_served(model, model.new_adapter(1, towers=True), tmp_path)
    takes_images = describe(model.source, model.source, None, None).vision
    assert any(map(is_in_tower, adapter)) == takes_images


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize(
    "config", [{"target_modules": SEVEN}, {"target_modules": [], "target_parameters": EXPERTS}]
)
def test_the_usual_names_and_routed_experts(family, name, config, tmp_path):
    assert_served(family(name), family(name).new_adapter(1, **config), tmp_path)


@pytest.mark.parametrize(("name", "router"), [("qwen3_moe", "gate"), ("gpt_oss", "router")])
def test_routers(family, name, router, tmp_path):
    trained = family(name).new_adapter(1, target_parameters=[f"mlp.{router}.weight", EXPERTS[1]])
    adapter = assert_served(family(name), trained, tmp_path)
    assert adapter[f"model.layers.0.mlp.{router}"].place == "router"


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe"])  # with tied embeddings, and without
@pytest.mark.parametrize("kind", ROWS)
def test_embeddings_and_head(family, name, kind, tmp_path):
    trained = family(name).new_adapter(1, **{"target_modules": ["q_proj"]} | ROWS[kind])
    assert_served(family(name), trained, tmp_path)


@pytest.mark.parametrize("name", WITH_TEXT_CLASS)
@pytest.mark.parametrize("config", [{}, {"target_modules": r"model\.layers\.1\..*\.o(ut)?_proj"}])
def test_an_adapter_that_was_made_on_the_text_model(family, name, config, tmp_path):
    text = Model(family(name).source)
    text.load = lambda: as_text_model(family(name).base)
    assert_served(family(name), text.new_adapter(1, **config), tmp_path, text.load)


def test_an_adapter_with_the_names_of_transformers_4(family):
    model = family("gemma3")
    trained = model.new_adapter(1, target_modules=["q_proj"])
    older = {}
    for name, tensor in get_peft_model_state_dict(trained).items():
        name = name.replace(".model.language_model.", ".language_model.model.")
        older[name.replace(".model.vision_tower.", ".vision_tower.vision_model.")] = tensor
    _, buffer = stored(model, older, trained.peft_config["default"])
    assert buffer.tobytes() == stored(model, trained)[1].tobytes()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_mlx_lms_adapter_on_a_multimodal_checkpoint(family, name):
    need("mlx_lm")
    import mlx.core as mx
    from mlx_lm.tuner import linear_to_lora_layers
    from mlx_lm.utils import load_model

    model = family(name)
    trained, _ = load_model(Path(model.source), strict=False)
    trained.freeze()
    linear_to_lora_layers(trained, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
    layers = {key: layer for key, layer in trained.named_modules() if "lora_b" in layer}
    for layer in layers.values():
        layer.lora_b = mx.random.normal(layer.lora_b.shape)
    adapter = from_buffer(stored(model, trained)[1])
    assert layers and set(adapter) == set(map(text_name, layers))
    for key, layer in layers.items():
        assert np.array_equal(adapter[text_name(key)].b, np.array(layer.lora_b).T)
