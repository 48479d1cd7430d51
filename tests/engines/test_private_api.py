"""Each test fails when a library moves something that one of our `private_api` modules uses."""

import dataclasses
import inspect
from importlib.util import find_spec
from pathlib import Path

import jinja2.meta
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deployments.backends.pytorch import private_api as of_torch
from deployments.router.admission.private_api import template_environment
from rollgraph import private_api as of_client
from rollgraph.shared_weights.bridge import CUDA_FIELDS
from rollgraph.transport import private_api as of_ray
from tests.support.engines import need


def assert_mentions(package, file, *names):
    """For what can be run only on a cluster, on a GPU or inside an engine."""
    source = (Path(find_spec(package).origin).parent / file).read_text("utf-8")
    assert [name for name in names if name not in source] == []


def test_rays_unlisted_settings():
    local_address, report_url = of_ray.LOCAL_CLUSTER_ENV
    assert_mentions("ray", "_private/ray_constants.py", local_address)
    assert_mentions("ray", "_common/usage/usage_lib.py", report_url)
    reporter = "dashboard/modules/usage_stats/usage_stats_head.py"
    assert_mentions("ray", reporter, of_ray.BOOTSTRAP_FILE)
    assert_mentions("ray", "_private/runtime_env/constants.py", of_ray.JOB_CONFIG_VARIABLE)
    assert_mentions("ray", "serve/_private/deployment_state.py", of_ray.START_FAILURE)


def test_serves_details():
    assert_mentions("ray", "serve/context.py", "def _get_global_client(")
    assert_mentions("ray", "serve/_private/client.py", "def get_serve_details(self)")


def test_serves_proxy():
    """tests/graph/test_ingress.py runs the real one."""
    own = *of_ray.PROXY_ENV, *(header.decode() for header in of_ray.PROXYS_HEADERS)
    assert_mentions("ray", "serve/_private/constants.py", *own)
    assert_mentions("ray", "serve/_private/proxy_request_response.py", *of_ray.PROXYS_PATHS)
    assert_mentions("ray", "serve/_private/http_util.py", "self._app = app")
    used = "class HTTPProxy", "self.proxy_router", "self._ongoing_requests +="
    assert_mentions("ray", "serve/_private/proxy.py", *used, "self.request_timeout_s")
    assert_mentions("ray", "serve/_private/proxy_router.py", "match_route(", "self.route_patterns")


def test_the_template_environment_knows_transformers_own_tags():
    template = "{% generation %}{{ raise_exception(why) }}{% endgeneration %}"
    parsed = template_environment(template).parse(template)
    assert jinja2.meta.find_undeclared_variables(parsed) == {"why"}


def test_a_compiled_module_is_unwrapped():
    module = torch.nn.Linear(2, 2)
    assert of_client.uncompiled(torch.compile(module, backend="eager")) is module


