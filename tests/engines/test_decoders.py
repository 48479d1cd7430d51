"""The reasoning decoders, through a graph in this process, against their plain definitions."""

import contextlib
import json
import random
from collections import Counter

import openai
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import rollgraph
from deployments.backends.base import Sample, SamplingParams
from deployments.backends.pytorch import entropy, sampler
from deployments.decoders.datasets import read_vectors
from rollgraph import InvalidRequest, Prompt
from tests.support import decoders, hub, memory, models
from tests.support.engines import Engine, assert_ratio_is_1
from tests.support.models import TOLERANCE, gap, ids

QUESTION = [{"role": "user", "content": "What is 7 plus 5?"}]
WIDTH, LAYER = 64, 0
BRIEF = {"min_thinking_tokens": 4, "max_thinking_tokens": 9, "max_tokens": 22}
ONE_PHRASE = {"thought_switch_tokens": ["Wait,"], "temperature": 0}
CONTEXTS = ["Nothing like it was ever said.", "<think>\nLet me see. Hm, 7"]
STEERED = {"decoding": "autothink", "target_layer": LAYER, "prefill": "Let me see. Hm, 7"}


def vector_rows(contexts, width):
    vectors = torch.randn(len(contexts), width, generator=torch.manual_seed(0)).tolist()
    return [
        {
            "pivot_context": c,
            "steering_vector": v,
            "reasoning_pattern": "exploration",
            "prob_delta": -0.9,
        }
        for c, v in zip(contexts, vectors, strict=True)
    ]


@pytest.fixture(scope="module")
def graph(tiny, tmp_path_factory):
    file = tmp_path_factory.mktemp("steering") / "vectors.json"
    file.write_text(json.dumps(vector_rows(CONTEXTS, WIDTH)))
    with memory.deploy(model=tiny.source, dtype="float32", steering_datasets=[str(file)]) as graph:
        yield graph


@pytest.fixture(scope="module")
def real(smol):
    """A graph of SmolLM2, for rules that only a trained model sets off, and its latest version."""
    with memory.deploy(model=smol.source, dtype="float32") as graph:
        graph.client.publish(adapter := smol.new_adapter(1, std=0.005))
        yield graph, adapter


def one(graph, **options):
    [group] = graph.client.generate([QUESTION], **options)
    return group.prompt_token_ids, group.rollouts[0]


def test_cot_decoding(graph, tiny, policy):
    graph.client.publish(adapter := tiny.adapter(1), policy=policy)
    prompt, rollout = one(graph, decoding="cot_decoding", k=3, max_tokens=7, policy=policy)
    tokens, confidence = decoders.cot(adapter, tiny.tokenizer, prompt, 3, 7)
    assert (rollout.token_ids, rollout.top_logprobs) == (tokens, None)
    assert rollout.confidence == pytest.approx(confidence, abs=TOLERANCE)
    assert [span.version for span in rollout.weight_versions] == [1]
    decoders.assert_true(adapter, prompt, rollout)


def test_cot_decoding_adds_up_paths_of_the_same_text(graph):
    options = {"decoding": "cot_decoding", "k": 2, "max_tokens": 2, "logit_bias": {7: 100, 8: 100}}
    summed, best = (one(graph, aggregate_paths=flag, **options)[1] for flag in (True, False))
    assert summed.text == best.text == ""  # both are special tokens
    assert best.confidence < summed.confidence <= 2 * best.confidence


@pytest.mark.extended
def test_entropy_decoding(real, smol):
    graph, adapter = real
    options = {"decoding": "entropy_decoding", "max_tokens": 16, "temperature": 0.7, "top_p": 0.9}
    groups = [graph.client.generate([QUESTION], n=2, seed=0, **options)[0] for _ in "ab"]
    assert [r.token_ids for r in groups[0].rollouts] == [r.token_ids for r in groups[1].rollouts]
    adapter.set_attn_implementation("eager")
    [clarifier], rules = smol.tokenizer.encode(" ..."), set()
    for rollout in groups[1].rollouts:  # its prompt was in the cache
        output = groups[1].prompt_token_ids, rollout.token_ids
        steps = list(decoders.entropy_steps(adapter, *output, clarifier, t=0.7, p=0.9))
        expected = [float(table[token]) for (_, table), token in zip(steps, output[1], strict=True)]
        assert gap(rollout.logprobs, expected) < 5 * TOLERANCE  # five draws
        rules |= {rule for rule, _ in steps}
    assert len(rules) > 1
    assert_ratio_is_1(adapter, groups)


