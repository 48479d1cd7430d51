"""The torch backend, called directly."""

import random
from collections import Counter

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from deployments.backends.base import Sample, SamplingParams, Steering
from deployments.backends.pytorch import bundle_attention, bundles, device, sampler
from deployments.backends.pytorch.batched import BatchedModel
from tests.support import decoders, families, models
from tests.support.engines import Engine, need
from tests.support.models import LLAMA3_ROPE, TOLERANCE, assert_true_to, gap, ids
from weights.adapter import VersionKey
from weights.model.info import SetupError

SLOT_GB = 2 * 2 * 2 * 32 * 4 / 2**30  # one token of the tiny model's cache
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
DENSE = ["llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "granite", "gemma", "phi3"]
CASES = [
    *((family, {}) for family in [*DENSE, "gemma3_text", "gpt2", "gpt_neox"]),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ("mistral", {"sliding_window": 6}),
    ("qwen2", {"use_sliding_window": True, **WINDOWED}),
    ("gemma3_text", {"final_logit_softcapping": 5.0, **WINDOWED}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.1}),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "mlp_bias": True}),
]


@pytest.mark.parametrize(("family", "changes"), CASES, ids=[f"{f}{len(c) or ''}" for f, c in CASES])
def test_family_matches_transformers(tmp_path, family, changes):
    model = models.Model(models.build(tmp_path, family, **changes))
    for kernels in (True, False):
        engine = Engine(model.source, max_batch_tokens=16, kernels=kernels)
        assert isinstance(engine.backend._model, BatchedModel)
        engine.assert_matches(model, model.adapter(1))


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True},
        {"rank_pattern": {"k_proj": 2, "up_proj": 7}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.(q|o)_proj", "exclude_modules": ["layers.0.self_attn.q_proj"]},
        {"target_modules": ["lm_head", "k_proj"]},
    ],
    ids=lambda config: "+".join(config),
)
def test_adapter_is_served_as_peft_serves_it(tiny, config):
    adapter, engine = tiny.new_adapter(3, **config), Engine(tiny.source)
    base, group = engine.add(ids(9)), engine.add(ids(20), n=2, version=engine.load(adapter))
    engine.run()
    assert_true_to(adapter, group, unlike=tiny.base)
    assert_true_to(tiny.base, base)


@pytest.mark.parametrize("path", ["kernels", "in_place", "gathered"])
def test_versions_and_lengths_mix_in_one_batch(tiny, monkeypatch, path):
    if path == "gathered":  # as on CUDA and MPS
        monkeypatch.setattr(bundle_attention, "reads_in_place", lambda cache: False)
    engine = Engine(tiny.source, max_batch_tokens=50, kernels=path == "kernels")
    rng = random.Random(0)
    weights = [tiny.base, tiny.adapter(1), tiny.adapter(2)]
    assert [engine.load(adapter) for adapter in weights[1:]] == [1, 2]
    groups = []
    for i in range(12):
        prompt = ids(rng.choice([1, 3, 12, 70, 300]), i)
        groups.append(engine.add(prompt, rng.randint(1, 6), i % 3, max_tokens=rng.randint(1, 30)))
        engine.step()  # so that each joins a running batch
    assert engine.run()["cache_tokens_used"] == 0
    for i, group in enumerate(groups):
        assert_true_to(weights[i % 3], group)


def test_a_group_is_prefilled_once_and_prefixes_are_reused(tiny):
    engine = Engine(tiny.source)
    first = engine.add(ids(64), n=8, max_tokens=20)
    assert engine.run()["computed_tokens"] == 64 + 8 * 19
    turn = engine.add(ids(64) + first.rollouts[3].token_ids + ids(5, 1))
    assert engine.run()["cached_tokens"] == 80  # with the earlier output, in whole blocks
    together = [engine.add(ids(48, 7) + ids(4, i)) for i in range(3)]
    assert engine.run()["cached_tokens"] == 80 + 2 * 48
    for group in (turn, *together):
        assert_true_to(tiny.base, group)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 20}], ids=["full", "windowed"])
