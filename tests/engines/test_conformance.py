"""What every backend must do. Each is driven directly, with no graph."""

import contextlib
import math
import re

import pytest
import torch

from rollgraph import InvalidRequest, Prompt, to_tensors
from tests.support import decoders, models
from tests.support.engines import (
    ALL,
    SMALL_VLLM,
    Engine,
    Pool,
    assert_ratio_is_1,
    each,
    interrupted,
    log_ratios,
    need,
)
from tests.support.models import CONTEXT, EOS, TOLERANCE, assert_true_to, gap, ids
from weights.adapter import VersionKey

ENDLESS = {"ignore_eos": True, "max_tokens": 2000}


@pytest.fixture(scope="module", params=each(*ALL, "tinygrad"))
def pool(request, tiny, tmp_path_factory):
    name, source = request.param, tiny.source
    if name == "tinygrad":
        need("gguf")
        source = models.as_gguf(source, tmp_path_factory.mktemp("gguf") / "tiny.gguf")
    engine = Engine(source, name, max_sequences=16, **(SMALL_VLLM if name == "vllm" else {}))
    with contextlib.closing(engine.backend):
        yield Pool(engine)


@pytest.fixture(autouse=True)
def the_engine_survives(pool):
    yield
    pool.abort()
    pool.backend.check()


@pytest.fixture
def load(pool):
    """Gives an adapter's version."""
    if not pool.capabilities.takes_weights:
        pytest.skip("it declares that it takes no weights")
    return pool.load


def refused_unless(able, named):
    """What a backend doesn't declare, it must refuse by name."""
    return contextlib.nullcontext() if able else pytest.raises(InvalidRequest, match=named)


OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.6},
    {"temperature": 1.7},
    {"top_k": 2},
    {"top_k": 3000},
    {"top_p": 0.3, "temperature": 0.3},
    {"top_p": 0.9},
    {"min_p": 0.2},
    {"top_k": 40, "top_p": 0.7, "min_p": 0.05, "temperature": 0.8},
    {"logit_bias": {100: 9.0, 200: 8.5, 300: -100.0}},
    {"repetition_penalty": 0.4},
    {"repetition_penalty": 1.5, "temperature": 0, "logit_bias": {100: 12.0}},
    {"presence_penalty": 1.5, "logit_bias": {100: 12.0, 200: 12.0}},
    {"frequency_penalty": 0.7, "logit_bias": {100: 12.0, 200: 12.0}},
    {"min_tokens": 4, "stop_token_ids": [100], "logit_bias": {EOS: 14.0, 100: 14.0}},
]


def assert_follows(tiny, group, options):
    prompt = group.prompt_token_ids
    for rollout in group.rollouts:
        assert rollout.token_ids, rollout
        rows = models.logits(tiny.base, prompt, rollout.token_ids)
        for t, (token, logprob) in enumerate(zip(rollout.token_ids, rollout.logprobs, strict=True)):
            expected = models.distribution(rows[t], prompt, rollout.token_ids[:t], **options)
            assert abs(logprob - expected[token]) < TOLERANCE, options
            assert options.get("temperature") != 0 or token == expected.argmax()
    assert_ratio_is_1(tiny.base, [group])


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(options))
def test_logprobs_are_those_of_the_distribution_sampled_from(pool, tiny, options):
    [group] = pool.generate([ids(12)], n=2, max_tokens=6, seed=0, **options)
    assert group.logprobs_mode == "processed"
    assert_follows(tiny, group, options)


def test_all_options_and_lengths_share_a_batch(pool, tiny):
    prompts = [Prompt(ids(3 + i, i), **options) for i, options in enumerate(OPTIONS)]
    for group, options in zip(pool.generate(prompts, max_tokens=6, seed=0), OPTIONS, strict=True):
        assert_follows(tiny, group, options)


