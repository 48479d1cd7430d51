"""Which checkpoints the graph takes for a causal language model, and with which tokenizer."""

import shutil
from importlib.util import find_spec

import pytest

from deployments.router.admission.chat_template import ChatTemplate
from weights.model.describe import describe


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "mistral3"])
def test_a_multimodal_checkpoint_with_no_causal_class(family, name):
    info = describe(name, family(name).source, None, None)
    assert (info.family, info.multimodal, info.layers) == (name, True, 2)


@pytest.mark.extended  # vLLM installs mistral_common
def test_tekken_json_does_not_take_the_place_of_the_tokenizer(family, tmp_path):
    assert find_spec("mistral_common")
    plain = family("mistral3").source
    folder = shutil.copytree(plain, tmp_path / "mistral")
    (folder / "tekken.json").write_text("{}")
    info = describe("mistral", str(folder), None, None)
    assert info.tokenizer_json == describe("mistral", plain, None, None).tokenizer_json
    ChatTemplate(info, None, None, {})
