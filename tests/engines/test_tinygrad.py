"""GGUF files on tinygrad."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from deployments.backends import BACKENDS
from tests.engines.test_worker import run
from tests.support import hub, models
from tests.support.engines import Engine, need
from tests.support.models import LLAMA3_ROPE, TOLERANCE, assert_true_to, gap, ids
from weights.model.describe import describe
from weights.model.info import SetupError

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module", autouse=True)
def installed():
    need("tinygrad", "gguf")


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return models.as_gguf(tiny.source, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def test_a_pool_with_a_file_of_its_own_refuses_adapters():
    assert "no adapters" in BACKENDS["tinygrad"]().capabilities("processed", 0).adapter_refusal({})


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_family_matches_transformers(tmp_path, family, changes):
    model = models.Model(models.build(tmp_path, family, **changes))
    engine = Engine(models.as_gguf(model.source, tmp_path / "m.gguf"), "tinygrad")
    group = engine.add(ids(45), n=2, max_tokens=4)
    engine.run()
    assert_true_to(model.base, group)


def test_a_file_with_a_tensor_that_tinygrad_would_drop_is_refused(tmp_path):
    source = models.build(tmp_path, "llama", mlp_bias=True)
    with pytest.raises(SetupError, match=r"no place for its tensor blk\.0\.ffn_down\.bias"):
        Engine(models.as_gguf(source, tmp_path / "m.gguf"), "tinygrad")


def test_a_quantized_file_is_approximate_and_close(tiny, tmp_path):
    engine = Engine(
        models.as_gguf(tiny.source, tmp_path / "q.gguf", "Q8_0"), "tinygrad", dequantize=False
    )
    assert engine.backend.load_adapter(("default", 1), {}) == set()
    [rollout] = engine.add(ids(20), version=1).rollouts
    engine.run()
    assert engine.info.quantized
    assert (
        TOLERANCE
        < gap(rollout.logprobs, models.logprobs(tiny.base, ids(20), rollout.token_ids))
        < 0.3
    )


@pytest.mark.parametrize("name", ["qwen3:0.6b", "Qwen/Qwen3-0.6B-GGUF/Qwen3-0.6B-Q8_0.gguf"])
def test_a_file_is_found_by_its_name_in_the_catalog_or_on_the_hub(
    file, tmp_path, monkeypatch, name
):
    folder = hub.cached(monkeypatch, tmp_path, "models", "Qwen/Qwen3-0.6B-GGUF")
    shutil.copy(file, folder / "Qwen3-0.6B-Q8_0.gguf")
    assert describe(name, name, None, None).gguf.file == folder / "Qwen3-0.6B-Q8_0.gguf"


def test_mistakes_are_named(file, tiny, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(Path(file).read_bytes()[:1000])
    for source, backend, named in [
        ("llama9:1b", "tinygrad", "catalog: llama3.2:1b, "),
        (str(tmp_path / "none.gguf"), "tinygrad", "no such file"),
        (str(tmp_path / "cut.gguf"), "tinygrad", "cannot be read"),
        (tiny.source, "tinygrad", "needs a GGUF file"),
        (file, "torch", "use tinygrad"),
    ]:
        with pytest.raises(SetupError, match=named):
            Engine(source, backend)


def test_the_worker(file, tiny, tmp_path):
    requests = [{"temperature": 0}, {"seed": 1}, {"seed": 1}, {"seed": 2}]
    lines = [json.dumps({"prompt": "Hi", "max_tokens": 4, **own}).encode() for own in requests]
    code, [ready, greedy, first, again, other] = run(tmp_path, lines, "--model", file)
    turn = [{"role": "user", "content": "Hi"}]
    prompt = tiny.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    expected = tiny.base.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    assert (code, ready["status"]) == (0, "ready")
    assert greedy == {"response": tiny.tokenizer.decode(expected[0, len(prompt) :])}
    assert greedy != first == again != other
