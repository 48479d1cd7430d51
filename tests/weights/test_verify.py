"""`verify` tells rounding from each way of serving the wrong weights."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollgraph import InvalidRequest
from tests.support import memory, models
from tests.support.engines import need
from tests.support.faults import FaultyReplica
from tests.support.graphs import pool
from tests.support.models import TOLERANCE


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def faulty(request, micro):
    pools = [pool(name) for name in ("sound", "deaf", "garbled")]
    with memory.deploy(
        FaultyReplica, model=micro.source, dtype=request.param, pools=pools
    ) as graph:
        graph.wait_for_replicas(3)
        graph.dtype = request.param
        yield graph


@pytest.fixture(autouse=True)
def full_speed(monkeypatch):
    monkeypatch.setattr("tests.support.faults.TOKEN_S", 0)


def verdicts(client, **options):
    return {report.pool: report.verdict for report in client.verify(**options)}


@pytest.mark.parametrize("judge", ["reference", "trainer"])
def test_a_wrong_or_missing_adapter(faulty, micro, policy, judge):
    adapter = micro.adapter(1)
    with faulty.connect("http", policy=policy) as client:
        client.publish(adapter)
        reports = {
            r.pool: r for r in client.verify(against=adapter if judge == "trainer" else None)
        }
        found = {name: report.verdict for name, report in reports.items()}
        assert found == {"sound": "ok", "deaf": "adapter_missing", "garbled": "wrong_weights"}
        assert (reports["sound"].max_gap > TOLERANCE) == (faulty.dtype == "bfloat16")
        assert reports["sound"].digest == client.versions()[0].digest
        base = client.verify(version=0, against=micro.base if judge == "trainer" else None)
        assert [(report.ok, report.digest) for report in base] == [(True, None)] * 3


def test_a_trainer_on_another_base_or_ahead_of_the_graph(faulty, micro, policy):
    client, trainer = faulty.client, micro.new_adapter(1)
    assert verdicts(client, against=trainer)["sound"] == "adapter_missing"  # it never published
    assert verdicts(client, against=micro.retrained(1))["sound"] == "wrong_base"
    client.publish(trainer, policy=policy)
    elsewhere = get_peft_model(micro.new_retrained(1), LoraConfig(target_modules="all-linear"))
    assert verdicts(client, against=elsewhere, policy=policy)["sound"] == "wrong_base"
    for name, parameter in trainer.named_parameters():
        if "lora_B" in name:  # a step that is far too small for logprobs to show
            parameter.data += 1e-6
    assert verdicts(client, against=trainer, policy=policy)["sound"] == "wrong_weights"


def test_a_trainer_in_16_bits_is_allowed_its_own_rounding(faulty, micro, policy):
    faulty.client.publish(trainer := micro.adapter(1), policy=policy)
    expected = {"sound": "ok", "deaf": "adapter_missing", "garbled": "wrong_weights"}
    halved = copy.deepcopy(trainer).to(torch.bfloat16)
    assert verdicts(faulty.client, against=halved, policy=policy) == expected
    with torch.autocast("cpu", torch.bfloat16):
        assert verdicts(faulty.client, against=trainer, policy=policy) == expected


def test_the_trainer_is_left_as_it_was(faulty, micro, policy):
    trainer = micro.new_adapter(1, lora_dropout=0.5).train()
    next(p for p in trainer.parameters() if p.requires_grad).requires_grad = False
    faulty.client.publish(trainer, policy=policy)

    def state():
        modules = [(one.training, len(one._forward_hooks)) for one in trainer.modules()]
        trained = [parameter.requires_grad for parameter in trainer.parameters()]
        return modules, trained, torch.get_rng_state().tolist()

    before = state()
    assert verdicts(faulty.client, against=trainer, policy=policy)["sound"] == "ok"
    assert state() == before
    with pytest.raises(InvalidRequest, match="against must be a torch or MLX model"):
        faulty.client.verify(against="a/folder")


class Stuck(FaultyReplica):
    """It says that it has loaded new full weights, and keeps the old ones."""

    def wrap_backend(self, backend):
        backend.load_weights = lambda folder: None
        return backend


def test_full_weights_in_16_bits_do_not_set_their_own_allowance(micro, tmp_path):
    micro.load().to(torch.bfloat16).save_pretrained(tmp_path)  # as checkpoints are
    micro.tokenizer.save_pretrained(tmp_path)

    def trained(step):
        model = micro.load().to(torch.bfloat16).float()
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += step * torch.randn_like(parameter)
        return model

    config = {"model": str(tmp_path), "dtype": "bfloat16"}
    for replica, step, verdict in [
        (FaultyReplica, 1e-5, "rounded_away"),
        (FaultyReplica, 5e-3, "ok"),
        (Stuck, 5e-3, "wrong_base"),
    ]:
        with memory.deploy(replica, **config) as graph:
            graph.client.publish(model := trained(step))
            assert (
                verdicts(graph.client) == verdicts(graph.client, against=model) == {"cpu": verdict}
            )


@pytest.mark.extended
def test_a_quantized_checkpoint(micro, tmp_path):
    need("bitsandbytes")
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForCausalLM.from_pretrained(micro.source, quantization_config=packing)
    packed.save_pretrained(tmp_path)
    micro.tokenizer.save_pretrained(tmp_path)
    pools = [pool("sound"), pool("deaf")]
    with memory.deploy(FaultyReplica, model=str(tmp_path), pools=pools) as graph:
        graph.wait_for_replicas(2)
        graph.client.publish(micro.adapter(1))
        assert verdicts(graph.client) == {"sound": "ok", "deaf": "adapter_missing"}


@pytest.mark.extended
def test_a_quantized_trainer_is_left_as_it_was(tmp_path, monkeypatch):
    """On a CPU with bfloat16, bitsandbytes repacks a layer that runs in `eval()`."""
    need("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    source = models.build(tmp_path, "llama", hidden_size=64, intermediate_size=128)
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=packing).train()
    before = {name: weight.data.clone() for name, weight in model.named_parameters()}
    pools = [pool("cpu", engine={"quantization": "4bit"})]
    with memory.deploy(model=str(source), pools=pools) as graph:
        assert verdicts(graph.client, against=model) == {"cpu": "ok"}
    assert all(torch.equal(weight.data, before[name]) for name, weight in model.named_parameters())
    assert model.model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu
