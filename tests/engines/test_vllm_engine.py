"""What is particular to vLLM: the proof of each load, and the kinds of adapter that it takes."""

import contextlib
import os
import statistics
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.backends import BACKENDS, proof
from deployments.backends.base import EngineSpec, Generation, Sample, SamplingParams
from deployments.backends.vllm.arguments import engine_arguments
from deployments.backends.vllm.folders import AdapterFolders
from rollgraph.export import adapters
from rollgraph.protocol import tensors
from tests.support import families
from tests.support.engines import SMALL_VLLM, Engine, need
from tests.support.families import ids
from tests.support.models import assert_true_to, logprobs
from weights.adapter import VersionKey
from weights.model.describe import describe
from weights.names import is_in_tower, text_name
from weights.validate.lora import LoraChecker

pytestmark = pytest.mark.extended

FORGETFUL = "tests.support.vllm_faults.Forgetful"


@pytest.fixture(scope="module", autouse=True)
def installed():
    need("vllm")


def lose(backend, part):
    backend._wait(backend._llm.collective_rpc("lose", args=(part,)))


@pytest.fixture(scope="module")
def engine(family):
    """On a multimodal checkpoint, whose names differ from those of its text model."""
    options = {"context": 256, "worker_cls": FORGETFUL, **SMALL_VLLM}
    engine = Engine(family("gemma3").source, "vllm", 8, **options)
    with contextlib.closing(engine.backend):
        yield engine


@pytest.fixture
def model(family, engine):
    yield family("gemma3")
    lose(engine.backend, None)
    engine.backend._folder = Path("unknown")  # A replica would not outlive a failed load.
    engine.backend.load_weights(None)


def test_an_open_context_is_what_fits_and_usage_is_not_reported(tiny, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    monkeypatch.setattr("deployments.backends.base.MIN_CONTEXT", 16)
    config = tiny.base.config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    create = BACKENDS["vllm"](**SMALL_VLLM | {"kv_cache_memory_bytes": 800 * token_bytes}).engine()
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    import_module("tests.support.vllm_starts").share_imports()
    spec = EngineSpec(describe("m", tiny.source, None, None), max_sequences=4, may_shorten=True)
    with contextlib.closing(create(spec)) as backend:
        assert (backend.device, backend.max_model_len) == ("cpu", 512)
        assert backend._log.has_loaded_weights()
        proof.probe(backend, spec.model, exact=True)


def layers_of(model, peft_model):
    config, buffer = adapters.export(peft_model)
    info = describe(model.source, model.source, None, None)
    return LoraChecker(info).check(config, tensors.unpack(buffer)[0])[1]


def assert_serves(engine, reference, version=0, unlike=None):
    group = engine.add(ids(30), n=2, version=version)
    engine.run()
    assert_true_to(reference, group, unlike=unlike)


def saved(model, folder, rename=lambda name: name):
    """`rename` leaves out the tensors that it gives no name."""
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    renamed = {rename(name): tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in renamed.items() if name}, file)
    return folder


def test_vllm_processes_only_the_ends_of_a_request(engine, model, monkeypatch):
    processor, seen = engine.backend._llm.output_processor, []
    process_outputs = processor.process_outputs

    def note_and_process(outputs, *args, **kwargs):
        seen.extend(outputs)
        return process_outputs(outputs, *args, **kwargs)

    monkeypatch.setattr(processor, "process_outputs", note_and_process)
    group = engine.add(ids(30), n=2, max_tokens=12)
    engine.run()
    aborted = Generation(proof.BASE, ids(30), SamplingParams(max_tokens=200), [Sample(-1, 0)])
    engine.backend.add(aborted)
    while not engine.backend.step():
        pass
    engine.backend.abort({-1})
    engine.backend._wait(engine.backend._settled())
    engine.backend.step()
    assert_true_to(model.base, group)
    assert [len(rollout.token_ids) for rollout in group.rollouts] == [12, 12]
    assert len([output for output in seen if not output.request_id.startswith("-1")]) == 4
    assert not processor.request_states and not engine.backend._readers


