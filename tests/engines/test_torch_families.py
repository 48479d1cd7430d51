"""What the torch engine does for hybrids, experts, and models that it has never heard of."""

import random

import pytest
import torch
from transformers import Mxfp4Config

from deployments.backends.base import Steering
from deployments.backends.pytorch import bundle_attention, recurrent
from deployments.backends.pytorch.batched import BatchedModel
from deployments.backends.pytorch.general import GeneralModel, UncachedModel
from tests.support import decoders, families
from tests.support.engines import Engine
from tests.support.families import ids, unnamed
from tests.support.models import TOLERANCE, assert_true_to, gap, logprobs
from weights.model.info import SetupError

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
UNNAMED = [
    ("cohere2", BatchedModel, {"sliding_window": 6, "num_hidden_layers": 4, "logit_scale": 1.0}),
    ("mixtral", BatchedModel, EXPERTS),
    ("starcoder2", BatchedModel, {}),
    ("gemma2", GeneralModel, {}),  # caps its attention's scores
    ("lfm2", GeneralModel, {"full_attn_idxs": [1]}),  # has convolutions
    ("bloom", GeneralModel, {}),  # has an attention of its own
    ("mamba", GeneralModel, {"state_size": 8}),
]


def assert_serves(engine, model, adapter):
    version, sequence = engine.load(adapter), ids(40, 2)
    base = engine.add(ids(37), n=2, max_tokens=12)
    adapted = engine.add(ids(21, 1), n=3, version=version, max_tokens=12)
    scored = engine.score(sequence, version, start=3)
    assert engine.run()["cache_tokens_used"] == 0
    assert_true_to(model.base, base)
    assert_true_to(adapter, adapted, unlike=model.base)
    assert gap(scored.logprobs, logprobs(adapter, sequence[:3], sequence[3:])) < TOLERANCE


@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_named_families_batch_in_16_bits_too(family, name):
    model = family(name)
    engine = Engine(model.source, dtype="bfloat16")
    assert isinstance(engine.backend._model, BatchedModel)
    group = engine.add(ids(30), n=4, version=engine.load(model.adapter(1)))
    assert engine.run()["computed_tokens"] == 30 + 4 * 7

    def mean_gap(weights):
        expected = [logprobs(weights, ids(30), one.token_ids) for one in group.rollouts]
        got = [one.logprobs for one in group.rollouts]
        return (torch.tensor(got) - torch.tensor(expected)).abs().mean()

    assert mean_gap(model.adapter(1)) < mean_gap(model.base) / 2


@pytest.mark.parametrize(("name", "path", "changes"), UNNAMED, ids=[case[0] for case in UNNAMED])
def test_a_family_that_no_code_names_is_served(tmp_path, name, path, changes):
    model = unnamed(tmp_path, name, **changes)
    engine = Engine(model.source, context=256, max_batch_tokens=16)
    assert type(engine.backend._model) is path
    targets = {"target_modules": ["in_proj", "x_proj", "dt_proj"]} if name == "mamba" else {}
    assert_serves(engine, model, model.new_adapter(1, **targets))


def test_what_lies_beyond_the_probe_is_not_batched_wrongly(tmp_path):
    """Llama 4 attends in chunks, and the probe ends inside the first."""
    sizes = {"attention_chunk_size": 100, "intermediate_size_mlp": 96, "moe_layers": []}
    model = unnamed(tmp_path, "llama4_text", **sizes)
    engine = Engine(model.source, max_batch_tokens=64)
    group = engine.add(ids(150), n=2)
    engine.run()
    assert_true_to(model.base, group)


def test_a_wrong_batched_path_gives_way_to_the_general_one(family, monkeypatch, caplog):
    decode = recurrent._decode
    monkeypatch.setattr(recurrent, "_decode", lambda states, *rest: decode(states * 0.9, *rest))
    model = family("qwen3_next")
    engine = Engine(model.source, max_batch_tokens=16)
    assert type(engine.backend._model) is GeneralModel
    assert_serves(engine, model, model.adapter(1))


