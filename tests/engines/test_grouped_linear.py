"""DeepSeek V4 has a linear layer whose groups of outputs each read their own input."""

import numpy as np
import pytest
import torch

from deployments.backends.proof import Unapplied, require_applied
from rollgraph import InvalidAdapter
from tests.support.engines import Engine
from tests.support.families import ids, unnamed
from tests.support.models import assert_true_to
from weights.adapter import LoraLayer, VersionKey

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

SIZES = {
    "num_key_value_heads": 1,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "partial_rotary_factor": 0.5,
}
GROUPED = "model.layers.0.self_attn.o_a_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return unnamed(tmp_path_factory.mktemp("grouped"), "deepseek_v4", **SIZES)


@pytest.fixture(scope="module")
def engine(model):
    return Engine(model.source, context=64)


def test_peft_cannot_run_lora_on_it(model):
    """If it comes to, serve what it computes."""
    with pytest.raises(RuntimeError, match="size"):
        model.new_adapter(1)(input_ids=torch.tensor([ids(4)]))


@pytest.mark.parametrize(
    "targets", [{}, {"target_modules": [], "target_parameters": ["o_a_proj.weight"]}]
)
def test_lora_on_it_is_refused_at_publish(model, engine, targets):
    with pytest.raises(InvalidAdapter, match=rf"{GROUPED} is a grouped .*\['o_a_proj'\]"):
        engine.load(model.new_adapter(1, **targets))


def test_the_refusal_gives_advice_that_works(model, engine):
    trained = model.new_adapter(1, exclude_modules=["o_a_proj"])
    group = engine.add(ids(12), version=engine.load(trained))
    engine.run()
    assert_true_to(trained, group, unlike=model.base)


def test_lora_on_it_that_an_earlier_release_stored_is_not_loaded(model, engine):
    outputs, inputs = model.base.get_submodule(GROUPED).weight.shape
    a, b = np.ones((2, inputs), np.float32), np.ones((outputs, 2), np.float32)
    adapter = {GROUPED: LoraLayer(a, b, 1.0)}
    with pytest.raises(Unapplied, match=GROUPED):
        require_applied(adapter, engine.backend.load_adapter(VersionKey("earlier", 1), adapter))
