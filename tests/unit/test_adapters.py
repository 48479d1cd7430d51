"""What `publish` takes, and what it refuses, without a graph."""

import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from peft import IA3Config, LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from rollgraph import InvalidAdapter
from rollgraph.export import adapters, checkpoints
from rollgraph.protocol.tensors import pack, unpack
from weights.adapter import to_buffer
from weights.model.describe import describe
from weights.validate.lora import LoraChecker

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def stored(tiny):
    checker = LoraChecker(describe(tiny.source, tiny.source, None, None))

    def stored(adapter, config=None):
        config, buffer = adapters.export(adapter, config)
        return to_buffer(checker.check(config, unpack(buffer)[0])[1]).tobytes()

    return stored


def test_every_form_of_an_adapter_gives_the_same_bytes(tiny, stored, tmp_path):
    model = tiny.adapter(1)
    config, state = model.peft_config["default"], get_peft_model_state_dict(model)
    model.save_pretrained(tmp_path)
    wrapped = {
        "module._orig_mod." + name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn"): p
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    forms = [
        stored(tmp_path),
        stored(str(tmp_path)),
        stored(state, config),
        stored({k.removeprefix("base_model.model."): v.numpy() for k, v in state.items()}, config),
        stored(wrapped, {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}),
        stored(torch.nn.DataParallel(model)),
        stored(torch.compile(model)),
    ]
    assert set(forms) == {stored(model)}


def test_only_the_active_adapter_is_published_and_it_is_copied(tiny, stored):
    model = tiny.new_adapter(1)
    _, buffer = adapters.export(model)
    before = buffer.copy()
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"]))
    assert stored(model) == stored(tiny.adapter(1))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert (buffer == before).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_buffer_is_safetensors(dtype):
    tensors = {"b": torch.randn(3, 5).to(dtype), "a": torch.randn(1, 2).to(dtype)}
    read, _ = unpack(np.frombuffer(safetensors.torch.save(tensors), np.uint8))
    again = safetensors.torch.load(pack(read).tobytes())
    assert all(torch.equal(again[name], tensors[name].float()) for name in tensors)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "norm cannot be served"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [5, 5]}, "distinct ids"),
        ({"lora_alpha": 0}, "lora_alpha .* is 0"),
        ({"alpha_pattern": {"v_proj": 0}}, "alpha_pattern.* is 0 for model.layers.0.self_attn.v_"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
    ],
)
def test_features_that_are_not_served_are_refused_by_name(tiny, stored, config, named):
    with pytest.raises(InvalidAdapter, match=named):
        stored(tiny.new_adapter(1, **config))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda s: {f"policy.{k}": v for k, v in s.items()}, r"policy\.base_model.*and \d+ more"),
        (lambda s: {k: v for k, v in s.items() if Q not in k}, r"missing.*q_proj\.lora_A"),
        (lambda s: {**s, f"{Q}.base_layer.weight": torch.ones(1)}, "base_layer.weight"),
        (lambda s: {**s, f"{Q}.lora_A.weight": torch.ones(3, 64)}, r"\(3, 64\).*\(4, 64\)"),
        (lambda s: {**s, f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}, "lora_A.*NaN"),
        (lambda s: {**s, f"{Q}.lora_A.weight": torch.ones(4, 64).int()}, "floating-point"),
        (
            lambda s: {**s, f"{Q}.lora_A.other.weight": torch.ones(4, 64)},
            "a second tensor for .*lora_A",
        ),
        (lambda s: {}, "missing"),
    ],
)
def test_wrong_tensors_are_named(tiny, stored, change, named):
    model = tiny.adapter(1)
    with pytest.raises(InvalidAdapter, match=named):
        stored(change(get_peft_model_state_dict(model)), model.peft_config["default"])


def test_other_things_are_refused_with_the_reason(tiny, stored):
    unfrozen = tiny.new_adapter(1)
    unfrozen.base_model.model.model.norm.weight.requires_grad_()
    ia3 = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    for args, named in [
        ((object(),), "cannot publish an object of type object"),
        ((unfrozen,), "norm.weight is trained"),
        ((get_peft_model(tiny.load(), ia3),), "ia3"),
        (({"a": torch.ones(1)},), "config="),
        (({"a": torch.ones(1)}, {"target_modules": ["nowhere"]}), "nowhere"),
        (({"a": torch.ones(1)}, {"from_the_future": 1}), "from_the_future"),
        (("/no/such/folder",), "No such file"),
    ]:
        with pytest.raises(InvalidAdapter, match=named):
            stored(*args)


def test_a_fresh_adapter_that_does_nothing_yet_is_accepted(tiny, stored):
    assert stored(tiny.new_adapter(1, std=0)) != stored(tiny.adapter(1))


def test_a_single_file_of_weights_goes_before_a_stale_index(tiny, tmp_path):
    tiny.base.save_pretrained(tmp_path, max_shard_size="5MB")
    index = (tmp_path / "model.safetensors.index.json").read_text()
    tiny.retrained(1).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(index)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert checkpoints.read(tmp_path, None).manifest == checkpoints.read(loaded, None).manifest


def test_bad_folders_are_refused_and_nothing_is_unpickled(tiny, stored, tmp_path):
    tiny.adapter(1).save_pretrained(tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    whole = weights.read_bytes()
    for size in (0, 5, 100, len(whole) - 4):
        weights.write_bytes(whole[:size])
        with pytest.raises(InvalidAdapter, match="not a whole safetensors file"):
            stored(tmp_path)
    weights.unlink()
    (tmp_path / "adapter_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(InvalidAdapter, match="never unpickled"):
        stored(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4})[:-2])
    with pytest.raises(InvalidAdapter, match=r"adapter_config\.json is not valid"):
        stored(tmp_path)