def test_fused_experts_get_the_names_of_a_checkpoint():
    sizes = {"hidden_size": 8, "moe_intermediate_size": 4, "vocab_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.for_model("qwen3_moe", num_experts=2, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config)
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    assert name not in model.state_dict()
    assert name in of_client.as_saved(model, model.state_dict())


def test_writes_in_place_are_counted():
    tensor = torch.zeros(2)
    before = of_client.write_count(tensor)
    assert of_client.write_count(tensor.add_(1)) == before + 1


def test_cuda_memory_is_shared_by_the_same_fields():
    from torch.multiprocessing import reductions

    assert hasattr(torch.UntypedStorage, "_share_cuda_")
    assert hasattr(torch.UntypedStorage, "_new_shared_cuda")
    source = inspect.getsource(reductions.rebuild_cuda_tensor)
    arguments = source.partition("._new_shared_cuda(")[2].partition(")")[0]
    assert len(arguments.replace(",", " ").split()) == len(CUDA_FIELDS)


def test_experts_are_found_and_multiplied_in_groups(family):
    model = family("qwen3_moe").base
    experts = model.model.layers[-1].mlp.experts
    assert of_torch.is_experts(experts) and not of_torch.is_experts(model)
    assert of_torch.attention_name(model.config) in ("sdpa", "eager")
    rows, weights = torch.randn(3, 8), torch.randn(2, 8, 16)
    product = of_torch.grouped_product(rows, weights, torch.tensor([1, 3], dtype=torch.int32))
    torch.testing.assert_close(product, torch.cat([rows[:1] @ weights[0], rows[1:] @ weights[1]]))
    gate, up = product.chunk(2, -1)
    activated = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(of_torch.activate_experts(experts, product), activated)


def test_the_delta_rule_goes_on_from_a_state():
    inputs = *torch.randn(3, 1, 6, 2, 8), -torch.rand(1, 6, 2), torch.rand(1, 6, 2)
    whole, _ = of_torch.delta_rule(torch.zeros(2, 8, 8), *inputs)
    _, state = of_torch.delta_rule(torch.zeros(2, 8, 8), *(x[:, :4] for x in inputs))
    rest, _ = of_torch.delta_rule(state, *(x[:, 4:] for x in inputs))
    torch.testing.assert_close(rest, whole[4:])


def test_cpu_attention_gives_the_log_sum_exp():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    output, mass = of_torch.cpu_flash_attention(query, key, value, attn_mask=None, scale=0.5)
    scores = query @ key.mT * 0.5
    torch.testing.assert_close(output, scores.softmax(-1) @ value)
    torch.testing.assert_close(mass, scores.logsumexp(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_product_is_the_plain_one(dtype):
    rows, weight, bias = (torch.randint(3, size).to(dtype) for size in [(3, 8), (4, 8), (4,)])
    if not of_torch.can_pack(weight):
        pytest.skip("oneDNN cannot run this type here")
    product = of_torch.packed_linear(rows, of_torch.packed(weight), bias)
    torch.testing.assert_close(product, rows @ weight.T + bias)


@pytest.mark.extended
def test_bitsandbytes():
    need("bitsandbytes")
    assert_mentions("bitsandbytes", "nn/modules.py", "self.support_avx512bf16_for_cpu")
    assert_mentions("bitsandbytes", "autograd/_functions.py", "getLogger(__name__)")


@pytest.mark.extended
def test_vllms_model_runners():
    need("vllm")
    assert_mentions("vllm", "v1/worker/gpu/model_runner.py", "self.sample(", "self.sampler")
    substituted = "= self.prepare_inputs(", "input_ids = input_batch.input_ids"
    assert_mentions("vllm", "v1/worker/gpu/model_runner.py", *substituted)
    assert_mentions(
        "vllm", "v1/worker/gpu/input_batch.py", "logits_indices", "expanded_idx_mapping"
    )
    assert_mentions("vllm", "v1/worker/gpu/sample/sampler.py", "sampling_states.temperature.gpu")


@pytest.mark.extended
def test_vllms_parts_that_only_a_gpu_runs():
    need("vllm")
    assert_mentions("vllm", "lora/layers/fused_moe.py", "self.adapter_enabled[index] = 1")
    recorder = ["initialize_output_storage(", "begin_step(", "prepare_output("]
    assert_mentions("vllm", "v1/worker/gpu/model_runner.py", *recorder)


@pytest.mark.extended
def test_vllms_outputs_and_stats():
    need("vllm")
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.outputs import LogprobsTensors, SamplerOutput

    assert {"logprob_token_ids", "logprobs"} <= set(LogprobsTensors._fields)
    assert "logprobs_tensors" in [field.name for field in dataclasses.fields(SamplerOutput)]
    assert SchedulerStats().kv_cache_usage == SchedulerStats().num_preempted_reqs == 0


@pytest.mark.extended
def test_mlx_lms_caches_and_layers():
    need("mlx_lm")
    from mlx_lm.models.cache import BatchKVCache

    from deployments.backends.mlx.private_api import FarCache, model_classes

    assert model_classes("mistral")[0].__module__ == "mlx_lm.models.llama"
    assert model_classes("bert") is None
    ours = {name for name in vars(FarCache) if not name.startswith("_")}
    assert ours - set(dir(BatchKVCache)) == set()
    assert_mentions("mlx_lm", "models/llama.py", "layer.use_sliding", "layer(h, mask, cache=cache)")


@pytest.mark.extended
def test_tinygrads_transformer():
    need("tinygrad")
    from deployments.backends.tinygrad import private_api

    assert callable(private_api.Transformer.from_gguf)
    parts = ["self.token_embd", "self.blk", "self.output_norm", "self.output ", "self.freqs_cis"]
    assert_mentions("tinygrad", "llm/model.py", "def _init_state(", "rope_dim", *parts)