def test_groups_under_one_prefix_read_it_once(tmp_path, monkeypatch, changes):
    model = models.Model(models.build(tmp_path, "mistral", **{"sliding_window": None, **changes}))
    engine, steps, find = Engine(model.source), [], bundles.find
    monkeypatch.setattr(bundles, "find", lambda chunks: steps.append(find(chunks)) or steps[-1])
    groups = [engine.add(ids(64) + ids(30, i + 1), n=4, stream=10 * i) for i in range(3)]
    engine.run()
    shapes = Counter((len(b.rows), len(b.slots)) for b in steps[-1])
    assert shapes == {(12, 64): 1, (4, 30): 3, (1, 7): 12}
    for group in groups:
        assert_true_to(model.base, group)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 2},
        {"logit_bias": dict.fromkeys([5, 6, 7], 30), "frequency_penalty": 0.3},
        {
            "logit_bias": {5: 30, 6: 30, 9: 28},
            "min_tokens": 25,
            "end_token_ids": {9},
            "early_token_ids": {9},
        },
    ],
    ids=["greedy", "top_k", "penalty", "stop"],
)
def test_drafts_change_no_token_and_no_logprob(tiny, options):
    std = 2e-4 if "top_k" in options else 1e-3  # the two versions agree at first, and then part

    def run(**settings):
        engine, rollouts = Engine(tiny.source, **settings), []
        for version in (0, engine.load(tiny.new_adapter(1, std=std))):  # the first is a source
            rollouts += engine.add(ids(20), n=4, version=version, max_tokens=50, **options).rollouts
            stats = engine.run()
        return rollouts, stats

    (drafted, stats), (plain, plain_stats) = (run(max_draft_sequences=n) for n in (8, 0))
    assert stats["drafted_tokens"] > stats["accepted_tokens"] > 10
    assert plain_stats["drafted_tokens"] == stats["cache_tokens_used"] == 0
    for one, other in zip(drafted, plain, strict=True):
        assert (one.token_ids, one.finish_reason) == (other.token_ids, other.finish_reason)
        assert gap(one.logprobs, other.logprobs) < TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_repeated_request_is_drafted_only_in_float32(tiny, dtype):
    engine, rollouts = Engine(tiny.source, dtype=dtype), []
    for _ in range(2):
        engine.backend.reset_prefix_cache()
        rollouts += engine.add(ids(20), max_tokens=30).rollouts
        stats = engine.run()
    assert rollouts[0].token_ids == rollouts[1].token_ids
    assert bool(stats["drafted_tokens"]) == (dtype == "float32")
    assert dtype == "float32" or rollouts[0].logprobs == rollouts[1].logprobs


def test_wrong_guesses_never_reach_the_prefix_cache(tiny):
    engine = Engine(tiny.source, context=128, cache_gb=150 * SLOT_GB, max_draft_sequences=8)
    bias = dict.fromkeys([5, 6, 7], 30)
    first = engine.add(ids(20), n=4, max_tokens=60, logit_bias=bias)
    stats = engine.run()
    assert stats["drafted_tokens"] > stats["accepted_tokens"] > 0 < stats["preemptions"]
    turns = [engine.add(ids(20) + rollout.token_ids) for rollout in first.rollouts[::-1]]
    assert engine.run()["cached_tokens"] > stats["cached_tokens"] + 64
    for group in turns:
        assert_true_to(tiny.base, group)


def test_the_prefix_cache_is_per_version(tiny):
    engine = Engine(tiny.source)
    for adapter in (tiny.adapter(1), tiny.adapter(2)):
        group = engine.add(ids(64), version=engine.load(adapter))
        assert engine.run()["cached_tokens"] == 0
        assert_true_to(adapter, group)
    engine.backend.unload_adapter(VersionKey("default", 1))
    assert len(engine.backend._scheduler.cache._blocks) == 4


def test_work_beyond_the_cache_budget_waits_and_comes_out_the_same(tiny):
    def run(**options):
        engine = Engine(tiny.source, context=128, **options)
        groups = [engine.add(ids(30, i), n=4, stream=10 * i, max_tokens=60) for i in range(4)]
        scored = engine.score(ids(100))
        return groups, scored, engine.run()

    groups, scored, stats = run(cache_gb=150 * SLOT_GB, max_batch_tokens=16)
    roomy, _, roomy_stats = run()
    assert stats["cache_tokens"] == 150
    assert stats["preemptions"] > 0 == roomy_stats["preemptions"] == stats["cache_tokens_used"]
    assert gap(scored.logprobs, models.logprobs(tiny.base, ids(100)[:1], ids(100)[1:])) < TOLERANCE
    for group, other in zip(groups, roomy, strict=True):
        assert_true_to(tiny.base, group)
        assert [r.token_ids for r in group.rollouts] == [r.token_ids for r in other.rollouts]


def test_a_cache_too_small_for_the_context_is_refused(tiny):
    with pytest.raises(SetupError, match=r"holds 100 tokens.*max_model_len is 2048.*cache_gb"):
        Engine(tiny.source, cache_gb=100 * SLOT_GB)


def test_a_continuation_goes_on_as_if_undisturbed(tiny):
    engine = Engine(tiny.source)
    options = {"max_tokens": 10, "frequency_penalty": -1.5, "repetition_penalty": 0.8, "stream": 5}
    [whole] = engine.add(ids(20), **options).rollouts
    engine.run()
    [rest] = engine.add(ids(20), so_far=whole.token_ids[:6], **options).rollouts
    engine.run()
    assert rest.token_ids == whole.token_ids[6:]
    assert gap(rest.logprobs, whole.logprobs[6:]) < TOLERANCE