@pytest.mark.parametrize(("mode", "temperature"), [("raw", 1.0), ("temperature", 0.5)])
def test_other_logprob_modes_leave_the_draw_alone(pool, tiny, mode, temperature):
    options = {"temperature": 0.5, "top_k": 5, "logit_bias": {100: 3.0}, "max_tokens": 6, "seed": 3}
    with refused_unless(mode in pool.capabilities.logprobs_modes, "logprobs_mode"):
        [group] = pool.generate([ids(8)], logprobs_mode=mode, **options)
        assert group.logprobs_mode == mode
        assert group.rollouts[0].token_ids == pool.one(ids(8), **options).token_ids
        assert_true_to(tiny.base, group, temperature)
        assert_ratio_is_1(tiny.base, [group])
    # Where the modes give the same numbers, every backend has them all.
    [group] = pool.generate([ids(8)], logprobs_mode=mode, temperature=temperature, max_tokens=3)
    assert_true_to(tiny.base, group, temperature)
    assert_ratio_is_1(tiny.base, [group])


def test_raw_logprobs_at_another_temperature_give_a_ratio_of_1(pool, tiny):
    with refused_unless("raw" in pool.capabilities.logprobs_modes, "logprobs_mode"):
        groups = pool.generate([ids(8)], logprobs_mode="raw", temperature=0.5, max_tokens=4)
        assert_ratio_is_1(tiny.base, groups)


def test_the_ratio_is_that_of_other_weights_at_the_temperature(pool, tiny):
    [group] = pool.generate([ids(8)], temperature=0.8, top_p=0.9, max_tokens=6, seed=0)
    args = ids(8), group.rollouts[0].token_ids, 0.8
    new, old = (torch.tensor(models.logprobs(m, *args)) for m in (tiny.adapter(1), tiny.base))
    assert (new - old).abs().max() > 10 * TOLERANCE
    assert (log_ratios(tiny.adapter(1), [group]) - (new - old)).abs().max() < TOLERANCE


def test_a_token_that_had_no_alternative_has_no_gradient(pool, tiny):
    prompts = [
        Prompt(ids(6), regex="[0-9]"),
        Prompt(ids(6), top_k=1),
        Prompt(ids(6), temperature=0),
    ]
    batch = to_tensors(pool.generate(prompts, max_tokens=2))
    logits = tiny.base(batch.input_ids).logits.detach().requires_grad_()
    batch.log_ratio(logits).sum().backward()
    assert batch.mask[:, 6:].all()
    moved = logits.grad[:, 5:7].abs().sum(-1) > 0
    assert moved.tolist() == [[True, False], [False, False], [True, True]]


def test_top_logprobs(pool, tiny):
    rollout = pool.one(ids(8), top_logprobs=20, temperature=0.7, max_tokens=3, ignore_eos=True)
    top = (models.logits(tiny.base, ids(8), rollout.token_ids) / 0.7).log_softmax(-1).topk(20)
    assert [row[:3] for row in rollout.top_token_ids] == top.indices[:, :3].tolist()
    assert max(map(gap, rollout.top_logprobs, top.values.tolist())) < TOLERANCE
    rows = models.logits(tiny.base, ids(8), rollout.token_ids)
    ranks = [int((row > row[t]).sum()) + 1 for row, t in zip(rows, rollout.token_ids, strict=True)]
    assert gap(rollout.ranks, ranks) <= 1  # rounding may swap two neighbours
    truncated = pool.one(ids(8), top_logprobs=5, top_k=2, max_tokens=3)
    places = zip(truncated.top_token_ids, truncated.token_ids, strict=True)
    assert truncated.ranks == [row.index(token) + 1 for row, token in places]
    for row in truncated.top_logprobs:
        assert (len(row), sum(map(math.exp, row))) == (2, pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize("options", [{"top_k": 9, "top_p": 0.8}, {"min_p": 0.3}])
def test_a_sampling_mask_is_the_support_of_the_draw(pool, tiny, options):
    with refused_unless("top_k" in options or not pool.capabilities.max_mask_top_k, "top_k"):
        rollout = pool.one(ids(8), sampling_mask=True, max_tokens=4, seed=0, **options)
        rows = models.logits(tiny.base, ids(8), rollout.token_ids)
        tables = [models.distribution(row, [], [], **options) for row in rows]
        assert rollout.sampling_mask == [t.isfinite().nonzero()[:, 0].tolist() for t in tables]


def test_a_wide_mask_beside_rollouts_that_have_none(pool, tiny):
    masked = Prompt(ids(8), sampling_mask=True, top_k=512)
    prompts = [Prompt(ids(7)), masked, Prompt(ids(6), temperature=0)]
    free, wide, greedy = (g.rollouts[0] for g in pool.generate(prompts, max_tokens=3, seed=0))
    assert not free.sampling_mask and not greedy.sampling_mask
    rows = models.logits(tiny.base, ids(8), wide.token_ids)
    for row, mask in zip(rows, wide.sampling_mask, strict=True):
        assert len(mask) == 512
        assert row[mask].min() > row.topk(512).values[-1] - TOLERANCE


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    ({"json_schema": SCHEMA}, r'\{"ok": (true|false), "n": \d\}'),
    ({"regex": r"[a-c]{2}/\d é"}, r"[a-c]{2}/\d é"),
    ({"choice": ['say "a"', "東京 🙂"]}, 'say "a"|東京 🙂'),
    ({"grammar": 'root ::= "x" [0-1]'}, "x[01]"),
    ({}, "(?s).+"),
]


def test_constraints_hold_beside_each_other_and_free_rollouts(pool, tiny):
    prompts = [Prompt(ids(6), **options) for options, _ in CONSTRAINTS]
    groups = pool.generate(prompts, n=2, max_tokens=24, seed=0)
    for group, (options, pattern) in zip(groups, CONSTRAINTS, strict=True):
        for rollout in group.rollouts:
            assert re.fullmatch(pattern, rollout.text), rollout
            assert rollout.finish_reason == ("stop" if options else "length")
    assert_ratio_is_1(tiny.base, groups)


def test_constrained_logprobs_are_over_the_allowed_tokens(pool, tiny):
    digits = tiny.tokenizer.convert_tokens_to_ids(list("0123456789"))
    rollout = pool.one(ids(6), regex="[0-9]{3}", temperature=0.7)
    *output, end = rollout.token_ids
    tables = (models.logits(tiny.base, ids(6), output)[:, digits] / 0.7).log_softmax(-1)
    expected = [float(table[digits.index(t)]) for table, t in zip(tables, output, strict=True)]
    assert (end, gap(rollout.logprobs, [*expected, 0]) < TOLERANCE) == (EOS, True)
    with refused_unless("raw" in pool.capabilities.logprobs_modes, "logprobs_mode"):
        [group] = pool.generate([ids(6)], regex="[0-9]{3}", logprobs_mode="raw")
        assert_true_to(tiny.base, group)
        assert_ratio_is_1(tiny.base, [group])


def test_a_constraint_holds_across_a_continuation(pool):
    options = {"regex": "[0-9]{3}-[0-9]{3}", "seed": 0}
    [group] = pool.generate([ids(6)], max_tokens=4, **options)
    group.rollouts[0].finish_reason = "abort"
    with refused_unless(pool.capabilities.continues_constraints, "regex"):
        [whole] = pool.continue_rollouts([group], max_tokens=20)
        assert whole.rollouts[0].token_ids == pool.one(ids(6), **options).token_ids


def test_stop_strings_min_tokens_and_penalties_hold_across_the_seam(pool, tiny):
    def same_when_interrupted(count, **options):
        [whole] = pool.generate([ids(6)], temperature=0, max_tokens=10, **options)
        [again] = pool.continue_rollouts([interrupted(whole, count)])
        a, b = whole.rollouts[0], again.rollouts[0]
        assert (a.token_ids, a.text, a.stop_reason) == (b.token_ids, b.text, b.stop_reason)
        assert gap(a.logprobs, b.logprobs) < TOLERANCE
        assert_ratio_is_1(tiny.base, [again])
        return a

    free = same_when_interrupted(6)
    seam = len(tiny.tokenizer.decode(free.token_ids[:5]))
    assert len(same_when_interrupted(5, stop=free.text[seam - 3 : seam + 1]).token_ids) == 6
    assert len(same_when_interrupted(3, min_tokens=5, logit_bias={EOS: 100}).token_ids) == 6
    same_when_interrupted(2, repetition_penalty=1.3, logit_bias={100: 14})
    with refused_unless(
        pool.capabilities.continues_penalties, "frequency_penalty across a continuation"
    ):
        same_when_interrupted(2, frequency_penalty=2, logit_bias={100: 14})


def test_a_continuation_does_not_replay_its_noise(pool):
    flat = {"temperature": 2, "logit_bias": dict.fromkeys(range(100, 1100), 100), "seed": 0}
    [whole] = pool.generate([ids(6)], max_tokens=16, **flat)
    [again] = pool.continue_rollouts([interrupted(whole, 8)])
    tokens = again.rollouts[0].token_ids
    assert sum(a == b for a, b in zip(tokens[:8], tokens[8:], strict=True)) < 2
    assert pool.name == "vllm" or tokens == whole.rollouts[0].token_ids


@pytest.mark.parametrize("order", [1, -1], ids=["plain first", "plain last"])
def test_the_ratio_is_1_when_a_continuation_samples_another_way(pool, tiny, order):
    first, then = [{"temperature": 1, "top_p": 1}, {"temperature": 0.7, "top_p": 0.5}][::order]
    [group] = pool.generate([ids(6)], max_tokens=3, ignore_eos=True, **first)
    groups = pool.continue_rollouts([interrupted(group, 3)], max_tokens=6, **then)
    assert len(groups[0].rollouts[0].token_ids) == 6
    assert_ratio_is_1(tiny.base, groups)


def test_work_that_is_cut_goes_on_under_another_version(pool, load, tiny):
    first, second = load(tiny.adapter(1)), load(tiny.adapter(2))
    [cut] = pool.start([ids(5)], n=2, version=first, top_logprobs=2, **ENDLESS)
    while min(len(rollout.token_ids) for rollout in cut.rollouts) < 3:
        pool.step()
    pool.abort()
    assert_true_to(tiny.adapter(1), cut, unlike=tiny.base)
    budget = max(len(rollout.token_ids) for rollout in cut.rollouts) + 4
    [whole] = pool.continue_rollouts([cut], version=second, max_tokens=budget)
    for before, after in zip(cut.rollouts, whole.rollouts, strict=True):
        seam = len(before.token_ids)
        assert (after.token_ids[:seam], after.finish_reason) == (before.token_ids, "length")
        assert len(after.token_ids) == len(after.top_logprobs) == budget
        assert after.text == tiny.tokenizer.decode(after.token_ids, skip_special_tokens=True)
        known, rest = ids(5) + before.token_ids, after.token_ids[seam:]
        expected = before.logprobs + models.logprobs(tiny.adapter(2), known, rest)
        assert gap(after.logprobs, expected) < TOLERANCE


def test_a_salt_or_a_reset_keeps_a_cached_prefix_from_use(pool):
    def hits(**options):
        before = pool.backend.stats()["cached_tokens"]
        pool.one(ids(70, 77), max_tokens=2, **options)
        return pool.backend.stats()["cached_tokens"] > before

    assert [hits(), hits(), hits(cache_salt="a"), hits(cache_salt="a")] == [False, True] * 2
    assert pool.backend.reset_prefix_cache()
    assert not hits(cache_salt="a")


def test_how_a_rollout_ends(pool):
    eos = pool.one(ids(4), logit_bias={EOS: 100})
    assert (eos.token_ids, eos.text, eos.finish_reason, eos.stop_reason) == ([EOS], "", "stop", EOS)
    options = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 2}
    ignored = pool.one(ids(4), **options)
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([EOS] * 2, "", "length")
    assert pool.one(ids(4), skip_special_tokens=False, **options).text == "<|im_end|>" * 2
    own = pool.one(
        ids(4), logit_bias={500: 100}, stop_token_ids=[500], ignore_eos=True, min_tokens=2
    )
    assert (own.token_ids[2:], own.finish_reason, own.stop_reason) == ([500], "stop", 500)
    for options in ({}, {"max_tokens": 50}):
        full = pool.one(ids(CONTEXT - 3), ignore_eos=True, **options)
        assert (len(full.token_ids), full.finish_reason) == (3, "length")


