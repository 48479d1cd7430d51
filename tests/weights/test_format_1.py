"""A state folder as the release fab2740 wrote it, for the small random model beside it."""

import json
import shutil
from pathlib import Path

import pytest
from peft import PeftModel

from tests.support import memory, models
from weights.store.folder import _slug

DATA = Path(__file__).parent.parent / "data" / "format-1"
[STORED] = (DATA / "state").iterdir()


def contents(folder):
    files = (file for file in folder.glob("*/v*/*"))
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.mark.parametrize("resume", [None, True])
def test_every_version_opens_and_is_served(tmp_path, resume):
    # A model's folder is named after its path, so a copy that lies elsewhere needs a new name.
    assert STORED.name == _slug(json.loads((STORED / "format.json").read_text())["model"])
    source = str((DATA / "model").resolve())
    folder = Path(shutil.copytree(STORED, tmp_path / _slug(source)))
    original, full = models.Model(source), models.Model(str(STORED / "default" / "v000003"))
    [other] = STORED.glob("Other*/v000001")
    expected = {
        ("default", 0): original.base,
        ("default", 1): PeftModel.from_pretrained(original.load(), STORED / "default" / "v000001"),
        ("default", 3): full.base,
        ("default", 4): PeftModel.from_pretrained(full.load(), STORED / "default" / "v000004"),
        ("default", 5): PeftModel.from_pretrained(full.load(), STORED / "default" / "v000005"),
        ("Other/B", 1): PeftModel.from_pretrained(full.load(), other),
    }
    config = {"state_dir": str(tmp_path), "resume": resume, "keep_versions": 1}
    with memory.deploy(model=source, **config) as graph:
        client = graph.client
        assert [(v.number, v.base, v.pinned, v.metadata, v.error) for v in client.versions()] == [
            (1, 0, True, {"step": 1}, None),
            (3, 3, False, {"step": 3}, None),
            (4, 3, False, {}, None),
            (5, 3, False, {}, None),
        ]
        for (policy, version), model in expected.items():
            [group] = client.generate(
                ["Once"], policy=policy, version=version, max_tokens=8, seed=0
            )
            models.assert_true_to(model, group, unlike=original.base if version else full.base)
        assert contents(folder) == contents(STORED)
        if resume:
            models.assert_true_to(expected["default", 5], client.generate(["a"], max_tokens=8)[0])
        assert client.rollback(1) == 6
        models.assert_true_to(expected["default", 1], client.generate(["a"], max_tokens=8)[0])
        assert client.publish(original.adapter(1), policy="Gone") == 2  # it was deleted at 1