def test_a_wrong_cache_gives_way_to_no_cache(tmp_path, monkeypatch):
    def forgetful(self, chunk, wanted):
        return self._run(chunk, wanted, use_cache=True)[0]

    monkeypatch.setattr(GeneralModel, "_advance", forgetful)
    model = unnamed(tmp_path, "gemma2")
    engine = Engine(model.source, max_batch_tokens=16)
    assert type(engine.backend._model) is UncachedModel
    assert_serves(engine, model, model.adapter(1))


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    model = unnamed(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(SetupError, match=r"torch backend cannot serve this gemma3_text .* plain"):
        Engine(model.source)


def test_longrope_is_served_within_its_first_context(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 128, **factors}
    model = unnamed(
        tmp_path,
        "phi3",
        hidden_size=128,
        original_max_position_embeddings=128,
        rope_parameters=rope,
    )
    with pytest.raises(SetupError, match="max_model_len: 128"):
        Engine(model.source)
    assert_serves(Engine(model.source, context=128), model, model.adapter(1))


def test_the_general_path_waits_for_room_and_steers(tmp_path):
    model, vector = unnamed(tmp_path, "gemma2"), torch.randn(64)
    engine = Engine(model.source, context=64, cache_gb=80 * 512 / 2**30, max_batch_tokens=9)
    plain = engine.add(ids(10), n=3, max_tokens=40)
    steered = engine.add(ids(30, 1), steering=Steering(0, vector.tolist(), 12))
    watched = engine.add(ids(5), clarifier=3)
    assert engine.run()["preemptions"]
    assert_true_to(model.base, plain)
    assert "cannot watch its attention" in watched.rollouts[0].error
    with decoders.steered(model.base.model.layers[0], vector, 12):
        assert_true_to(model.base, steered, unlike=model.load())


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_a_hybrid_shares_its_prefill_and_reuses_its_prefixes(family, name):
    model = family(name)
    engine, prompt = Engine(model.source), ids(100)

    def computed(*groups):
        before = engine.backend.stats()["computed_tokens"]
        count = engine.run()["computed_tokens"] - before
        for group in groups:
            assert_true_to(model.base, group)
        return count

    first = engine.add(prompt, n=8, max_tokens=20)
    assert computed(first) == 100 + 8 * 19
    turn = prompt + first.rollouts[3].token_ids + ids(5, 1)
    assert computed(engine.add(turn, max_tokens=1)) == 1 + 5
    # As when a template drops the reasoning, and the tokens that opened it.
    assert computed(engine.add(prompt[:-3] + ids(10, 2), max_tokens=1)) == 5 + 10
    few_shot = [engine.add(ids(96, 7) + ids(30, i), max_tokens=1) for i in range(5)]
    assert computed(*few_shot) == 2 * 96 + 5 * 30
    again = [engine.add(ids(100, 9), stream=i, max_tokens=1) for i in range(3)]
    assert computed(*again) == 100 + 2 * 8


@pytest.mark.parametrize("gathered", [False, True])
def test_a_hybrid_mixture_is_right_when_its_cache_is_crowded(family, monkeypatch, gathered):
    if gathered:  # as on CUDA and MPS
        monkeypatch.setattr(bundle_attention, "reads_in_place", lambda cache: False)
    model, rng = family("qwen3_next"), random.Random(0)
    engine = Engine(model.source, context=128, cache_gb=0.0004, max_batch_tokens=40)
    assert 1 < engine.backend._states < 6
    weights = [model.base, model.adapter(1), model.adapter(2)]
    assert [engine.load(adapter) for adapter in weights[1:]] == [1, 2]
    groups = []
    for i in range(12):
        prompt = ids(rng.choice([1, 3, 40, 70]), i % 2) + ids(rng.choice([0, 20]), i)
        groups.append(engine.add(prompt, rng.randint(1, 7), i % 3, max_tokens=rng.randint(1, 35)))
        engine.step()
    stats = engine.run()
    assert stats["cache_tokens_used"] == 0 < stats["cached_tokens"]
    for i, group in enumerate(groups):
        assert_true_to(weights[i % 3], group)


def test_a_hybrid_forgets_its_states_with_its_weights(family, tmp_path):
    model = family("qwen3_next")
    engine = Engine(model.source)
    engine.add(ids(60))
    engine.run()
    model.retrained(1).save_pretrained(tmp_path)
    engine.backend.load_weights(tmp_path)
    group = engine.add(ids(60))
    assert engine.run()["cached_tokens"] == 0
    assert_true_to(model.retrained(1), group)


def test_gpt_oss_takes_an_adapter_on_its_experts(family):
    model = family("gpt_oss")
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.router.weight"]
    assert_serves(Engine(model.source), model, model.new_adapter(1, target_parameters=parameters))


def test_gpt_oss_is_unpacked_from_mxfp4_as_its_trainers_do(family, tmp_path):
    from safetensors.torch import save_file

    model = family("gpt_oss")
    tensors = model.base.state_dict()
    for name in [
        name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        count, inputs, outputs = tensors.pop(name).shape
        shape = count, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full(shape, 123, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = type(model.base.config).from_pretrained(model.source)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    engine = Engine(str(tmp_path))
    assert isinstance(engine.backend._model, BatchedModel)
    group = engine.add(ids(30), n=2)
    engine.run()
    unpacking = Mxfp4Config(dequantize=True)
    trainer = type(model.base).from_pretrained(tmp_path, quantization_config=unpacking).float()
    assert_true_to(trainer.eval(), group, unlike=model.base)


@pytest.mark.parametrize(
    "changes",
    [
        {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0},
    ],
    ids=["experts", "keys-as-values"],
)
def test_the_larger_gemma4_layouts_batch(tmp_path, changes):
    model = families.build(tmp_path, "gemma4", use_bidirectional_attention="vision", **changes)
    engine = Engine(model.source, max_batch_tokens=16)
    assert isinstance(engine.backend._model, BatchedModel)
    assert_serves(engine, model, model.adapter(1))


@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": ids(12, 1)[::3]},
    ],
    ids=["saved", "lora", "tokens"],
)
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gemma2"])  # fused, tied, general
def test_the_head_and_the_embeddings_are_adapted(tmp_path, name, config):
    model = unnamed(tmp_path, name)
    adapter = model.new_adapter(1, **config)
    for key, parameter in adapter.named_parameters():
        if parameter.requires_grad and ("lm_head" in key or "embed_tokens" in key):
            parameter.data += 0.1 * torch.randn_like(parameter)
    assert_serves(Engine(model.source, max_batch_tokens=16), model, adapter)
