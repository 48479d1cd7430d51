"""The trainers' helpers and examples, and every block of Python in the docs."""

import re
import subprocess
import sys
from functools import partial
from importlib import import_module
from typing import Literal

import pydantic
import pytest
import yaml
from openai import OpenAI
from ray.serve.schema import ServeDeploySchema

import rollgraph
from benchmarks.server import ROOT
from deployments.config import load
from tests.support.docs import BLOCKS
from tests.support.engines import need
from tests.support.models import EOS, TOLERANCE, assert_true_to, ids

OWN_TESTS = (
    "GRPOTrainer(",
    "get_model_state_dict",
    "all_ranks=True",
    "client.attach()",
    "SmolLM2-360M",
    "photo.png",
    "vision_model",
    "full_model",
    "replay_routing",
    "read_parquet(",
)
CLIENTS = {
    "APIServerConfig": "atroposlib.envs.server_handling.server_baseline",
    "SamplingClient": "mlxsmith.sdk",
    "AsyncGRPOConfig": "trl",
}


def test_tensors_line_up_with_a_forward_pass(graph, tiny):
    groups = graph.client.generate(
        [ids(3), ids(9, 1)], n=3, max_tokens=8, seed=1, logit_bias={EOS: 11}, logprobs_mode="raw"
    )
    batch = rollgraph.to_tensors(groups, pad_token_id=7)
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    assert len({len(rollout.token_ids) for rollout in rollouts}) > 1
    assert batch.group.tolist() == [0, 0, 0, 1, 1, 1]
    assert batch.input_ids[batch.mask].tolist() == [t for r in rollouts for t in r.token_ids]
    assert set(batch.input_ids[batch.attention_mask == 0].tolist()) == {7}
    table = tiny.base(batch.input_ids, batch.attention_mask).logits[:, :-1].log_softmax(-1)
    expected = table.gather(-1, batch.input_ids[:, 1:, None])[..., 0] * batch.mask[:, 1:]
    assert (expected - batch.logprobs[:, 1:]).abs().max() < TOLERANCE


def as_case(page, code):
    return pytest.param(code, id=page, marks=[pytest.mark.extended] if clients_in(code) else [])


def clients_in(code):
    return [name for name in CLIENTS if name in code]


@pytest.mark.parametrize(
    "code", [as_case(page, c) for page, c in BLOCKS if not any(m in c for m in OWN_TESTS)]
)
def test_the_docs_code_runs(code, graph, tiny, policy, tmp_path, monkeypatch):
    class Answer(pydantic.BaseModel):
        sure: Literal[True]

    monkeypatch.chdir(tmp_path)
    tiny.adapter(2).save_pretrained("checkpoint")
    with graph.connect(policy=policy) as client:
        client.publish(model := tiny.new_adapter(1))
        monkeypatch.setattr(rollgraph, "connect", lambda: client)
        given = {name: getattr(import_module(CLIENTS[name]), name) for name in clients_in(code)}
        given |= {"Answer": Answer, "OpenAI": OpenAI}
        given |= {"rollgraph": rollgraph, "client": client, "teacher": graph.client}
        given |= {"prompts": ["a", "b c"], "sequences": [ids(4)], "peft_model": model}
        given |= {"messages": [{"role": "user", "content": "Hi"}], "tools": None}
        given |= {"MODEL": tiny.source, "checkpoint_dir": "checkpoint"}
        if "AsyncGRPOConfig" in given:
            given["AsyncGRPOConfig"] = partial(given["AsyncGRPOConfig"], bf16=False)
        exec(code.replace("http://127.0.0.1:8000", graph.url), given)
        if "ratio" in given:
            assert (given["ratio"] - 1).abs().max() < TOLERANCE
        # Whatever it did, the sampler and the trainer agree.
        assert_true_to(model, client.generate(["a"], max_tokens=3)[0], unlike=tiny.base)


@pytest.mark.parametrize(
    "name", ["async_grpo", pytest.param("mlx_grpo", marks=pytest.mark.extended)]
)
def test_the_example_trainers(graph, name):
    need(*["mlx_lm"] * (name == "mlx_grpo"))
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--url", graph.url, "--steps=3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"published version (\d)", done.stdout) == ["2", "3", "4"]
    assert float(re.findall(r"logprob gap (\S+)", done.stdout)[0]) < TOLERANCE
    assert set(re.findall(r"staleness (\d+)", done.stdout)) <= {"0", "1"}


def test_the_kuberay_manifests_serve_config_is_valid():
    *_, service = yaml.safe_load_all((ROOT / "examples" / "kuberay.yaml").read_text())
    config = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    [group] = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    [pool] = load(config.applications[0].args).pools
    assert pool.bounds == (group["minReplicas"], group["maxReplicas"])
    # The Service has every ready worker, and KubeRay's own probe waits for the worker's proxy.
    [worker] = group["template"]["spec"]["containers"]
    assert (config.proxy_location, "readinessProbe" in worker) == ("EveryNode", False)
