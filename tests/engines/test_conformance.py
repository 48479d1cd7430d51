"""What every backend must do, through a running graph."""

import contextlib
import math
import re
from functools import partial

import httpx
import pytest

from deployments.backends import BACKENDS
from rollgraph import InvalidRequest, Prompt
from tests.support import decoders, models
from tests.support.engines import ALL
from tests.support.graphs import ENDLESS, eventually
from tests.support.models import CONTEXT, EOS, TOLERANCE, assert_true_to, gap, ids


class Pool:
    def __init__(self, graph, name):
        self.name, self.graph, self.client = name, graph, graph.client
        self.abilities = BACKENDS[name]().abilities("processed", gpus=0)
        self.generate = partial(graph.client.generate, pool=name)
        self.score = partial(graph.client.score, pool=name)

    def one(self, prompt, **options):
        return self.generate([prompt], **options)[0].rollouts[0]


@pytest.fixture(params=ALL)
def pool(request, mixed):
    [before] = mixed.replicas(request.param)
    yield Pool(mixed, request.param)
    # Failover would hide an engine that the test killed.
    assert [replica["id"] for replica in mixed.replicas(request.param)] == [before["id"]]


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
    with refused_unless(mode in pool.abilities.logprobs_modes, "logprobs_mode"):
        [group] = pool.generate([ids(8)], logprobs_mode=mode, **options)
        assert group.logprobs_mode == mode
        assert group.rollouts[0].token_ids == pool.one(ids(8), **options).token_ids
        assert_true_to(tiny.base, group, temperature)
    # Where the modes give the same numbers, every backend has them all.
    [group] = pool.generate([ids(8)], logprobs_mode=mode, temperature=temperature, max_tokens=3)
    assert_true_to(tiny.base, group, temperature)


def test_top_logprobs(pool, tiny):
    rollout = pool.one(ids(8), top_logprobs=20, temperature=0.7, max_tokens=3, ignore_eos=True)
    top = (models.logits(tiny.base, ids(8), rollout.token_ids) / 0.7).log_softmax(-1).topk(20)
    assert [row[:3] for row in rollout.top_token_ids] == top.indices[:, :3].tolist()
    assert max(map(gap, rollout.top_logprobs, top.values.tolist())) < TOLERANCE
    rows = models.logits(tiny.base, ids(8), rollout.token_ids)
    ranks = [int((row > row[t]).sum()) + 1 for row, t in zip(rows, rollout.token_ids, strict=True)]
    assert gap(rollout.ranks, ranks) <= 1  # rounding may swap two neighbours
    truncated = pool.one(ids(8), top_logprobs=5, top_k=2, max_tokens=3)
    for row in truncated.top_logprobs:
        assert (len(row), sum(map(math.exp, row))) == (2, pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize("options", [{"top_k": 9, "top_p": 0.8}, {"min_p": 0.3}])
def test_a_sampling_mask_is_the_support_of_the_draw(pool, tiny, options):
    with refused_unless("top_k" in options or not pool.abilities.max_mask_top_k, "top_k"):
        rollout = pool.one(ids(8), sampling_mask=True, max_tokens=4, seed=0, **options)
        rows = models.logits(tiny.base, ids(8), rollout.token_ids)
        tables = [models.distribution(row, [], [], **options) for row in rows]
        assert rollout.sampling_mask == [t.isfinite().nonzero()[:, 0].tolist() for t in tables]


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


def test_constraints_hold_beside_each_other_and_free_rollouts(pool):
    prompts = [Prompt(ids(6), **options) for options, _ in CONSTRAINTS]
    groups = pool.generate(prompts, n=2, max_tokens=24, seed=0)
    for group, (options, pattern) in zip(groups, CONSTRAINTS, strict=True):
        for rollout in group.rollouts:
            assert re.fullmatch(pattern, rollout.text), rollout
            assert rollout.finish_reason == ("stop" if options else "length")


def test_constrained_logprobs_are_over_the_allowed_tokens(pool, tiny):
    digits = tiny.tokenizer.convert_tokens_to_ids(list("0123456789"))
    rollout = pool.one(ids(6), regex="[0-9]{3}", temperature=0.7)
    *output, end = rollout.token_ids
    tables = (models.logits(tiny.base, ids(6), output)[:, digits] / 0.7).log_softmax(-1)
    expected = [float(table[digits.index(t)]) for table, t in zip(tables, output, strict=True)]
    assert (end, gap(rollout.logprobs, [*expected, 0]) < TOLERANCE) == (EOS, True)
    with refused_unless("raw" in pool.abilities.logprobs_modes, "logprobs_mode"):
        [group] = pool.generate([ids(6)], regex="[0-9]{3}", logprobs_mode="raw")
        assert_true_to(tiny.base, group)


def test_a_constraint_holds_across_a_continuation(pool):
    options = {"regex": "[0-9]{3}-[0-9]{3}", "seed": 0}
    [group] = pool.generate([ids(6)], max_tokens=4, **options)
    group.rollouts[0].finish_reason = "abort"
    with refused_unless(pool.abilities.continues_constraints, "regex"):
        [whole] = pool.client.continue_rollouts([group], max_tokens=20)
        assert whole.rollouts[0].token_ids == pool.one(ids(6), **options).token_ids


def test_a_salt_or_a_reset_keeps_a_cached_prefix_from_use(pool):
    mixed = pool.graph

    def hits(**options):
        before = mixed.replicas(pool.name)[0]["stats"]["cached_tokens"]
        pool.one(ids(70, 77), max_tokens=2, **options)
        eventually(mixed.is_idle)
        return mixed.replicas(pool.name)[0]["stats"]["cached_tokens"] > before

    assert [hits(), hits(), hits(cache_salt="a"), hits(cache_salt="a")] == [False, True] * 2
    assert httpx.post(f"{mixed.url}/reset_prefix_cache", timeout=60).json() == {"success": True}
    assert not hits()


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


def test_seeds_differ_and_repeat(pool):
    def draw(seed):
        [group] = pool.generate([ids(5)], n=4, max_tokens=6, seed=seed)
        return [tuple(rollout.token_ids) for rollout in group.rollouts]

    samples = [draw(seed) for seed in (0, 1, 2, None, None)]
    assert len({sample for group in samples for sample in group}) == 20
    assert [draw(seed) for seed in (0, 1, 2)] == samples[:3]


def test_each_publish_is_read_at_once_with_no_old_prefix_cache(pool, tiny, policy):
    for seed in (1, 2):
        version = pool.client.publish(tiny.adapter(seed), policy=policy)
        [group] = pool.generate([ids(80)], n=2, max_tokens=4, policy=policy)
        assert {s.version for r in group.rollouts for s in r.weight_versions} == {version}
        assert_true_to(tiny.adapter(seed), group, unlike=tiny.base)


def test_base_and_adapters_share_a_batch(pool, tiny, policy):
    patterned = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True}
    partial = tiny.new_adapter(5, target_modules=["k_proj", "up_proj"], std=0.2, **patterned)
    weights = [tiny.base, tiny.adapter(1), partial]
    for adapter in weights[1:]:
        pool.client.publish(adapter, policy=policy)
    prompts = [Prompt(ids(40), version=i % 3) for i in range(6)]
    for i, group in enumerate(pool.generate(prompts, n=2, max_tokens=6, policy=policy)):
        assert_true_to(weights[i % 3], group, unlike=weights[(i + 1) % 3])


def test_scoring(pool, tiny, policy):
    pool.client.publish(tiny.adapter(1), policy=policy)
    pool.generate([ids(70)], max_tokens=1, policy=policy)  # a cached prefix has no logits to give
    sequences, starts = [ids(70), ids(9, 1), ids(2), ids(5)], [1, 6, 1, 5]
    for version, model in [(None, tiny.adapter(1)), (0, tiny.base)]:
        scores = pool.score(sequences, start=starts, version=version, policy=policy, top_logprobs=3)
        for sequence, start, score in zip(sequences, starts, scores, strict=True):
            prompt, rest = sequence[:start], sequence[start:]
            assert score.version == (1 if version is None else 0)
            assert gap(score.logprobs, models.logprobs(model, prompt, rest)) < TOLERANCE
            top = models.logits(model, prompt, rest).log_softmax(-1).topk(3)
            assert [row[0] for row in score.top_token_ids] == top.indices[:, 0].tolist()
            assert (
                gap([row[2] for row in score.top_logprobs], top.values[:, 2].tolist()) < TOLERANCE
            )


def test_scoring_the_whole_context(pool, tiny):
    head, tail = ids(CONTEXT - 4), ids(4)
    with refused_unless(pool.abilities.scores_whole_context, "max_model_len"):
        [score] = pool.score([head + tail], start=len(head))
        assert gap(score.logprobs, models.logprobs(tiny.base, head, tail)) < TOLERANCE


def test_scoring_at_a_temperature(pool, tiny):
    with refused_unless(pool.abilities.scores_at_temperature, "temperature"):
        [score] = pool.score([ids(9)], temperature=0.6)
        expected = models.logprobs(tiny.base, ids(9)[:1], ids(9)[1:], 0.6)
        assert gap(score.logprobs, expected) < TOLERANCE


def test_more_versions_at_once_than_the_engine_keeps(pool, tiny, policy):
    for seed in range(1, 7):
        pool.client.publish(tiny.adapter(seed), policy=policy)
    prompts = [Prompt(ids(9), version=version) for version in range(1, 7)]
    for seed, group in enumerate(pool.generate(prompts, max_tokens=4, policy=policy), 1):
        assert_true_to(tiny.adapter(seed), group)


def test_aborting_running_and_queued_work_then_unloading(pool, mixed, tiny, policy, accepted):
    pool.client.publish(tiny.adapter(1), policy=policy)
    options = {"n": 4, "pool": pool.name, "policy": policy, **ENDLESS}
    futures = [pool.client.submit(ids(5, i), **options) for i in range(8)]
    eventually(lambda: len(accepted) == 8 and mixed.running())
    pool.client.delete_policy(policy)
    for future in reversed(futures):
        for rollout in future.abort().rollouts:
            assert (rollout.finish_reason, len(rollout.logprobs)) == (
                "abort",
                len(rollout.token_ids),
            )
    eventually(lambda: f"{policy}@1" not in mixed.replicas(pool.name)[0]["versions"])
    assert_true_to(tiny.base, pool.generate([ids(5)], max_tokens=3)[0])
    eventually(mixed.is_idle)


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


def test_entropy_decoding_needs_attention(pool):
    with refused_unless(pool.abilities.watches_attention, "entropy_decoding"):
        assert pool.one(ids(8), decoding="entropy_decoding", max_tokens=2).forced == [False] * 2