def test_the_first_token_tells_of_the_prefill(engine, model):
    prompt, cached = ids(70, 11), []
    for id in (-2, -3):
        before, tokens = time.monotonic(), []
        sampling = SamplingParams(max_tokens=2)
        engine.backend.add(Generation(proof.BASE, prompt, sampling, [Sample(id, 0)]))
        while len(tokens) < 2:
            tokens += engine.backend.step()
        assert before < tokens[0].prefill.began_at < time.monotonic()
        assert tokens[1].prefill is None
        cached.append(tokens[0].prefill.cached_tokens)
    assert cached == [0, 64]


def test_a_module_that_does_not_reach_its_layer_is_caught(engine, model):
    layers = layers_of(model, model.adapter(1))
    lose(engine.backend, "layers.1.self_attn.o_proj")
    applied = engine.backend.load_adapter(VersionKey("lossy", 1), layers)
    assert layers.keys() - applied == {"model.layers.1.self_attn.o_proj"}
    with pytest.raises(proof.Unapplied, match=r"1 of the adapter's 14 .*layers.1.self_attn.o_proj"):
        proof.require_applied(layers, applied)
    engine.backend.unload_adapter(VersionKey("lossy", 1))


def test_a_module_that_vllm_has_no_layer_for_is_caught(engine, model):
    layers = dict(layers_of(model, model.adapter(1)))
    layers["model.layers.7.mlp.up_proj"] = layers.pop("model.layers.1.mlp.up_proj")
    applied = engine.backend.load_adapter(VersionKey("astray", 1), layers)
    assert layers.keys() - applied == {"model.layers.7.mlp.up_proj"}


def test_lora_on_a_tied_and_scaled_embedding(engine, model):
    adapter = model.new_adapter(2, target_modules=["embed_tokens", "k_proj"])
    assert_serves(engine, adapter, engine.load(adapter), unlike=model.base)
    assert_serves(engine, model.base)


def test_full_weights_of_the_text_model_keep_the_adapters(engine, model, tmp_path):
    adapter = model.adapter(1)
    version = engine.load(adapter)
    retrained = model.retrained(1)
    folder = saved(retrained, tmp_path, lambda name: not is_in_tower(name) and text_name(name))
    engine.backend.load_weights(folder)
    assert_serves(engine, retrained, unlike=model.base)
    engine.backend.load_weights(None)
    assert_serves(engine, adapter, version)


@pytest.mark.parametrize("lost", ["layers.1.self_attn.k_proj.weight", "model.norm.weight"])
def test_a_tensor_that_vllm_drops_is_caught(engine, model, tmp_path, lost):
    lose(engine.backend, lost)
    with pytest.raises(proof.Unproven, match=f"did not apply 1 of .*{lost}"):
        engine.backend.load_weights(saved(model.retrained(1), tmp_path))


def test_a_reload_that_differs_from_a_start_is_caught(engine, model, tmp_path):
    engine.backend._rehearsed = False
    lose(engine.backend, "after loading language_model.model.norm.weight")
    with pytest.raises(proof.Unproven, match="loading the same ones again moved its logprobs"):
        engine.backend.load_weights(saved(model.retrained(1), tmp_path))
    engine.backend._rehearsed = True


def test_weights_that_lack_a_tensor_are_refused(engine, model, tmp_path):
    folder = saved(model.retrained(1), tmp_path, lambda name: "1.mlp.up_proj" not in name and name)
    with pytest.raises(proof.Unproven, match=r"lack 1 tensors, such as .*1.mlp.up_proj"):
        engine.backend.load_weights(folder)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next"])
def test_a_hybrid_takes_its_adapter_in_bfloat16(tmp_path, name):
    """vLLM's kernels for the CPU have no other type, and no smaller heads."""
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "initializer_range": 0.05}
    model = families.build(tmp_path / "base", name, **sizes)
    adapter = model.new_adapter(1, std=0.2, target_modules=r".*\.linear_attn\.\w*proj\w*")
    engine = Engine(model.source, "vllm", 8, 256, "bfloat16", **SMALL_VLLM)
    proof.start(lambda spec: engine.backend, engine.spec, "vllm", exact=True)

    def assert_nearer(reference, other, version=0):
        group = engine.add(ids(40), n=4, version=version, max_tokens=12, seeded=True)
        engine.run()
        own, others = (mean_gap(one, group) for one in (reference, other))
        assert own < 0.02 < others / 3

    with contextlib.closing(engine.backend):
        assert_nearer(adapter, model.base, engine.load(adapter))
        engine.backend.load_weights(saved(model.retrained(1), tmp_path / "new"))
        assert_nearer(model.retrained(1), model.base)


