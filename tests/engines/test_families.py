"""Every family that the docs name, on every backend. The docs' table says what must come out."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from deployments.backends import proof
from tests.support import families
from tests.support.engines import ALL, SMALL_VLLM, Engine, each
from tests.support.families import ids
from tests.support.models import (
    TOLERANCE,
    assert_sampled_from,
    assert_true_to,
    gap,
    logits,
    logprobs,
)
from weights.adapter import VersionKey
from weights.model.info import SetupError

PAGE = Path(__file__).parents[2] / "docs/guides/models.md"
OPTIONS = {"torch": {"max_batch_tokens": 24}, "vllm": SMALL_VLLM, "mlx": {"prefill_step_size": 24}}


@functools.cache
def table():
    """The cells of the docs' table, by family and backend, without their footnote marks."""
    section = PAGE.read_text().partition("## Families")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return {
        (row[0].strip(" `"), backend): cell.split()[0]
        for row in rows[1:]
        for backend, cell in zip(ALL, row[-len(ALL) :], strict=True)
    }


def test_the_table_has_every_family():
    assert set(table()) == {(name, backend) for name in families.FAMILIES for backend in ALL}
    assert set(table().values()) <= {"yes", "no"}


@pytest.mark.parametrize("name", families.FAMILIES)
@pytest.mark.parametrize("backend", each(*ALL))
def test_a_family_is_served_as_the_table_says(family, tmp_path, backend, name):
    model = for_vllm(name, tmp_path / "base") if backend == "vllm" else family(name)
    if table()[name, backend] == "no":
        with pytest.raises(SetupError, match=f"{backend} backend cannot serve this {name}.*torch"):
            started(model, backend)
        return
    engine = started(model, backend)
    try:
        adapter = widest_adapter(engine, model)
        version = check_adapter_beside_base(engine, model, adapter)
        check_later_turns(engine, adapter, version)
        check_no_adapter(engine, model)
        if (backend, name) == ("vllm", "deepseek_v3"):
            with pytest.raises(proof.Unapplied, match="kv_b_proj"):
                engine.load(model.new_adapter(2, target_modules=["kv_b_proj", "o_proj"]))
        if name == "gemma4":
            check_marks_of_media(engine, adapter, version)
        if name in families.MIXTURES and engine.capabilities.returns_routed_experts:
            check_routing(engine, adapter, version)
        check_full_weights(engine, model, tmp_path)
    finally:
        engine.backend.close()


def started(model, backend):
    engine = Engine(model.source, backend, max_sequences=8, context=256, **OPTIONS[backend])
    proof.start(lambda spec: engine.backend, engine.spec, backend, exact=True)
    return engine


def for_vllm(name, folder):
    """Two of the tiny models need a change to be like the real ones, where vLLM can tell."""
    if name == "deepseek_v3":  # Its kernel for the CPU has only these sizes.
        return families.build(folder, name, kv_lora_rank=512, qk_rope_head_dim=64)
    model = families.build(folder, name)
    if name == "gemma4":  # vLLM would ban these in the model itself.
        config = json.loads((folder / "generation_config.json").read_text())
        config["suppress_tokens"] = [families.IMAGE, families.VIDEO]
        (folder / "generation_config.json").write_text(json.dumps(config))
    return model


def widest_adapter(engine, model):
    """On all linear layers. On vLLM, it changes none of those that the docs' notes name."""
    if engine.name != "vllm":
        return model.adapter(1)
    adapter = model.new_adapter(1)
    for name, parameter in adapter.named_parameters():
        if (".experts." in name or ".kv_b_proj." in name) and "lora_B" in name:
            parameter.data.zero_()
    return adapter


def check_marks_of_media(engine, adapter, version):
    """Sampled, in a prompt or scored, they are read as transformers reads them."""
    sequence = [*ids(9), families.IMAGE, *ids(5, 1), families.VIDEO, *ids(5, 2)]
    bias = {families.IMAGE: 4.0, families.VIDEO: 4.0}
    group = engine.add(sequence, n=4, version=version, logit_bias=bias, max_tokens=16)
    scored = engine.score(sequence, version)
    engine.run()
    assert gap(scored.logprobs, logprobs(adapter, sequence[:1], sequence[1:])) < TOLERANCE
    assert bias.keys() <= {token for one in group.rollouts for token in one.token_ids[:-1]}
    for rollout in group.rollouts:
        rows = logits(adapter, sequence, rollout.token_ids).clone()
        rows[:, list(bias)] += 4.0
        expected = rows.log_softmax(-1)[range(len(rows)), rollout.token_ids]
        assert gap(rollout.logprobs, expected.tolist()) < TOLERANCE


def check_adapter_beside_base(engine, model, adapter):
    sequence = ids(40, 2)
    version = engine.load(adapter)
    base = engine.add(ids(37), n=3, max_tokens=12)
    adapted = engine.add(ids(50, 1), n=3, version=version, temperature=0.7, max_tokens=12)
    scored = engine.score(sequence, version, start=3)
    engine.run()
    assert_true_to(model.base, base)
    assert_true_to(adapter, adapted, 0.7, unlike=model.base)
    assert gap(scored.logprobs, logprobs(adapter, sequence[:3], sequence[3:])) < TOLERANCE
    return version


def check_later_turns(engine, adapter, version):
    prompt = ids(70, 3)
    [first] = engine.add(prompt, version=version, max_tokens=6).rollouts
    engine.run()
    [rest] = engine.add(prompt, version=version, so_far=first.token_ids[:3]).rollouts
    turn = engine.add(prompt + first.token_ids + ids(9, 4), n=2, version=version)
    engine.run()
    assert_sampled_from(adapter, prompt + first.token_ids[:3], rest.token_ids, rest.logprobs)
    assert_true_to(adapter, turn)


def check_no_adapter(engine, model):
    """What `rollback(0)` publishes."""
    assert not engine.backend.load_adapter(VersionKey("default", 99), {})
    group = engine.add(ids(20), version=99)
    engine.run()
    assert_true_to(model.base, group)


def check_routing(engine, adapter, version):
    """The first prompt is in the prefix cache, from a request that did not ask for its routing."""
    options = {"version": version, "routed_experts": True}
    cached = engine.add(ids(70, 3), n=2, **options)
    continued = engine.add(ids(20, 5), so_far=ids(4, 6), **options)
    engine.run()
    for group, so_far in ((cached, []), (continued, ids(4, 6))):
        for rollout in group.rollouts:
            got = np.concatenate(engine.routing[id(rollout)])
            tokens = group.prompt_token_ids + so_far + rollout.token_ids
            assert got.dtype == np.uint8
            assert np.array_equal(np.sort(got), routing(adapter, tokens[:-1]))


def check_full_weights(engine, model, folder):
    model.retrained(1).save_pretrained(folder)
    for source, weights in ((folder, model.retrained(1)), (None, model.base)):
        engine.backend.load_weights(source)
        group = engine.add(ids(37), n=2)
        engine.run()
        assert_true_to(weights, group)


@torch.no_grad()
def routing(model, tokens):
    """[tokens, layers, k], sorted, as transformers routes them."""
    chosen = {}

    def note(name, _, inputs):
        chosen[int(name.split(".")[-3])] = inputs[1]

    hooks = [
        module.register_forward_pre_hook(functools.partial(note, name))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    nothing = torch.zeros_like(chosen[max(chosen)])
    layers = range(model.config.get_text_config().num_hidden_layers)
    return np.sort(torch.stack([chosen.get(layer, nothing) for layer in layers], 1).numpy())