@pytest.mark.parametrize("kernels", [True, False])
def test_attention_statistics_add_up_over_a_prompt_in_chunks(tmp_path, monkeypatch, kernels):
    model = models.Model(models.build(tmp_path, "mistral", sliding_window=50))
    model.base.set_attn_implementation("eager")
    seen, choose = [], entropy.choose
    monkeypatch.setattr(entropy, "choose", lambda *a: seen.append(a[1].statistics()) or choose(*a))
    engine = Engine(model.source, max_batch_tokens=70, kernels=kernels)
    [rollout] = engine.add(ids(150), max_tokens=2, clarifier=5).rollouts
    engine.run()
    tokens = torch.tensor([ids(150) + rollout.token_ids[:1]])
    attention = model.base(tokens, output_attentions=True).attentions[-1][0].detach()
    for got, rows in zip(seen, (attention[:, :150, :150], attention[:, 150:]), strict=True):
        assert got == pytest.approx(decoders.entropy_statistics(rows), abs=1e-3)


@pytest.mark.parametrize(
    ("rule", "peak", "spread", "previous"),
    [(1, 30, 1, 0), (2, 0, 0.1, 0), (2, 0, 0.1, 5), (3, 10, 1, 0), (4, 0, 1.7, 0), (5, 0, 0.7, 0)],
)
def test_each_entropy_rule_draws_as_defined(rule, peak, spread, previous):
    row, count = spread * torch.randn(600, generator=torch.manual_seed(0)), 1000
    row[9] += peak
    attention = entropy.Attention(10, [torch.tensor([[0.5, 1.5]])], 1.0, 40.0)
    sampling = SamplingParams(max_tokens=9, top_k=4, min_p=0.03, clarifier=5)
    draws = [
        sampler.Draw(Sample(0, i), sampling, [previous], 0, None, attention) for i in range(count)
    ]
    tokens = sampler.sample(row[None], draws)
    found, table = decoders.entropy_distribution(
        row.double(), attention.statistics(), previous, 5, k=4
    )
    assert found == rule
    assert (
        gap([t.logprob for t in tokens], table[[t.token_id for t in tokens]].tolist()) < TOLERANCE
    )
    assert {token.forced for token in tokens} == {(rule, previous) == (2, 0)}
    seen = Counter(token.token_id for token in tokens)
    assert max(abs(seen[id] / count - p) for id, p in enumerate(table.exp().tolist())) < 0.06


@pytest.mark.parametrize(
    "options",
    [
        {"prefill": "The sum"},
        {"prefill": "The answer is 12.", "max_thoughts": 1, "logit_bias": {models.EOS: 20}},
        {"prefill": "7 plus 5 is", "end_think_token": " a classic", "min_thinking_tokens": 2},
    ],
    ids=["too long", "ends early", "closes early"],
)
@pytest.mark.extended
def test_thinkdeeper(real, smol, options):
    graph, adapter = real
    options = {**BRIEF, **ONE_PHRASE, **options}
    prompt, rollout = one(graph, decoding="thinkdeeper", **options)
    assert (rollout.token_ids, rollout.forced) == decoders.think(
        adapter, smol.tokenizer, prompt, **options
    )
    assert ("Wait," in rollout.text) == (options["prefill"] != "The sum")
    if "logit_bias" not in options:
        decoders.assert_true(adapter, prompt, rollout)