def test_a_stop_string_may_span_tokens(pool, tiny):
    options = {"temperature": 0, "max_tokens": 10}
    free = pool.one(ids(6), **options)
    seam = len(tiny.tokenizer.decode(free.token_ids[:5]))
    stop = free.text[seam - 3 : seam + 1]
    assert free.text.index(stop) == seam - 3
    stopped = pool.one(ids(6), stop=["never said", stop], **options)
    assert (stopped.text, stopped.token_ids) == (free.text[: seam - 3], free.token_ids[:6])
    assert (stopped.finish_reason, stopped.stop_reason, len(stopped.logprobs)) == ("stop", stop, 6)
    assert pool.one(ids(6), stop=stop, min_tokens=6, **options).text == free.text


def test_tokens_stay_tokens(pool, tiny):
    odd = [*tiny.tokenizer.encode("h"), *tiny.tokenizer.encode("ell"), *tiny.tokenizer.encode("o")]
    assert odd != tiny.tokenizer.encode("hello")
    [first] = pool.generate([odd], max_tokens=6)
    history = odd + first.rollouts[0].token_ids + odd
    [second] = pool.generate([history], max_tokens=6)
    assert (first.prompt_token_ids, second.prompt_token_ids) == (odd, history)
    [rollout] = second.rollouts
    assert rollout.text == tiny.tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
    assert_true_to(tiny.base, second)


def test_seeds_differ_and_repeat(pool, monkeypatch):
    monkeypatch.setattr(pool, "repeatable", False)

    def draw(seed):
        [group] = pool.generate([ids(5)], n=4, max_tokens=6, seed=seed)
        return [tuple(rollout.token_ids) for rollout in group.rollouts]

    samples = [draw(seed) for seed in (0, 1, 2, None, None)]
    assert len({sample for group in samples for sample in group}) == 20
    assert [draw(seed) for seed in (0, 1, 2)] == samples[:3]


def test_a_new_version_reads_no_old_prefix_cache(pool, load, tiny):
    for seed in (1, 2):
        [group] = pool.generate([ids(80)], n=2, max_tokens=4, version=load(tiny.adapter(seed)))
        assert_true_to(tiny.adapter(seed), group, unlike=tiny.base)


def test_base_and_adapters_share_a_batch(pool, load, tiny):
    patterned = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True}
    partial = tiny.new_adapter(5, target_modules=["k_proj", "up_proj"], std=0.2, **patterned)
    weights = [tiny.base, tiny.adapter(1), partial]
    versions = [0, *map(load, weights[1:])]
    prompts = [Prompt(ids(40), version=versions[i % 3]) for i in range(6)]
    for i, group in enumerate(pool.generate(prompts, n=2, max_tokens=6)):
        assert_true_to(weights[i % 3], group, unlike=weights[(i + 1) % 3])
    for i, group in enumerate(pool.generate(prompts, max_tokens=3, temperature=0.7, top_p=0.9)):
        assert_ratio_is_1(weights[i % 3], [group])


def test_scoring(pool, tiny):
    weights = {0: tiny.base}
    if pool.capabilities.takes_weights:
        weights[pool.load(tiny.adapter(1))] = tiny.adapter(1)
    sequences, starts = [ids(70), ids(70), ids(9, 1), ids(2)], [40, 1, 6, 1]
    for version, model in weights.items():
        pool.one(ids(70), max_tokens=1, version=version)  # A cached prefix has no logits to give.
        scores = pool.score(sequences, start=starts, version=version, top_logprobs=3)
        for sequence, start, score in zip(sequences, starts, scores, strict=True):
            prompt, rest = sequence[:start], sequence[start:]
            assert gap(score.logprobs, models.logprobs(model, prompt, rest)) < TOLERANCE
            top = models.logits(model, prompt, rest).log_softmax(-1).topk(3)
            assert [row[0] for row in score.top_token_ids] == top.indices[:, 0].tolist()
            thirds = [row[2] for row in score.top_logprobs]
            assert gap(thirds, top.values[:, 2].tolist()) < TOLERANCE
    assert pool.score([ids(5)], start=5)[0].logprobs == []