def test_an_overflowing_adapter_fails_only_its_own_rollouts(tiny):
    engine = Engine(tiny.source)
    bad = engine.add(ids(30), n=2, version=engine.load(tiny.new_adapter(1, std=1e37)))
    good = engine.add(ids(20), n=2)
    engine.run()
    assert [rollout.error for rollout in bad.rollouts] == [
        "the model's logits are NaN or infinite"
    ] * 2
    assert_true_to(tiny.base, good)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "top_p": 0.8}, {"top_k": 5}])
def test_draws_follow_the_distribution(options):
    count, row = 20_000, torch.full((700,), -30.0)  # not a whole number of blocks
    row[[0, 1, 255, 256, 300, 511, 512, 699]] = torch.linspace(0, 2, 8)
    sampling = SamplingParams(max_tokens=10**6, **options)
    draws = [sampler.Draw(Sample(0, i % 100), sampling, [], i // 100) for i in range(count)]
    seen = Counter(token.token_id for token in sampler.sample(row[None], draws))
    expected = models.distribution(row.double(), [], [], **options).exp() * count
    assert all(expected[token] > 1 for token in seen)
    chi_square = sum((seen[t] - e) ** 2 / e for t, e in enumerate(expected.tolist()) if e > 1)
    assert chi_square < 24  # the 99.9th percentile at 7 degrees of freedom


@pytest.mark.extended
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_an_adapter_on_quantized_weights_is_as_in_qlora(tiny, bits):
    need("bitsandbytes")
    config = BitsAndBytesConfig(
        **{f"load_in_{bits}": True}, bnb_4bit_quant_type="nf4", llm_int8_threshold=0.0
    )
    packed = models.Model(tiny.source)
    packed.load = lambda: AutoModelForCausalLM.from_pretrained(
        tiny.source, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    base, adapted = packed.base.train(), packed.adapter(1).train()  # as a trainer has them
    engine = Engine(tiny.source, quantization=bits)
    for _ in ("loaded", "woken"):
        group = engine.add(ids(20), n=2, version=engine.load(tiny.adapter(1)))
        engine.run()
        for rollout in group.rollouts:
            args = ids(20), rollout.token_ids
            own = gap(rollout.logprobs, models.logprobs(adapted, *args))
            assert own < (TOLERANCE if bits == "4bit" else 0.15)  # 8 bits round the inputs too
            assert own < gap(rollout.logprobs, models.logprobs(base, *args)) / 3
            assert gap(rollout.logprobs, models.logprobs(tiny.adapter(1), *args)) > 10 * TOLERANCE
        engine.backend.load_weights(None)


def test_the_cache_takes_a_share_of_the_free_memory(tiny):
    slots = Engine(tiny.source, cache_share=0.002).backend.stats()["cache_tokens"]
    free = device.free_bytes(torch.device("cpu"))
    assert 0 < free <= psutil.virtual_memory().total
    assert slots * SLOT_GB * 2**30 == pytest.approx(0.002 * free, rel=0.5)


@pytest.mark.parametrize(("family", "kernels"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_steering_moves_only_its_own_rows(tmp_path, family, kernels):
    model = models.Model(models.build(tmp_path, family))
    engine, vector = Engine(model.source, kernels=kernels, max_batch_tokens=9), torch.randn(64)
    plain = engine.add(ids(20))
    steered = engine.add(ids(30, 1), n=2, steering=Steering(0, vector.tolist(), 12))
    engine.run()
    assert_true_to(model.base, plain)
    blocks = model.base.transformer.h if family == "gpt2" else model.base.model.layers
    with decoders.steered(blocks[0], vector, 12):
        assert_true_to(model.base, steered, unlike=model.load())


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("llama", {"kernels": False}), ("qwen2", {}), ("gpt2", {}), ("gemma2", {})],
)
def test_new_weights_are_copied_over_the_old(tmp_path, name, options):
    """In bfloat16 twice, since the kernels then keep them narrow, and then in float32."""
    model = families.unnamed(tmp_path / "first", name)
    engine = Engine(model.source, context=128, **options)
    loaded = engine.backend._model._model
    for seed, dtype in enumerate((torch.bfloat16, torch.bfloat16, torch.float32), 1):
        model.new_retrained(seed).to(dtype).save_pretrained(tmp_path / str(seed))
        engine.backend.load_weights(tmp_path / str(seed))
        group = engine.add(families.ids(40), n=2)
        engine.run()
        saved = type(model.base).from_pretrained(tmp_path / str(seed), dtype=torch.float32)
        assert_true_to(saved, group, unlike=model.base)
    assert engine.backend._model._model is loaded