def test_a_thought_is_the_same_when_continued_and_is_masked_for_a_trainer(graph, tiny):
    options = {"decoding": "thinkdeeper", "seed": 3, "logit_bias": {models.EOS: 12}, **BRIEF}
    [whole] = graph.client.generate([QUESTION], session="thought", **options)
    [rollout] = whole.rollouts
    for cut in (2, 8, 12):
        [part] = graph.client.generate([QUESTION], **{**options, "max_tokens": cut})
        assert part.rollouts[0].token_ids == rollout.token_ids[:cut]
        if part.rollouts[0].finish_reason == "length":
            part.rollouts[0].finish_reason = "abort"
        [rest] = graph.client.continue_rollouts([part], max_tokens=BRIEF["max_tokens"])[0].rollouts
        assert (rest.token_ids, rest.text) == (rollout.token_ids, rollout.text)
    mask = [False] * len(whole.prompt_token_ids) + [not forced for forced in rollout.forced]
    assert rollgraph.to_tensors([whole]).mask[0].tolist() == mask
    assert graph.client.trajectory("thought")[0].mask == mask


@pytest.mark.parametrize(("effort", "most"), [(None, 6), ("medium", 13), ("high", 18)])
def test_reasoning_effort_over_the_chat_route(graph, tiny, effort, most):
    chat = openai.OpenAI(base_url=f"{graph.url}/v1", api_key="none").chat.completions
    extra = {"decoding": "thinkdeeper", "ignore_eos": True, "max_thoughts": 99}
    options = {"model": tiny.source, "messages": QUESTION, "max_tokens": 20, "temperature": 0}
    chunks = list(chat.create(reasoning_effort=effort, stream=True, extra_body=extra, **options))
    forced = [flag for chunk in chunks for flag in chunk.choices[0].forced]
    opening = len(tiny.tokenizer.encode("<think>\n"))
    assert (len(forced), sum(forced[opening : opening + most])) == (20, 0)
    assert forced[opening + most : opening + most + 1] in ([], [True])


def test_confidence_over_the_chat_route(graph, tiny):
    chat = openai.OpenAI(base_url=f"{graph.url}/v1", api_key="none").chat.completions
    extra = {"decoding": "cot_decoding", "k": 2, "num_beams": 1, "length_penalty": 1.0}
    [choice] = chat.create(
        model=tiny.source, messages=QUESTION, max_tokens=4, extra_body=extra
    ).choices
    rollout = one(graph, decoding="cot_decoding", k=2, max_tokens=4)[1]
    assert choice.message.content == rollout.text
    assert choice.message.logprobs["confidence_score"] == pytest.approx(
        rollout.confidence, abs=1e-4
    )


def test_autothink_steers_from_the_first_match_on(graph, tiny):
    options = {**BRIEF, **ONE_PHRASE, "prefill": "Let me see. Hm, 7"}
    options |= {"max_tokens": 24, "logit_bias": {}}
    prompt, plain = one(graph, decoding="autothink", steering_dataset="", **options)
    rollout = one(graph, decoding="autothink", target_layer=LAYER, **options)[1]
    rows, found = vector_rows(CONTEXTS, WIDTH), []

    def steer(history):
        if (
            not found
            and (row := decoders.matching_row(CONTEXTS, tiny.tokenizer, history)) is not None
        ):
            vector = torch.tensor(rows[row]["steering_vector"])
            found.extend(
                [tiny.base.model.layers[LAYER], 2 * 0.9 * vector / vector.norm(), len(history) - 1]
            )
        return decoders.steered(*found) if found else contextlib.nullcontext()

    expected = decoders.think(tiny.base, tiny.tokenizer, prompt, steer=steer, **options)
    assert (rollout.token_ids, rollout.forced) == expected
    with decoders.steered(*found):
        decoders.assert_true(tiny.base, prompt, rollout)
    assert gap(rollout.logprobs[:16], plain.logprobs[:16]) > 5 * TOLERANCE
    # The steered keys must not be found by a request that is not steered.
    [turn] = graph.client.generate([prompt + rollout.token_ids], max_tokens=2)
    models.assert_true_to(tiny.base, turn)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 0}, {"logit_bias": {models.EOS: 11}}],
    ids=["plain", "truncated", "greedy", "curt"],
)
def test_under_steering_the_ratio_is_1_for_a_model_that_is_not_steered(graph, tiny, options):
    limits = {"max_tokens": 45, "min_thinking_tokens": 10, "max_thinking_tokens": 20}
    [group] = graph.client.generate([QUESTION], n=2, seed=0, **STEERED, **limits, **options)
    assert max(map(abs, group.rollouts[0].logprob_offsets)) > 10 * TOLERANCE
    assert_ratio_is_1(tiny.base, [group])


