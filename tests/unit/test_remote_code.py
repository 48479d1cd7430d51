"""A model's own code runs only if it is trusted."""

import json
from pathlib import Path

import pytest

from tests.support import models
from tests.support.engines import Engine
from weights.model.describe import describe
from weights.model.info import SetupError


def test_remote_code_runs_only_if_the_config_says_so(tmp_path, monkeypatch):
    folder, marker = Path(models.build(tmp_path / "model", "llama")), tmp_path / "ran"
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig): pass\nclass Model(LlamaForCausalLM): config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    Engine(str(folder))  # transformers knows the family, and uses its own code
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own"}))
    with pytest.raises(SetupError, match="only with trust_remote_code: true"):
        describe("own", str(folder), None, None)
    assert not marker.exists()
    trusted = describe("own", str(folder), None, None, trusted=True)
    assert marker.exists()
    with pytest.raises(SetupError, match="does not run a model's own code"):
        trusted.refuse_remote_model("torch")