def mean_gap(reference, group):
    return statistics.fmean(
        abs(got - true)
        for rollout in group.rollouts
        for got, true in zip(
            rollout.logprobs,
            logprobs(reference, group.prompt_token_ids, rollout.token_ids),
            strict=True,
        )
    )


def test_what_vllm_cannot_adapt_is_refused_by_name(family):
    model = family("qwen3_moe")

    def refusal(gpus, options=None, **config):
        capabilities = BACKENDS["vllm"](**options or {}).capabilities("processed", gpus)
        return capabilities.adapter_refusal(layers_of(model, model.new_adapter(1, **config)))

    assert refusal(1, r=8) is None
    assert "LoRA on routed experts" in refusal(0)
    assert "LoRA on routed experts" in refusal(1, {"max_expert_lora_rank": 0})
    assert "rank 32, over its max_expert_lora_rank, 16" in refusal(1, r=16)
    assert "LoRA on the head" in refusal(1, target_modules=["lm_head"])
    assert "modules_to_save" in refusal(1, modules_to_save=["lm_head"])


def test_lora_on_kv_b_proj_is_refused_by_name(family):
    model, capabilities = family("deepseek_v3"), BACKENDS["vllm"]().capabilities("processed", 1)

    def refusal(**config):
        return capabilities.adapter_refusal(layers_of(model, model.new_adapter(1, **config)))

    assert "LoRA on kv_b_proj" in refusal()
    assert refusal(exclude_modules=["kv_b_proj"]) is None


def test_experts_are_adapted_only_on_a_gpu(family):
    source = family("qwen3_moe").source
    spec = EngineSpec(describe(source, source, None, None))
    cpu, gpu = (engine_arguments(replace(spec, gpus=n), BACKENDS["vllm"]()) for n in (0, 1))
    assert set(gpu["lora_target_modules"]) - set(cpu["lora_target_modules"]) == {"experts"}
    assert gpu["enable_mixed_moe_lora_format"] and gpu["enable_return_routed_experts"]


@pytest.mark.parametrize(
    "matrices", [("gate_up_proj", "down_proj"), ("gate_up_proj",), ("down_proj",)]
)
def test_vllm_reads_the_experts_lora_as_it_was_trained(family, tmp_path, matrices):
    """Only a GPU has the kernels, so this goes as far as the matrices that they would get."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    model, experts = family("qwen3_moe"), "model.layers.1.mlp.experts"
    targets = {"target_modules": [], "target_parameters": [f"experts.{m}" for m in matrices]}
    adapter = model.new_adapter(1, **targets)
    folder = AdapterFolders(Path(tmp_path)).write(1, layers_of(model, adapter))
    read = LoRAModel.from_local_checkpoint(
        folder, {"experts"}, PEFTHelper.from_local_dir(folder, None), device="cpu"
    )
    manager = object.__new__(LoRAModelManager)
    manager.model, manager.is_pooling_model = model.base, False
    layer = SimpleNamespace(local_num_experts=8, global_num_experts=8, ep_rank=0)
    manager._convert_3d_to_2d_moe_lora(read, layer, experts)
    weights = read.get_lora(experts)
    gate, down, up = (
        b @ a * weights.scaling for a, b in zip(weights.lora_a, weights.lora_b, strict=True)
    )
    before, after = (m.get_submodule(experts) for m in (model.base, adapter.merge_and_unload()))
    for name, change in ("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down):
        trained = (getattr(after, name) - getattr(before, name)).detach()
        assert bool(trained.any()) == (name in matrices)
        np.testing.assert_allclose(change, trained, atol=1e-6)
