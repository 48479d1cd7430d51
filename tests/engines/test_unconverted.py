"""A checkpoint is opened without transformers only if that gives what transformers would."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.backends.pytorch.unconverted import Unconverted
from tests.support.families import unnamed
from weights.model.describe import describe

NORM = "model.norm.weight"


def unconverted(model):
    info = describe(model.source, model.source, None, None)
    return Unconverted(info.without_weights(info.config()))


@pytest.mark.parametrize("tied", [False, True])
def test_it_gives_the_state_that_transformers_loads(tmp_path, tied):
    model = unnamed(tmp_path, "llama", tie_word_embeddings=tied)
    state = unconverted(model).state(tmp_path)
    torch.testing.assert_close(state, dict(model.base.state_dict()), rtol=0, atol=0)


def test_tensors_that_transformers_converts_are_left_to_it(tmp_path):
    model = unnamed(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=2)
    assert unconverted(model).state(tmp_path) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.pop(NORM),
        lambda state: state.update(stray=torch.ones(1)),
        lambda state: state.update({NORM: torch.ones(1)}),  # a copy would broadcast it
        lambda state: state.update({NORM: state[NORM].bfloat16()}),
    ],
    ids=["missing", "stray", "shape", "type"],
)
def test_other_tensors_than_the_models_are_left_to_transformers(tmp_path, change):
    opener = unconverted(unnamed(tmp_path / "model", "llama"))
    change(state := load_file(tmp_path / "model/model.safetensors"))
    save_file(state, tmp_path / "model.safetensors")
    assert opener.state(tmp_path) is None
