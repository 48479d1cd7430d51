"""Trainers in two processes, on Gloo: FSDP2, DDP and TRL."""

import asyncio
import math
import time

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import rollgraph
from rollgraph.export import ranks as ranks_module
from tests.support import agent_model, memory
from tests.support.docs import block
from tests.support.models import TOLERANCE, Model, gap, logprobs
from tests.support.ranks import Ranks, shard, step

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

TEXT = list(range(20, 29))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.kill()


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return agent_model.build(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def served(micro):
    with memory.deploy(model=micro.source) as graph:
        graph.wait_for_replicas(1)
        yield graph


def assert_serves(client, model, version):
    [score] = client.score([TEXT], start=1)
    with torch.no_grad():
        table = model(torch.tensor([TEXT])).logits[0, :-1].log_softmax(-1)
    assert score.version == version
    assert gap(score.logprobs, table[range(8), TEXT[1:]].tolist()) < TOLERANCE
    assert gap(score.logprobs, client.score([TEXT], version=version - 1)[0].logprobs) > TOLERANCE


def train_and_publish(url, source, policy, wrapper, kind):
    model = Model(source).new_adapter(1) if kind == "adapter" else Model(source).load()
    model = shard(model) if wrapper == "fsdp" else DistributedDataParallel(model)
    with rollgraph.connect(url, policy=policy) as client:
        for version in (1, 2):
            step(model)
            exec(block("all_ranks=True"), names := {"client": client, "model": model})
            assert names["version"] == version
            assert_serves(client, model, version)


@pytest.mark.parametrize("kind", ["adapter", "full"])
@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
def test_one_call_on_every_rank(ranks, served, micro, policy, wrapper, kind):
    ranks(train_and_publish, served.url, micro.source, policy, wrapper, kind)


def publish_from_one_rank(url, source, policy):
    with rollgraph.connect(url, policy=policy) as client:
        sharded = shard(Model(source).new_adapter(1))
        with pytest.raises(rollgraph.InvalidAdapter, match="all_ranks=True"):
            client.publish(sharded)
        step(sharded)
        exec(block("get_model_state_dict"), {"client": client, "sharded_model": sharded})
        assert_serves(client, sharded, 1)
        replicated = DistributedDataParallel(Model(source).new_adapter(2))
        if dist.get_rank() == 0:
            client.publish(replicated)
        dist.barrier()
        assert_serves(client, replicated.module, 2)


def test_publishing_from_one_rank_is_no_collective_call(ranks, served, micro, policy):
    ranks(publish_from_one_rank, served.url, micro.source, policy)


def publish_after_a_forward_pass(url, source, policy):
    async def main():
        async with await rollgraph.connect_async(url, policy=policy) as client:
            return await client.publish(model, all_ranks=True)

    rounding = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = shard(Model(source).new_retrained(1), mp_policy=rounding)
    model(torch.tensor([TEXT]))  # The root now holds a whole copy, in 16 bits.
    return asyncio.run(main())


def test_the_async_client_publishes_the_master_weights(ranks, served, micro, policy):
    assert ranks(publish_after_a_forward_pass, served.url, micro.source, policy) == [1, 1]
    served.client.publish(micro.retrained(1), policy=policy)
    sharded, plain = served.client.versions(policy=policy)
    assert sharded.digest == plain.digest


def fail_in_each_way(url, source, policy):
    def failure(model, **arguments):
        with pytest.raises(rollgraph.RollgraphError) as caught:
            client.publish(model, all_ranks=True, **arguments)
        return f"{caught.type.__name__}: {caught.value}"

    def broken(*_):
        time.sleep(0.1)  # The other rank hears heartbeats meanwhile.
        raise OSError("no room")

    model = shard(Model(source).load())
    with rollgraph.connect(url, policy=policy) as client, pytest.MonkeyPatch.context() as patch:
        failures = [
            failure(model, expect_latest=7),
            failure(model if dist.get_rank() == 0 else Model(source).load()),
            failure(shard(Model(source).new_retrained(1).model)),
        ]
        adapter = get_peft_model(Model(source).new_retrained(5), LoraConfig())
        failures.append(failure(shard(adapter)))
        with patch.context() as inner:
            inner.setattr(ranks_module, "HEARTBEAT_S", 0.01)
            inner.setattr("rollgraph.export.checkpoints.digest_of", broken)
            failures.append(failure(model))
        assert client.publish(model.state_dict(), all_ranks=True) == 1  # They are still in step.
    return failures


def test_every_rank_gets_the_same_error(ranks, served, micro, policy):
    first, second = ranks(fail_in_each_way, served.url, micro.source, policy)
    assert first == second
    causes = "VersionConflict", "rank 1 was given", "InvalidAdapter", "other weights", "no room"
    for failure, cause in zip(first, causes, strict=True):
        assert cause in failure


def publish_experts(url, source, slab_bytes):
    model, sizes, gather = shard(Model(source).new_retrained(1)), [], DTensor.full_tensor

    def measured(tensor):
        sizes.append(tensor.numel() * tensor.element_size())
        return gather(tensor)

    with rollgraph.connect(url) as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks_module, "SLAB_BYTES", slab_bytes)
        patch.setattr(DTensor, "full_tensor", measured)
        client.publish(model, all_ranks=True)
    return max(sizes)


