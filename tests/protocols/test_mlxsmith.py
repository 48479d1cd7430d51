"""mlxsmith's routes, driven by its SDK client and its pointer writer."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.models import TOLERANCE, assert_sampled_from, gap

PROMPT = "Once upon a time"
VERSIONS = itertools.count(10, 10)  # the graph outlives a test, and remembers its pointer


@pytest.fixture
def sdk(served):
    from mlxsmith.sdk import SamplingClient

    client = SamplingClient(api_endpoint=served.url)
    yield client
    client.shutdown()


@pytest.fixture
def point(root, qwenish):
    from mlxsmith.rlm.weights import WeightPointerIPC, WeightPointerStore

    def point(path, version=None):
        version = next(VERSIONS) if version is None else version
        pointer = WeightPointerIPC(qwenish.source, path, version, "now", version, name="inference")
        WeightPointerStore(root / "weights").save(pointer)
        return version

    return point


def assert_serves(sdk, model, unlike=None):
    got = sdk.sample(PROMPT, max_tokens=5, top_p=0.9)  # its logprobs come before both
    prompt = got.token_ids[: got.prompt_len]
    assert_sampled_from(model, prompt, got.completion_token_ids, got.logprobs, unlike=unlike)


def assert_fails(http, cause):
    reply = http.post("/internal/rollout", json={"prompt": PROMPT, "max_tokens": 1})
    assert (reply.status_code, cause in reply.text) == (503, True)


def test_a_sample_with_everything(sdk, qwenish):
    got = sdk.sample(
        PROMPT,
        max_tokens=4,
        seed=1,
        logprobs_k=3,
        include_prompt_logprobs=True,
        prompt_logprobs_k=2,
    )
    prompt, output = qwenish.tokenizer.encode(PROMPT), got.completion_token_ids
    assert (got.token_ids, got.text) == (prompt + output, qwenish.tokenizer.decode(output))
    assert_sampled_from(
        qwenish.base, prompt[:1], got.token_ids[1:], got.prompt_logprobs + got.logprobs
    )
    rows = models.logits(qwenish.base, prompt[:1], got.token_ids[1:]).log_softmax(-1)
    tables = got.prompt_top_k_logprobs + got.top_k_logprobs
    assert [len(table) for table in tables] == [2] * 3 + [3] * 4
    assert gap([next(iter(t.values())) for t in tables], rows.max(-1).values.tolist()) < TOLERANCE


def test_its_trainer_drives_us_by_the_pointer(sdk, http, served, qwenish, saved, point):
    def health():
        state = http.get("/health").json()
        return state["ok"], state["adapter_path"], state["adapter_version"], state["pointer_error"]

    for seed in (1, 2):
        version = point(saved(seed))
        assert_serves(sdk, qwenish.adapter(seed), unlike=qwenish.base)
        assert health() == (True, saved(seed), version, None)
    reply = http.post(
        "/internal/rollout", json={"prompt": PROMPT, "max_tokens": 1, "include_tokens": False}
    ).json()
    assert (reply["adapter_version"], reply["token_ids"]) == (version, None)

    point(saved(1), version - 1)
    assert "is not above" in health()[3]
    assert_fails(http, "is not above")

    weights = Path(saved(3), "adapter_model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2])
    newer = point(str(weights.parent))
    assert_fails(http, "not a whole safetensors file")
    assert (health()[2], "not a whole safetensors file" in health()[3]) == (version, True)
    assert http.post("/internal/adapter/reload", json={}).json()["ok"] is False
    weights.write_bytes(whole)
    models.assert_true_to(qwenish.adapter(3), served.client.generate(["a"], max_tokens=3)[0])
    assert health()[2:] == (newer, None)

    count = served.client.versions()[-1].number
    served.kill("weights")
    assert_serves(sdk, qwenish.adapter(3))
    assert served.client.versions()[-1].number == count

    point(None)
    assert_serves(sdk, qwenish.base, unlike=qwenish.adapter(3))


def test_a_corrupt_pointer_is_reported(sdk, http, qwenish, root, saved, point):
    point(saved(1))
    assert_serves(sdk, qwenish.adapter(1))
    (root / "weights" / "inference.json").write_text('{"base_model": "m", "vers')
    assert "inference.json was not applied" in http.get("/health").text
    assert_fails(http, "inference.json was not applied")
    (root / "weights" / "inference.json").unlink()
    assert_serves(sdk, qwenish.adapter(1))


def test_reloading_a_path_reads_its_files_again(sdk, http, qwenish, root, point):
    version, folder = point(None), root / "npz"
    folder.mkdir()
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 2.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))

    def reload():
        return http.post("/internal/adapter/reload", json={"adapter_path": str(folder)}).json()

    for seed in (1, 2):
        arrays = {
            name.removeprefix("base_model.model.")
            .replace("lora_", "")
            .removesuffix(".default.weight"): tensor.detach().numpy()
            for name, tensor in qwenish.adapter(seed).named_parameters()
            if "lora_" in name
        }
        np.savez(folder / "lora.npz", **arrays)
        reply = reload()
        assert (reply["ok"], reply["adapter_path"], reply["adapter_version"]) == (
            True,
            str(folder),
            version,
        )
        assert_serves(sdk, qwenish.adapter(seed), unlike=qwenish.base)
    np.savez(folder / "lora.npz", pickled=np.array([{}], object))
    assert reload()["ok"] is False
    assert_serves(sdk, qwenish.adapter(2))
