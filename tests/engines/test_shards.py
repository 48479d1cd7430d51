"""One MLX replica in several shards. tests/graph has them on Ray actors."""

import pickle

import pytest

from deployments.config import load
from tests.support import models
from tests.support.engines import Engine, need
from tests.support.models import TOLERANCE, assert_true_to, gap, ids
from weights.model.info import SetupError

pytestmark = pytest.mark.extended

EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ATTENTION = ["q_proj", "v_proj", "o_proj"]
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, "all-linear"),
    "qwen2": ({"head_dim": 16}, "all-linear"),
    "qwen3": ({}, "all-linear"),
    "qwen3_moe": ({**EXPERTS, "num_experts": 4, "norm_topk_prob": True}, ATTENTION),
    "deepseek_v3": (
        {
            **EXPERTS,
            "n_routed_experts": 8,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        }
        | {"kv_lora_rank": 16, "q_lora_rank": 24, "num_key_value_heads": 4, "head_dim": 8}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
        ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    ),
}


class Here:
    """Real shards with no Ray between them, for speed."""

    def __init__(self, shards):
        self.count = shards - 1

    def start(self, create):
        self.parts = [pickle.loads(pickle.dumps(create))(r + 1) for r in range(self.count)]

    def call(self, method, *args):
        for part in self.parts:
            getattr(part, method)(*args)

    def relay(self, method, value, *args):
        for part in self.parts:
            value = getattr(part, method)(value, *args)
        return value


def two_turns(engine, adapter):
    """Groups that join and leave a batch, and a turn that goes on from part of a cached one."""
    groups = []
    for version in (0, engine.load(adapter)):
        groups.append(engine.add(ids(21), n=2, version=version, max_tokens=5))
        engine.step()
        groups.append(engine.add(ids(4, 1), version=version, max_tokens=2))
        engine.run()
        turn = ids(21) + groups[-2].rollouts[1].token_ids[:3] + ids(3, 2)
        groups.append(engine.add(turn, version=version, max_tokens=2))
        assert engine.run()["cached_tokens"] >= 24
    return groups


@pytest.mark.parametrize("family", FAMILIES)
def test_five_layers_over_two_and_three_shards_match_the_whole_model(tmp_path, family):
    need("mlx_lm")
    from mlx.utils import tree_flatten

    changes, targets = FAMILIES[family]
    model = models.Model(models.build(tmp_path, family, num_hidden_layers=5, **changes))
    adapter = model.new_adapter(1, target_modules=targets)
    whole = two_turns(Engine(model.source, "mlx"), adapter)
    for group in whole[:3]:
        assert_true_to(model.base, group)
    for group in whole[3:]:
        assert_true_to(adapter, group, unlike=model.base)
    for count, layers in [(2, [3]), (3, [2, 2])]:
        engine = Engine(model.source, "mlx", shards=(others := Here(count)), prefill_step_size=16)
        for got, expected in zip(two_turns(engine, adapter), whole, strict=True):
            for a, b in zip(got.rollouts, expected.rollouts, strict=True):
                assert a.token_ids == b.token_ids
                assert gap(a.logprobs, b.logprobs) < TOLERANCE
        for part, own in zip(others.parts, layers, strict=True):
            names = [name for name, _ in tree_flatten(part._model.parameters())]
            assert {name.split(".")[2] for name in names} == set(map(str, range(own)))
        engine.backend.unload_adapter(("default", 1))
        engine.backend.sleep()
        assert [(len(part._caches), len(part._loras)) for part in others.parts] == [(0, 1)] * len(
            layers
        )


def test_shards_that_cannot_be_are_refused(tiny, family):
    with pytest.raises(SetupError, match="other logits when they run apart"):
        Engine(family("olmo3").source, "mlx", shards=Here(2))  # Only some layers have a window.
    with pytest.raises(SetupError, match="shards is 3, and the model has 2 layers"):
        Engine(tiny.source, "mlx", shards=Here(3))
    with pytest.raises(SetupError, match="shards needs backend: mlx"):
        load({"model": "m", "pools": [{"backend": "torch", "shards": 2}]})