def test_fused_experts_are_gathered_in_parts(ranks, family):
    model = family("qwen3_moe")
    fused = model.base.model.layers[-1].mlp.experts.gate_up_proj.nbytes
    with memory.deploy(model=model.source) as graph:
        graph.wait_for_replicas(1)
        assert max(ranks(publish_experts, graph.url, model.source, fused // 3)) <= fused // 3
        graph.client.publish(model.retrained(1))
        sharded, plain = graph.client.versions()
        assert sharded.digest == plain.digest


def weather(city: str) -> str:
    """Tell the weather.

    Args:
        city: The city's name.
    """
    return "rain"


def train_with_trl(url, source, policy, folder, kind):
    """Runs the guide's code. Returns the completions of each step, and the trainer's log."""
    from datasets import Dataset

    batches = []

    def reward_function(completion_ids, **_):
        batches.append(completion_ids)
        return [float(sum(output) % 7) for output in completion_ids]

    model = Model(source).new_adapter(1) if kind == "adapter" else Model(source).load()
    settings = {"per_device_train_batch_size": 2, "num_generations": 4, "temperature": 0.8}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1}
    settings |= {"learning_rate": 1e-5 if kind == "tools" else 0.01, "disable_tqdm": True}
    settings |= {"top_p": 0.95, "report_to": "none"}
    rows = [{"prompt": [{"role": "user", "content": f"Count to {n}"}]} for n in range(8)]
    code = block("GRPOTrainer(").replace("(client)", "(client, seed=0)")
    if kind == "tools":
        code = code.replace("length=8", "length=64").replace("dataset, ", "dataset, tools=tools, ")
    with rollgraph.connect(url, policy=policy) as client:
        names = {"client": client, "model": model, "dataset": Dataset.from_list(rows)}
        names |= {"output_dir": folder, "your_settings": settings, "tools": [weather]}
        exec(code, names := {**names, "reward_function": reward_function})
        trainer = names["trainer"]
        for _ in range(2):  # the last step's weights, and then no change
            batch = trainer.rollout_func([rows[0]["prompt"]], trainer)
        own = logprobs(model, batch["prompt_ids"][0], batch["completion_ids"][0], 0.8)
        pairs = zip(batch["logprobs"][0], own, strict=True)
        known = [pair for pair in pairs if not math.isnan(pair[0])]
        assert gap(*zip(*known, strict=True)) < TOLERANCE
    return batches, trainer.state.log_history[:-1]


def assert_corrected(log):
    """TRL logs these only if it corrects for the sampler. They cover the tokens of every turn."""
    assert len(log) == 3
    for entry in log:
        assert entry["sampling/sampling_logp_difference/max"] < TOLERANCE
        assert entry["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_trls_grpo_trainer(ranks, served, micro, policy, tmp_path, kind):
    arguments = served.url, micro.source, policy, str(tmp_path), kind
    (first, log), (second, _) = ranks(train_with_trl, *arguments)
    assert_corrected(log)
    for own, other in zip(first, second, strict=True):  # The ranks share each group, and a seed.
        assert len({tuple(output) for output in own + other}) == 4
    versions = served.client.versions(policy=policy)
    assert versions[-1].number == len({version.digest for version in versions}) == 4


def test_trls_tools(ranks, agent, tmp_path):
    with memory.deploy(model=agent.source) as graph:
        graph.wait_for_replicas(1)
        results = ranks(train_with_trl, graph.url, agent.source, "default", str(tmp_path), "tools")
    for batches, log in results:
        assert_corrected(log)
        for output in (output for batch in batches for output in batch):
            text = agent.tokenizer.decode(output)
            assert "rain" in text and text.endswith(f"{agent_model.ANSWER}<|im_end|>")
