"""A model's files, from a folder, the hub or its cache, as an engine is given them."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.support import hub
from weights.model import gguf
from weights.model.describe import describe
from weights.model.info import SetupError

NAME = "someone/tiny"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def repo(tiny, tmp_path):
    """A model's files. No test loads the weights, so a few bytes stand for them."""
    folder = tmp_path / "repo"
    (folder / "original").mkdir(parents=True)
    shutil.copy(Path(tiny.source) / "config.json", folder)
    words = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": words}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    (folder / "trainer_state.json").write_text("{}")
    (folder / "original" / "params.json").write_text("{}")
    (folder / WEIGHTS).write_text("whole")
    return folder


@pytest.fixture
def server(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "links"))
    with hub.serving(monkeypatch, tmp_path / "cache", repo) as state:
        yield state


def fingerprint(*contents):
    """As stored versions record it."""
    digests = [hashlib.sha256(content.encode()).hexdigest() for content in contents]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def add_index(folder, shards):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    for shard in shards:
        (folder / shard).write_text(shard)


def weights_in(folder):
    return sorted(file.name for file in folder.glob("*.safetensors*"))


def test_a_folder_without_its_weights_is_never_given(repo, tmp_path, monkeypatch):
    snapshot = hub.cached(monkeypatch, tmp_path, "models", NAME)
    shutil.copytree(repo, snapshot, dirs_exist_ok=True)
    model = describe(NAME, NAME, None, None)
    assert model.folder() == snapshot
    (snapshot / WEIGHTS).unlink()
    with pytest.raises(LocalEntryNotFoundError):
        model.folder()
    with pytest.raises(SetupError, match=f"no {WEIGHTS} in the cache, and HF_HUB_OFFLINE"):
        describe(NAME, NAME, None, None)


@pytest.mark.parametrize("listing", [True, False])
@pytest.mark.parametrize("sharded", [True, False])
def test_an_empty_cache_is_filled_with_or_without_a_listing(repo, server, listing, sharded):
    server.listing = listing
    if sharded:
        (repo / WEIGHTS).unlink()
        add_index(repo, SHARDS)
    model = describe(NAME, NAME, None, None)
    assert (model.revision, model.end_token_ids) == (hub.COMMIT, {7, 8})
    assert model.fingerprint == (fingerprint(*SHARDS) if sharded else fingerprint("whole"))
    assert not [file for file in server.downloads if file.endswith(".safetensors")]
    assert weights_in(model.folder()) == weights_in(repo)


@pytest.mark.parametrize("trusted", [True, False])
def test_trusted_code_is_fetched_without_a_listing(repo, server, trusted):
    server.listing = False
    config = json.loads((repo / "config.json").read_text())
    (repo / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "own.Own"}}))
    (repo / "own.py").write_text("from .layers import Own\n")
    (repo / "layers.py").write_text("Own = None\n")
    folder = describe(NAME, NAME, None, None, trusted).folder()
    assert sorted(f.stem for f in folder.glob("*.py")) == (["layers", "own"] if trusted else [])


def test_offline_needs_only_the_files_that_transformers_loads(server, monkeypatch):
    snapshot = snapshot_download(NAME, ignore_patterns=["trainer_state.json", "original/*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = describe(NAME, NAME, None, None)
    assert (model.folder(), model.fingerprint) == (Path(snapshot), fingerprint("whole"))


def test_a_gated_model_says_so_and_names_the_token(server, monkeypatch):
    monkeypatch.setattr(gguf, "find_spec", lambda name: True)
    server.gated = True
    for name in (NAME, f"{NAME}/tiny.gguf"):
        with pytest.raises(SetupError, match=r"is gated.*HF_TOKEN"):
            describe(name, name, None, None)
    server.gated = False
    model = describe(NAME, NAME, None, None)
    server.gated = True  # now the small files are in the cache, and the weights are not
    for start in (model.folder, lambda: describe(NAME, NAME, None, None)):
        with pytest.raises(SetupError, match=r"is gated.*HF_TOKEN"):
            start()


@pytest.mark.parametrize("where", ["folder", "hub", "mirror"])
@pytest.mark.parametrize("left", [[], SHARDS[:1], SHARDS])
def test_engines_get_the_single_file_and_not_a_stale_index(repo, server, where, left):
    add_index(repo, left)
    server.listing = where != "mirror"
    source = str(repo) if where == "folder" else NAME
    model = describe(source, source, None, None)
    assert model.fingerprint == (fingerprint(*SHARDS) if left == SHARDS else fingerprint("whole"))
    folder = model.folder()
    assert weights_in(folder) == [WEIGHTS]
    assert (folder / WEIGHTS).read_text() == "whole"
    assert (folder / "config.json").read_text() == (repo / "config.json").read_text()


def test_a_missing_shard_is_named(repo):
    (repo / WEIGHTS).unlink()
    add_index(repo, SHARDS[:1])
    with pytest.raises(SetupError, match=f"has no {SHARDS[1]}"):
        describe("tiny", str(repo), None, None)
