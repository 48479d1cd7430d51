"""A hub model's files, as an engine is given them."""

import shutil

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.support import hub
from weights.base_model import describe


def test_a_folder_without_its_weights_is_never_given(tiny, tmp_path, monkeypatch):
    snapshot = hub.cached(monkeypatch, tmp_path, "models", "someone/tiny")
    shutil.copytree(tiny.source, snapshot, dirs_exist_ok=True)
    model = describe("someone/tiny", "someone/tiny", None, None)
    assert model.folder() == snapshot
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(LocalEntryNotFoundError):
        model.folder()
