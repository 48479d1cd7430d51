"""The trainers' helpers and examples, and every block of Python in the docs."""

import re
import subprocess
import sys
import textwrap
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
from tests.support.docs import BLOCKS, block
from tests.support.engines import need
from tests.support.models import EOS, TOLERANCE, assert_sampled_from, assert_true_to, ids

OWN_TESTS = (
    "GRPOTrainer(",
    "get_model_state_dict",
    "client.attach()",
    "SmolLM2-360M",
    "photo.png",
    "vision_model",
    "full_model",
    "replay_routing",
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


@pytest.mark.extended
def test_trls_grpo_trainer(graph, tiny, policy, tmp_path):
    from datasets import Dataset

    model, batches = tiny.new_adapter(1), []

    def reward_function(prompts, completion_ids, **_):
        assert len({tuple(output) for output in completion_ids}) == len(prompts) == 4
        return [float(output[0] % 7) for output in completion_ids]

    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "bf16": False, "temperature": 0.8, "save_strategy": "no"}
    rows = [{"prompt": [{"role": "user", "content": f"Count to {n}"}]} for n in range(8)]
    with graph.connect(policy=policy) as client:
        generate = client.generate

        def checked(prompts, **options):
            batches.append(groups := generate(prompts, **options))
            for group in groups:
                assert_true_to(model, group, 0.8, unlike=tiny.base)
            return groups

        client.generate = checked
        given = {"client": client, "peft_model": model, "dataset": Dataset.from_list(rows)}
        given |= {"output_dir": str(tmp_path), "your_settings": settings}
        exec(block("GRPOTrainer("), given := {**given, "reward_function": reward_function})
        assert [[len(group.rollouts) for group in groups] for groups in batches] == [[2, 2]] * 3
        assert len({version.digest for version in client.versions()}) == 3
        for _ in range(2):  # the last step's weights, and then no change
            given["trainer"].rollout_func([rows[0]["prompt"]], given["trainer"])
        assert client.versions()[-1].number == 4


@pytest.mark.extended
def test_publishing_from_two_fsdp_ranks(graph, tiny, policy, tmp_path):
    setup = f"""
        import sys, pytest, torch, rollgraph
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from tests.support.models import Model

        store = "file://{tmp_path}/store"
        dist.init_process_group("gloo", store, rank=int(sys.argv[1]), world_size=2)
        client = rollgraph.connect({graph.url!r}, policy={policy!r})
        sharded_model = Model({tiny.source!r}).new_adapter(1)
        mesh = dist.init_device_mesh("cpu", (2,))
        for part in (*sharded_model.base_model.model.model.layers, sharded_model):
            fully_shard(part, mesh=mesh)
        with pytest.raises(rollgraph.InvalidAdapter, match="get_model_state_dict"):
            client.publish(sharded_model)
        sharded_model(torch.tensor([[5, 6, 7 + dist.get_rank()]])).logits.square().mean().backward()
        torch.optim.SGD(sharded_model.parameters(), lr=0.1).step()
    """
    check = f"""
        with torch.no_grad():
            table = sharded_model(torch.tensor([{ids(9)}])).logits[0, :-1].log_softmax(-1)
        [score] = client.score([{ids(9)}])
        assert score.version == 1
        gaps = table[range(8), {ids(9)[1:]}] - torch.tensor(score.logprobs)
        assert gaps.abs().max() < {TOLERANCE}
        dist.destroy_process_group()
    """
    code = textwrap.dedent(setup) + block("get_model_state_dict") + textwrap.dedent(check)
    ranks = [subprocess.Popen([sys.executable, "-c", code, str(rank)]) for rank in (0, 1)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    [score] = graph.client.score([ids(9)], policy=policy)
    with pytest.raises(AssertionError):  # the step changed it
        assert_sampled_from(tiny.adapter(1), ids(9)[:1], ids(9)[1:], score.logprobs)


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