def test_autothink_judges_the_last_question(graph):
    hard = "Explain why and how the proof works, step by step, and compare it with another one."
    chats = [[{"role": "user", "content": hard}], [{"role": "user", "content": hard}, *QUESTION]]
    prompts = [*chats, Prompt(QUESTION, complexity="HIGH")]
    groups = graph.client.generate(prompts, decoding="autothink", target_layer=0, max_tokens=1)
    assert [group.options["complexity"] for group in groups] == ["HIGH", "LOW", "HIGH"]


def test_contexts_are_matched_as_defined(tiny, tmp_path, monkeypatch):
    rng = random.Random(0)

    def words(most):
        return "".join(
            rng.choices([" a", " be", " of", " up"], [6, 2, 1, 1], k=rng.randint(1, most))
        )

    contexts = [words(most) for most in (3, 6, 14, 14, 40, 400)]
    folder = hub.cached(monkeypatch, tmp_path, "datasets", "someone/vectors")
    for split, rows in (("test", ["never read"]), ("train", contexts)):
        parquet.write_table(
            pa.Table.from_pylist(vector_rows(rows, 4)), folder / f"{split}-0.parquet"
        )
    vectors, found = read_vectors("someone/vectors", 4, tiny.tokenizer.encode), Counter()
    for _ in range(400):
        text = rng.choice([words(20), words(3) + rng.choice(contexts).replace(" be", " on")])
        history = tiny.tokenizer.encode(text)
        by_tokens = vectors.by_tokens(history)
        row = vectors.by_text(text) if by_tokens is None else by_tokens
        assert row == decoders.matching_row(contexts, tiny.tokenizer, history)
        found[by_tokens is None, row is None] += 1
    assert len(found) == 3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"steering_vector": "[1, 2]"}, "2 values.*width is 3"),
        ({"steering_vector": [0, 0, 0]}, "zeros"),
        ({"pivot_context": None}, "pivot_context"),
        ({"prob_delta": "much"}, "row 1"),
    ],
)
def test_a_bad_row_of_vectors_is_named(tmp_path, changes, named):
    (tmp_path / "v.jsonl").write_text(json.dumps(vector_rows(["a"], 3)[0] | changes))
    with pytest.raises(ValueError, match=named):
        read_vectors(str(tmp_path / "v.jsonl"), 3, lambda text: [1])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"decoding": "beam"}, "decoding"),
        ({"k": 3}, "k: needs decoding='cot_decoding'"),
        ({"decoding": "cot_decoding", "num_beams": 2}, "num_beams"),
        ({"decoding": "cot_decoding", "on_update": "switch"}, "on_update"),
        ({"decoding": "thinkdeeper", "regex": "a"}, "decoding: cannot go with regex"),
        ({"decoding": "thinkdeeper", **BRIEF, "min_thinking_tokens": 10}, "min_thinking_tokens"),
        ({"decoding": "entropy_decoding", "clarifying_token": "a b c"}, "one token"),
        ({**STEERED, "steering_dataset": "other.json"}, "steering_datasets"),
        ({"decoding": "autothink", "target_layer": 2}, "2 layers"),
    ],
)
def test_mistakes_are_named(graph, options, named):
    with pytest.raises(InvalidRequest, match=named):
        one(graph, **options)
