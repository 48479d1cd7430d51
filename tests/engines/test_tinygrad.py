"""GGUF files on tinygrad."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch

from rollgraph import InvalidAdapter
from tests.engines import test_conformance as conformance
from tests.engines.test_worker import run
from tests.support import hub, models
from tests.support.engines import Engine, need
from tests.support.models import LLAMA3_ROPE, TOLERANCE, assert_true_to, gap, ids
from weights.base_model import describe
from weights.model_info import SetupError

need("tinygrad")
# The conformance suite, less the tests that publish: it declares that it takes no weights.
globals().update(
    (name, test)
    for name, test in vars(conformance).items()
    if name.startswith("test_") and "policy" not in inspect.signature(test).parameters
)


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return models.as_gguf(tiny.source, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module")
def packed(cluster, file):
    with cluster.deploy(model=file, pools=[{"name": "tinygrad", "num_cpus": 1}]) as graph:
        yield graph


@pytest.fixture
def pool(packed):
    [before] = packed.replicas()
    yield conformance.Pool(packed, "tinygrad")
    assert [(r["id"], r["backend"]) for r in packed.replicas()] == [(before["id"], "tinygrad")]


def test_scoring_after_a_cached_prefix(pool, tiny):
    pool.one(ids(70), max_tokens=1)
    sequences, starts = [ids(70), ids(70), ids(2)], [40, 1, 1]
    for sequence, start, score in zip(
        sequences, starts, pool.score(sequences, start=starts), strict=True
    ):
        assert (
            gap(score.logprobs, models.logprobs(tiny.base, sequence[:start], sequence[start:]))
            < TOLERANCE
        )


def test_weights_are_refused_by_name(pool, tiny):
    for weights in (tiny.adapter(1), tiny.base):
        with pytest.raises(InvalidAdapter, match="GGUF"):
            pool.client.publish(weights)
    assert "no adapters" in pool.abilities.adapter_refusal({})  # of a pool with a file of its own


def test_the_tokenizer_comes_from_the_file(pool, tiny):
    text = "In 2024,  東京's 12 trains\n\n ran.<|im_end|>"
    chat = [{"role": "user", "content": text}]
    expected = tiny.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert pool.client.tokenize(chat) == expected
    assert pool.client.detokenize(pool.client.tokenize(text)) == text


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


def test_a_quantized_file_is_approximate_and_close(tiny, tmp_path):
    engine = Engine(
        models.as_gguf(tiny.source, tmp_path / "q.gguf", "Q8_0"), "tinygrad", dequantize=False
    )
    [rollout] = engine.add(ids(20)).rollouts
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