def test_scoring_the_whole_context(pool, tiny):
    head, tail = ids(CONTEXT - 4), ids(4)
    with refused_unless(pool.capabilities.scores_whole_context, "max_model_len"):
        [score] = pool.score([head + tail], start=len(head))
        assert gap(score.logprobs, models.logprobs(tiny.base, head, tail)) < TOLERANCE


def test_scoring_at_a_temperature(pool, tiny):
    with refused_unless(pool.capabilities.scores_at_temperature, "temperature"):
        [score] = pool.score([ids(9)], temperature=0.6)
        expected = models.logprobs(tiny.base, ids(9)[:1], ids(9)[1:], 0.6)
        assert gap(score.logprobs, expected) < TOLERANCE


def test_more_versions_at_once_than_a_batch_takes(pool, load, tiny):
    prompts = [Prompt(ids(9), version=load(tiny.adapter(seed))) for seed in range(1, 7)]
    for seed, group in enumerate(pool.generate(prompts, max_tokens=4), 1):
        assert_true_to(tiny.adapter(seed), group)


def test_aborting_running_and_queued_work_then_unloading(pool, tiny):
    version = pool.load(tiny.adapter(1)) if pool.capabilities.takes_weights else 0
    groups = pool.start([ids(5, i) for i in range(8)], n=4, version=version, **ENDLESS)
    while not groups[0].rollouts[0].token_ids:
        pool.step()
    pool.abort()
    assert not groups[-1].rollouts[-1].token_ids
    if version:
        pool.backend.unload_adapter(VersionKey("default", version))
    assert_true_to(tiny.base, pool.generate([ids(5)], max_tokens=3)[0])
    assert not pool.backend.stats().get("cache_tokens_used")


def test_cot_decoding(pool, tiny):
    rollout = pool.one(ids(8), decoding="cot_decoding", k=3, max_tokens=5, top_logprobs=1)
    tokens, confidence = decoders.cot(tiny.base, tiny.tokenizer, ids(8), 3, 5)
    assert (rollout.token_ids, rollout.forced) == (tokens, [True] + [False] * 4)
    assert rollout.confidence == pytest.approx(confidence, abs=TOLERANCE)
    assert rollout.top_token_ids == [[token] for token in tokens]
    decoders.assert_true(tiny.base, ids(8), rollout)


@pytest.mark.parametrize("decoding", ["thinkdeeper", "autothink"])
@pytest.mark.parametrize("bias", [{}, {EOS: 100}], ids=["endless", "curt"])
def test_thinking_budgets(pool, tiny, decoding, bias):
    limits = {"min_thinking_tokens": 3, "max_thinking_tokens": 5, "max_tokens": 16}
    options = {"thought_switch_tokens": ["Wait,"], "logit_bias": bias, **limits}
    rollout = pool.one(ids(8), decoding=decoding, temperature=0, **options)
    expected = decoders.think(tiny.base, tiny.tokenizer, ids(8), **options)
    assert (rollout.token_ids, rollout.forced) == expected
    assert rollout.text.startswith("<think>\n") and "</think>" in rollout.text


@pytest.mark.parametrize(
    "options",
    [
        {"decoding": "cot_decoding", "k": 2},
        {"decoding": "cot_decoding", "k": 2, "temperature": 0.7, "top_p": 0.9},
        {"decoding": "thinkdeeper", "max_thinking_tokens": 3, "temperature": 0.7, "top_k": 9},
        {"decoding": "autothink", "max_thinking_tokens": 3, "repetition_penalty": 0.5},
    ],
    ids=lambda options: ",".join(map(str, options.values())),
)
def test_the_ratio_is_1_under_a_decoder(pool, tiny, options):
    assert_ratio_is_1(tiny.base, pool.generate([ids(8)], max_tokens=12, **options))


def test_entropy_decoding_needs_attention(pool, tiny):
    with refused_unless(pool.capabilities.watches_attention, "entropy_decoding"):
        [group] = pool.generate([ids(8)], decoding="entropy_decoding", max_tokens=4, seed=0)
        assert group.rollouts[0].forced == [False] * 4
        assert len(set(group.rollouts[0].temperatures)) > 1
        assert_ratio_is_1(tiny.base, [group])
